// Brings the tiles of an 8-bit cache into the rings, as 16-bit operands. Stale tokens arrive as zeros.
#pragma once
#include "key_rings.cuh"
#include "prefill_task.cuh"
#include "tensor_cores.cuh"

class TileLoader {
  static constexpr unsigned THREADS = 32 * PRODUCER_WARPS, MOST_AT_ONCE = 4;
  const Step& step;

  struct Token {
    const char* tile;
    unsigned index;
    bool is_fresh;

    DEVICE float scale(bool of_value) const {
      return is_fresh ? __ldcg((const float*)(tile + SCALES_OFFSET) + 2 * index + of_value) : 0;
    }
  };

  // `own_tile` is this lane's tile's address, with its count of fresh tokens in the low bits.
  static DEVICE Token find(long long own_tile, unsigned row) {
    const long long both = __shfl_sync(ALL_LANES, own_tile, row / TILE_TOKENS);
    return {(const char*)(both & -32), row % TILE_TOKENS, row % TILE_TOKENS < ((unsigned)both & 31)};
  }

 public:
  DEVICE TileLoader(const Task& task) : step(task.parameters.step) {}

  DEVICE void prefetch_step(const Tiles& tiles) const {
    if (tiles.position < 0 && lane_index() == threadIdx.x / 32) prefetch<TILE_BYTES>(tiles.place.address(step));
  }

  // Each thread takes chunks of 16 codes. Its first loads are in flight while `make_room` waits.
  template <bool IS_VALUE, class Buffer, class Wait>
  DEVICE void fill(const Tiles& tiles, Buffer& buffer, StepKeys& keys, Barrier& barrier, Wait make_room) const {
    constexpr unsigned ROW_CHUNKS = (IS_VALUE ? VALUE_DIM : KEY_DIM) / 16, CHUNKS = KEYS_PER_STEP * ROW_CHUNKS;
    constexpr int EACH = divide_up(CHUNKS, THREADS), AT_ONCE = divide_up(EACH, divide_up(EACH, MOST_AT_ONCE));
    __builtin_assume(threadIdx.x < THREADS);
    auto row_at = [](int i) {
      return THREADS % ROW_CHUNKS ? (i * THREADS + threadIdx.x) / ROW_CHUNKS
                                  : i * THREADS / ROW_CHUNKS + threadIdx.x / ROW_CHUNKS;
    };
    auto chunk_at = [](int i) { return (i * THREADS % ROW_CHUNKS + threadIdx.x) % ROW_CHUNKS; };
    const long long own_tile = (long long)tiles.place.address(step) | tiles.fresh_tokens();
    const float key_scale = IS_VALUE ? 0 : find(own_tile, threadIdx.x).scale(false);
    UNROLL for (int first = 0; first < EACH; first += AT_ONCE) {
      uint4 codes[AT_ONCE];
      float scales[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const Token token = find(own_tile, row_at(first + i));  // Those beyond the step are stale.
        const unsigned offset = IS_VALUE ? VALUES_OFFSET + token.index * VALUE_STRIDE : token.index * KEY_BYTES;
        codes[i] = token.is_fresh ? __ldcg((const uint4*)(token.tile + (offset + 16 * chunk_at(first + i)))) : uint4{};
        scales[i] = IS_VALUE ? token.scale(true) : 0;
      }
      if (first == 0) make_room();
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const unsigned row = row_at(first + i), chunk = chunk_at(first + i);
        if (row >= KEYS_PER_STEP) continue;
        const bool swap = chunk & 4;  // Odd lines take their halves in the other order, which avoids bank conflicts.
        const uint4& c = codes[i];
        buffer.chunk(row, 2 * chunk + swap) = code_operands<IS_VALUE>(swap ? c.z : c.x, swap ? c.w : c.y, scales[i]);
        buffer.chunk(row, 2 * chunk + !swap) = code_operands<IS_VALUE>(swap ? c.x : c.z, swap ? c.y : c.w, scales[i]);
      }
    }
    if (!IS_VALUE && threadIdx.x < KEYS_PER_STEP) keys.scales[threadIdx.x] = key_scale;
    fence_shared_for_async();
    __syncwarp();
    if (lane_index() == 0) barrier.arrive();
  }
};
