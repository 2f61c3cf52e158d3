// Brings the tiles of a 16-bit cache into the rings with the copy engine (TMA). Each of four warps asks for some.
#pragma once
#include "key_rings.cuh"
#include "prefill_task.cuh"

class TileLoader {
  const Parameters& parameters;
  const int warp = warp_index();
  unsigned long long cache_policy;

 public:
  DEVICE TileLoader(const Task& task) : parameters(task.parameters) {
    // Pages that no other task reads should displace nothing from L2.
    if (task.head_rows() <= BLOCK_ROWS) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(cache_policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(cache_policy));
  }

  // The copy engine needs no head start.
  DEVICE void prefetch_step(const Tiles&) const {}
  template <bool IS_VALUE>
  DEVICE Tiles load(const Tiles& tiles) const { return tiles; }

  // The tensor map is [block][16 bytes][token][dim], and begins 16 tokens too early. A copy that begins at a later
  // token, and as much further on in the block, has the stale tokens out of its bounds. Those arrive as zeros.
  template <bool IS_VALUE, class Buffer>
  DEVICE void fill(const Tiles& tiles, Buffer& buffer, StepKeys&, Barrier& barrier) const {
    constexpr int LINES = divide_up(IS_VALUE ? VALUE_DIM : KEY_DIM, LINE_DIMS);
    __syncwarp();
    if (lane_index() == 0) barrier.arrive_and_expect((STEP_TILES + 3 - warp) / 4 * LINES * TILE_TOKENS * LINE_BYTES);
    const int own_fresh = tiles.fresh_tokens();
    const int own_offset = (tiles.place.offset + own_fresh * (IS_VALUE ? VALUE_STRIDE : KEY_BYTES)) / 16;
    UNROLL for (int first = 0; first < STEP_TILES; first += 4) {
      const int tile = first + warp, block = __shfl_sync(ALL_LANES, tiles.place.block, tile);
      const int fresh = __shfl_sync(ALL_LANES, own_fresh, tile), offset = __shfl_sync(ALL_LANES, own_offset, tile);
      if (tile >= STEP_TILES || !elect_one()) continue;
      UNROLL for (int line = 0; line < LINES; line++)
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1, {%2,%3,%4,%5}], [%6], %7;"
                     ::"r"(shared_address(buffer.lines[line][tile * TILE_TOKENS])),
                     "l"(parameters.tensor_maps[IS_VALUE]), "r"(line * LINE_DIMS), "r"(TILE_TOKENS - fresh),
                     "r"(offset), "r"(block), "r"(barrier.address()), "l"(cache_policy) : "memory");
    }
  }
};
