// Feeds tiles to a warp. With COPY_ENGINE, Hopper's TMA copies the next tile into shared memory while the warp
// computes, since one request for a whole tile is faster than many small ones. Otherwise tiles are read in place.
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

  // A thread calls this after storing tokens, so that a copy after the next barrier sees them.
  static DEVICE void publish() { asm volatile("fence.proxy.async;" ::: "memory"); }

  // The warp must have finished loading from the previous tile.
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

// This cannot use `__ldg`, because a step reads tokens that it has just stored.
template <class T>
DEVICE T load_from_tile(const char* address) { return __ldcs((const T*)address); }
#endif
