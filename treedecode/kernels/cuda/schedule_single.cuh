// The schedule of one sequence. The grid is (split, row group, KV head), and a unit's blocks take its tiles in turn.
// The assignment does not depend on the length, so nothing has to be computed before the first load.
#pragma once
#include "segment.cuh"

constexpr int EARLY_TILES = TILE_BYTES <= 8 << 10 ? 8 : (64 << 10) / TILE_BYTES;  // per block; more gained nothing

struct Schedule : OneUnit {
  // One warp calls this, to keep memory busy while the previous kernel ends and the queries are read.
  // The length in a table entry may still change, which at worst wastes the prefetch.
  DEVICE void prefetch_first_tiles(const Parameters& parameters) const {
    if (WINDOW || BLOCKS) return;
    Shard early = read_shard(parameters.step, parameters.works[0]);
    int tile = blockIdx.x + lane_index() * gridDim.x;
    if (lane_index() < EARLY_TILES && !early.failed && tile * TILE_TOKENS < early.local_tokens)
      prefetch<TILE_BYTES>(tile_address(parameters.step, early.blocks, blockIdx.z, tile));
  }

  DEVICE Segment segment(const Parameters& parameters, int) const {
    int first_row = blockIdx.y * ROWS, split = blockIdx.x, splits = gridDim.x;
    return {0, (int)blockIdx.z,
            first_row, min(ROWS, head_rows(parameters, 0) - first_row),
            (WINDOW ? tiles.first : 0) + split, tiles.stop, splits,
            (int)(blockIdx.z * gridDim.y + blockIdx.y) * splits, split, LEAVES_SPLITS ? 1 : splits};
  }
};
