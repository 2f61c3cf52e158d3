// How a warp's tiles reach it. With COPY_ENGINE, Hopper brings the next one into shared memory while the warp computes:
// memory serves one request for a whole tile better than many small ones. Else they are read where they lie.
// Either way the cache is read once per step, and so should displace nothing from L2.
#pragma once
#include "cache.cuh"

#if COPY_ENGINE
#include "barrier.cuh"

__shared__ Barrier arrivals[WARPS];

class TileFeed {
  char* const buffer;
  Barrier& barrier = arrivals[warp_index()];
  unsigned parity = 0;

 public:
  DEVICE TileFeed(char* buffers) : buffer(buffers + warp_index() * TILE_BYTES) {
    if (lane_index() == 0) barrier.start(1);
  }

  // For a thread that has stored tokens which a copy is to read after the next barrier.
  static DEVICE void publish() { asm volatile("fence.proxy.async;" ::: "memory"); }

  // The warp must have loaded all that it needs of the last tile.
  DEVICE void request(const char* tile) {
    __syncwarp();
    if (lane_index()) return;
    fence_shared_for_async();
    barrier.arrive_and_expect(TILE_BYTES);
    asm volatile(
        "{ .reg .b64 read_once; createpolicy.fractional.L2::evict_first.b64 read_once;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], read_once; }"
        ::"r"(shared_address(buffer)), "l"(tile), "n"(TILE_BYTES), "r"(barrier.address()) : "memory");
  }

  DEVICE const char* take() {
    barrier.wait(parity);
    parity ^= 1;
    return buffer;
  }
};

template <class T>
DEVICE T load_from_tile(const char* address) { return *(const T*)address; }

#else
class TileFeed {
  const char* next = nullptr;

 public:
  DEVICE TileFeed(char*) {}
  static DEVICE void publish() {}
  DEVICE void request(const char* tile) { next = tile; }
  DEVICE const char* take() const { return next; }
};

// Not `__ldg`: a step reads tokens that it has just stored.
template <class T>
DEVICE T load_from_tile(const char* address) { return __ldcs((const T*)address); }
#endif
