// Brings the keys or the values of an 8-bit cache into their ring, as 16-bit operands. Stale tokens arrive as zeros.
#pragma once
#include "key_rings.cuh"
#include "prefill_task.cuh"
#include "tensor_cores.cuh"

// Each of four warps has one half of every second tile. It takes those eight tokens a line at a time, with 16 codes in
// each lane. That keeps the stores free of bank conflicts, and a tile's addresses at constant offsets.
template <bool IS_VALUE>
class TileLoader {
  static constexpr int DIMS = IS_VALUE ? VALUE_DIM : KEY_DIM, LINES = divide_up(DIMS, LINE_DIMS);
  static constexpr int TILES = divide_up(STEP_TILES, 2), ROW_BYTES = IS_VALUE ? VALUE_STRIDE : KEY_BYTES;
  static_assert(RING_WARPS == 4);
  const Step& step;
  const int first_tile, column = lane_index() % 4;
  const unsigned token;
  uint4 codes[TILES][LINES];
  float scales[TILES];

  DEVICE bool has_line(int line) const { return line < DIMS / LINE_DIMS || 16 * column < DIMS % LINE_DIMS; }

 public:
  DEVICE TileLoader(const Task& task, int warp)
      : step(task.parameters.step), first_tile(warp / 2), token(warp % 2 * 8 + lane_index() / 4) {}

  DEVICE void prefetch_step(const Tiles& tiles, int warp) const {
    if (!IS_VALUE && tiles.position < 0 && lane_index() % RING_WARPS == warp)
      prefetch<TILE_BYTES>(tiles.place.address(step));
  }

  DEVICE void load(const Tiles& tiles) {
    const long long own_tile = (long long)tiles.place.address(step) | tiles.fresh_tokens();  // It is aligned.
    UNROLL for (int i = 0; i < TILES; i++) {
      const long long both = __shfl_sync(ALL_LANES, own_tile, first_tile + 2 * i);
      const char *tile = (const char*)(both & -32), *first = tile + (token * ROW_BYTES + 16u * column);
      const bool is_fresh = token < ((unsigned)both & 31);
      scales[i] = is_fresh ? __ldcg((const float*)(tile + SCALES_OFFSET) + 2 * token + IS_VALUE) : 0;
      UNROLL for (int line = 0; line < LINES; line++) {
        const uint4* chunk = (const uint4*)(first + IS_VALUE * VALUES_OFFSET + line * LINE_DIMS);
        codes[i][line] = is_fresh && has_line(line) ? __ldcg(chunk) : uint4{};
      }
    }
  }

  template <class Buffer>
  DEVICE void fill(const Tiles&, Buffer& buffer, StepKeys& keys, Barrier& barrier) const {
    const unsigned row = first_tile * TILE_TOKENS + token;
    uint4* targets[] = {&buffer.chunk(row, 2 * column), &buffer.chunk(row, 2 * column + 1)};
    UNROLL for (int i = 0; i < TILES; i++) {
      if (2 * i + 1 == STEP_TILES && first_tile) break;
      if (!IS_VALUE && column == 0) keys.scales[row + 2 * i * TILE_TOKENS] = scales[i];
      UNROLL for (int line = 0; line < LINES; line++) {
        if (!has_line(line)) continue;
        const int shift = Buffer::shift(2 * i * TILE_TOKENS, line * LINE_DIMS);
        targets[0][shift] = code_operands<IS_VALUE>(codes[i][line].x, codes[i][line].y, scales[i]);
        targets[1][shift] = code_operands<IS_VALUE>(codes[i][line].z, codes[i][line].w, scales[i]);
      }
    }
    fence_shared_for_async();
    __syncwarp();
    if (elect_one()) barrier.arrive();
  }
};
