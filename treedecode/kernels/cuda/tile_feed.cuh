// How a warp's tiles reach it. With COPY_ENGINE, Hopper brings the next one into shared memory while the warp computes:
// memory serves one request for a whole tile better than many small ones. Else they are read where they lie.
// Either way the cache is read once per step, and so should displace nothing from L2.
#pragma once
#include "cache.cuh"

#if COPY_ENGINE
__shared__ unsigned long long arrivals[WARPS];

class TileFeed {
  char* const buffer;
  const unsigned barrier = __cvta_generic_to_shared(arrivals + warp_index());
  unsigned parity = 0;

 public:
  DEVICE TileFeed(char* buffers) : buffer(buffers + warp_index() * TILE_BYTES) {
    if (lane_index() == 0) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier));
  }

  // For a thread that has stored tokens which a copy is to read after the next barrier.
  static DEVICE void publish() { asm volatile("fence.proxy.async;" ::: "memory"); }

  // The warp must have loaded all that it needs of the last tile.
  DEVICE void request(const char* tile) {
    __syncwarp();
    if (lane_index()) return;
    asm volatile(
        "{ .reg .b64 read_once;\n"
        "createpolicy.fractional.L2::evict_first.b64 read_once;\n"
        "fence.proxy.async.shared::cta;\n"
        "mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], read_once; }"
        ::"r"((unsigned)__cvta_generic_to_shared(buffer)), "l"(tile), "n"(TILE_BYTES), "r"(barrier) : "memory");
  }

  DEVICE const char* take() {
    for (unsigned tries = 0, arrived = 0; !arrived; tries++) {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(arrived) : "r"(barrier), "r"(parity) : "memory");
      if (tries == 1 << 28) __trap();
    }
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
