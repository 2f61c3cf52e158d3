// The schedule of one reproducible sequence. The grid is (stripe, row group, KV head), and each block leaves its
// stripe's states for fold.cu. Which warp takes a tile follows from the tile's global position alone.
#pragma once
#include "segment.cuh"

static_assert(WARPS % PAGE_TILES == 0);

struct Schedule : OneUnit {
  DEVICE void prefetch_first_tiles(const Parameters&) const {}

  DEVICE Segment segment(const Parameters& parameters, int) const {
    int first_row = blockIdx.y * ROWS;
    return {0, (int)blockIdx.z,
            first_row, min(ROWS, head_rows(parameters, 0) - first_row),
            WINDOW ? tiles.first : 0, tiles.stop, (int)gridDim.x,
            0, 0, 1};
  }
};

// A stripe's pages lie `gridDim.x` apart, and the warps take their tiles in turn from the stripe's very first on.
DEVICE int first_tile_in_stripe(const Segment& segment) {
  int tile = (blockIdx.x + warp_index() / PAGE_TILES * gridDim.x) * PAGE_TILES + warp_index() % PAGE_TILES;
  int stride = WARPS * gridDim.x;
  return tile + divide_up(max(segment.first_tile - tile, 0), stride) * stride;
}
