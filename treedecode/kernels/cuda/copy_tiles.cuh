// Brings the keys or the values of a 16-bit cache into their ring, with the copy engine (TMA).
#pragma once
#include "key_rings.cuh"
#include "prefill_task.cuh"

// The ring's warps take the tiles in turn.
template <bool IS_VALUE>
class TileLoader {
  static constexpr int LINES = divide_up(IS_VALUE ? VALUE_DIM : KEY_DIM, LINE_DIMS);
  const char* const tensor_map;
  const int warp;
  unsigned long long cache_policy;

 public:
  DEVICE TileLoader(const Task& task, int warp) : tensor_map(task.parameters.tensor_maps[IS_VALUE]), warp(warp) {
    // Pages that no other task reads should displace nothing from L2.
    if (task.head_rows() <= BLOCK_ROWS) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(cache_policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(cache_policy));
  }

  // The copy engine needs no head start.
  DEVICE void prefetch_step(const Tiles&, int) const {}
  DEVICE void load(const Tiles&) const {}

  // The tensor map is [block][16 bytes][token][dim], and begins 16 tokens too early. A copy that begins at a later
  // token, and as much further on in the block, has the stale tokens out of its bounds. Those arrive as zeros.
  template <class Buffer>
  DEVICE void fill(const Tiles& tiles, Buffer& buffer, StepKeys&, Barrier& barrier) const {
    __syncwarp();
    if (lane_index() == 0)
      barrier.arrive_and_expect(divide_up(STEP_TILES - warp, RING_WARPS) * LINES * TILE_TOKENS * LINE_BYTES);
    const int own_fresh = tiles.fresh_tokens();
    const int own_offset = (tiles.place.offset + own_fresh * (IS_VALUE ? VALUE_STRIDE : KEY_BYTES)) / 16;
    UNROLL for (int first = 0; first < STEP_TILES; first += RING_WARPS) {
      const int tile = first + warp, block = __shfl_sync(ALL_LANES, tiles.place.block, tile);
      const int fresh = __shfl_sync(ALL_LANES, own_fresh, tile), offset = __shfl_sync(ALL_LANES, own_offset, tile);
      if (tile >= STEP_TILES || !elect_one()) continue;
      UNROLL for (int line = 0; line < LINES; line++)
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1, {%2,%3,%4,%5}], [%6], %7;"
                     ::"r"(shared_address(buffer.lines[line][tile * TILE_TOKENS])), "l"(tensor_map),
                     "r"(line * LINE_DIMS), "r"(TILE_TOKENS - fresh), "r"(offset), "r"(block), "r"(barrier.address()),
                     "l"(cache_policy) : "memory");
    }
  }
};
