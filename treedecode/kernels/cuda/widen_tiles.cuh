// Brings the tiles of an 8-bit cache into the rings, as 16-bit operands. Stale tokens arrive as zeros.
#pragma once
#include "key_rings.cuh"
#include "prefill_task.cuh"
#include "tensor_cores.cuh"

// A warp has one tile or, if a step has few, a part of one. It takes eight tokens of one line at a time, with 16 codes
// in each lane. That keeps the stores free of bank conflicts, and all addresses at constant offsets.
class TileLoader {
  static constexpr int PARTS = STEP_TILES > 4 ? 1 : STEP_TILES > 2 ? 2 : 4;
  static constexpr int HALVES = PARTS == 1 ? 2 : 1, LINE_APART = PARTS == 4 ? 2 * LINE_DIMS : LINE_DIMS;
  const Step& step;
  const int warp = warp_index(), tile = warp / PARTS, first_line = warp % PARTS / 2;
  const unsigned token = lane_index() / 4 + warp % PARTS % 2 * 8, column = lane_index() % 4;

  template <bool IS_VALUE>
  struct Codes {
    static constexpr int DIMS = IS_VALUE ? VALUE_DIM : KEY_DIM, LINES = divide_up(DIMS, LINE_APART);
    uint4 chunks[HALVES][LINES];
    float scales[HALVES];
  };

  template <class Own>
  DEVICE bool has_line(const Own&, int i) const {
    return (i + 1) * LINE_APART <= Own::DIMS || i * LINE_APART + first_line * LINE_DIMS + 16 * column < Own::DIMS;
  }

  DEVICE const char* address(const Tiles& tiles) const {
    auto own = [&](auto x) { return __shfl_sync(ALL_LANES, x, tile); };
    return TilePlace{own(tiles.place.block), own(tiles.place.offset)}.address(step);
  }

 public:
  DEVICE TileLoader(const Task& task) : step(task.parameters.step) {}

  DEVICE void prefetch_step(const Tiles& tiles) const {
    const char* own = address(tiles);
    if (warp % PARTS == 0 && __shfl_sync(ALL_LANES, tiles.position, tile) < 0 && elect_one()) prefetch<TILE_BYTES>(own);
  }

  template <bool IS_VALUE>
  DEVICE Codes<IS_VALUE> load(const Tiles& tiles) const {
    constexpr int ROW_BYTES = IS_VALUE ? VALUE_STRIDE : KEY_BYTES;
    const char* own = address(tiles);
    const char* first = own + IS_VALUE * VALUES_OFFSET + token * ROW_BYTES + first_line * LINE_DIMS + 16 * column;
    const int fresh = __shfl_sync(ALL_LANES, tiles.fresh_tokens(), tile);
    Codes<IS_VALUE> codes = {};
    UNROLL for (int half = 0; half < HALVES; half++) {
      if (token + 8 * half >= fresh) continue;
      codes.scales[half] = __ldcg((const float*)(own + SCALES_OFFSET) + 2 * (token + 8 * half) + IS_VALUE);
      UNROLL for (int i = 0; i < codes.LINES; i++)
        if (has_line(codes, i))
          codes.chunks[half][i] = __ldcg((const uint4*)(first + 8 * half * ROW_BYTES + i * LINE_APART));
    }
    return codes;
  }

  template <bool IS_VALUE, class Buffer>
  DEVICE void fill(const Codes<IS_VALUE>& codes, Buffer& buffer, StepKeys& keys, Barrier& barrier) const {
    if (STEP_TILES * PARTS == PRODUCER_WARPS || tile < STEP_TILES) {
      const unsigned row = tile * TILE_TOKENS + token, chunk = 8 * first_line + 2 * column;
      uint4* targets[] = {&buffer.chunk(row, chunk), &buffer.chunk(row, chunk + 1)};
      UNROLL for (int half = 0; half < HALVES; half++) {
        if (!IS_VALUE && column == 0 && first_line == 0) keys.scales[row + 8 * half] = codes.scales[half];
        UNROLL for (int i = 0; i < codes.LINES; i++) {
          if (!has_line(codes, i)) continue;
          const uint4& words = codes.chunks[half][i];
          const int shift = Buffer::shift(8 * half, i * LINE_APART);
          targets[0][shift] = code_operands<IS_VALUE>(words.x, words.y, codes.scales[half]);
          targets[1][shift] = code_operands<IS_VALUE>(words.z, words.w, codes.scales[half]);
        }
      }
    }
    fence_shared_for_async();
    __syncwarp();
    if (elect_one()) barrier.arrive();
  }
};
