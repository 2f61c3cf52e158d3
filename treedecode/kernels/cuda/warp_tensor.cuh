// One warp's attention over tiles, on tensor cores (Ampere and later), for 16-bit and 8-bit caches.
//
// Keys and values go from global memory straight into the A operand of mma.m16n8k16, in 16-byte chunks. Tokens
// lie on M and the few query rows on N. A dot product does not care how its dims are permuted, so a chunk is used
// as it comes, against the same chunk of the query.
#pragma once
#include "queries.cuh"
#include "state.cuh"
#include "tensor_cores.cuh"
#include "tile_feed.cuh"

constexpr int ROW_TILES = divide_up(ROWS, 8), PADDED_ROWS = 8 * ROW_TILES;
constexpr int CHUNK_PAIRS = CHUNK_DIMS / 2;
constexpr int KEY_CHUNKS = KEY_BYTES / 16, VALUE_CHUNKS = VALUE_BYTES / 16;
constexpr int KEY_LOADS = divide_up(KEY_CHUNKS, 4), VALUE_LOADS = divide_up(VALUE_CHUNKS, 8);
constexpr int WEIGHT_EXPONENT = HALF_QUERIES ? 14 : 0;  // This keeps small weights from underflowing in float16.

struct Queries : QueryRows<PADDED_ROWS> {
  static constexpr int DIMS = KEY_LOADS * 4 * CHUNK_DIMS;
  static constexpr int STRIDE = round_up(DIMS, 64) + (QUANTIZED ? 8 : 32);  // The padding avoids bank conflicts.
  alignas(16) unsigned short values[PADDED_ROWS][STRIDE];

  // A warp calls this.
  DEVICE void set(int row, const WarpRow<KEY_DIM>& query, float score_scale) {
    int exponent = HALF_QUERIES ? query_exponent(query.largest_magnitude()) : 0;
    UNROLL for (int i = 0; i < DIMS / 32; i++) {
      float x = i < query.COUNT ? query.x[i] * power_of_two(-exponent) : 0;
      values[row][query.dim(i)] = HALF_QUERIES ? to_float16(x) : to_bfloat16(x);
    }
    if (lane_index() == 0) scale[row] = score_scale * power_of_two(exponent);
  }
};

// Rounds a thread's two entries of an 8 x 8 matrix to 16 bits and transposes the matrix across the warp.
DEVICE unsigned round_and_transpose(float low, float high) {
  unsigned pair = round_pair<HALF_QUERIES>(low, high);
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Returns dims 2 * pair and 2 * pair + 1 of one token.
DEVICE unsigned dim_pair(const uint4& chunk, int pair) {
  return QUANTIZED ? widen_codes(word(chunk, pair / 2), pair % 2) : word(chunk, pair);
}

// Returns one dim of two tokens.
DEVICE unsigned token_pair(const uint4& a, const uint4& b, int dim) {
  if (!QUANTIZED) return __byte_perm(word(a, dim / 2), word(b, dim / 2), dim % 2 ? 0x7632 : 0x5410);
  return widen_codes(__byte_perm(word(a, dim / 4), word(b, dim / 4), dim % 4 < 2 ? 0x5140 : 0x7362), dim % 2);
}

class WarpAttention {
  // A fragment holds tokens g and g + 8 of rows 2t and 2t + 1.
  const int g = lane_index() / 4, t = lane_index() % 4;
  const Queries& queries;
  float numerator[ROW_TILES][VALUE_LOADS][CHUNK_PAIRS][4] = {};
  float numerator_max[ROW_TILES][2];
  // These cover only this thread's tokens. With 8-bit values a weight includes the value's scale, so that it fits
  // float16 whatever that scale is; the denominator then needs a maximum of its own.
  float denominator[ROW_TILES][2] = {}, denominator_max[ROW_TILES][2];

  DEVICE int row(int row_tile, int entry) const { return 8 * row_tile + 2 * t + entry % 2; }
  DEVICE int value_token(int i) const { return 2 * t + i % 2 + 8 * (i / 2); }

  static DEVICE float max_over_tokens(float x) {
    UNROLL for (int distance = 4; distance < 32; distance *= 2) x = fmaxf(x, from_lane_xor(x, distance));
    return x;
  }

  DEVICE void load_keys(const KeyTile& tile, int j, uint4 (&keys)[2]) const {
    UNROLL for (int i = 0; i < 2; i++) {
      const char* chunk = tile.address + (g + 8 * i) * KEY_BYTES + (4 * j + t) * 16;
      keys[i] = KEY_CHUNKS % 4 == 0 || 4 * j + t < KEY_CHUNKS ? load_from_tile<uint4>(chunk) : uint4{};
    }
  }

  DEVICE void load_values(const KeyTile& tile, int j, uint4 (&values)[4]) const {
    UNROLL for (int i = 0; i < 4; i++) {
      const char* chunk = tile.address + VALUES_OFFSET + value_token(i) * VALUE_STRIDE + (8 * j + g) * 16;
      values[i] = VALUE_CHUNKS % 8 == 0 || 8 * j + g < VALUE_CHUNKS ? load_from_tile<uint4>(chunk) : uint4{};
    }
  }

  // Stale values are cleared, because zero times NaN is still NaN.
  DEVICE void clear_stale(const KeyTile& tile, uint4 (&values)[4]) const {
    UNROLL for (int i = 0; i < 4; i++)
      if (tile.is_stale(value_token(i))) values[i] = {};
  }

  DEVICE void add_products(const uint4 (&keys)[2], int j, float (&scores)[ROW_TILES][4]) const {
    UNROLL for (int n = 0; n < ROW_TILES; n++) {
      const uint4* query = (const uint4*)&queries.values[8 * n + g][(4 * j + t) * CHUNK_DIMS];
      UNROLL for (int pair = 0; pair < CHUNK_PAIRS; pair += 2)
        mma<HALF_QUERIES>(scores[n], dim_pair(keys[0], pair), dim_pair(keys[1], pair), dim_pair(keys[0], pair + 1),
                          dim_pair(keys[1], pair + 1), word(query[pair / 4], pair % 4),
                          word(query[pair / 4], pair % 4 + 1));
    }
  }

  DEVICE void add_values(const uint4 (&v)[4], int j, const unsigned (&weights)[ROW_TILES][2]) {
    UNROLL for (int pair = 0; pair < CHUNK_PAIRS; pair++)
      UNROLL for (int n = 0; n < ROW_TILES; n++)
        mma<HALF_QUERIES>(numerator[n][j][pair], token_pair(v[0], v[1], 2 * pair), token_pair(v[0], v[1], 2 * pair + 1),
                          token_pair(v[2], v[3], 2 * pair), token_pair(v[2], v[3], 2 * pair + 1), weights[n][0],
                          weights[n][1]);
  }

  template <bool UNMASKED>
  DEVICE void shape(const KeyTile& tile, const float2 (&scales)[2], float (&scores)[ROW_TILES][4]) const {
    UNROLL for (int n = 0; n < ROW_TILES; n++)
      UNROLL for (int i = 0; i < 4; i++) {
        float product = scores[n][i] * scales[i / 2].x * queries.scale[row(n, i)];
        scores[n][i] = tile.score<UNMASKED>(queries.rows[row(n, i)], g + 8 * (i / 2), product);
      }
  }

  // Turns scores into weights, in place. `log2_scales` are those of the values of tokens g and g + 8.
  DEVICE void soften(int row_tile, float (&scores)[4], const float (&log2_scales)[2]) {
    float tile_max[2];
    UNROLL for (int i = 0; i < 2; i++) {
      tile_max[i] = QUANTIZED ? fmaxf(scores[i] + log2_scales[0] * LN_2, scores[i + 2] + log2_scales[1] * LN_2)
                              : fmaxf(scores[i], scores[i + 2]);
    }
    float(&max)[2] = numerator_max[row_tile];
    if (__any_sync(ALL_LANES, tile_max[0] > max[0] || tile_max[1] > max[1])) {
      UNROLL for (int i = 0; i < 2; i++) {
        float raised = fmaxf(max[i], max_over_tokens(tile_max[i])), decay = exponential(max[i] - raised);
        max[i] = raised;
        if (!QUANTIZED) denominator[row_tile][i] *= decay;
        UNROLL for (auto& chunk : numerator[row_tile])
          UNROLL for (auto& fragment : chunk) fragment[i] *= decay, fragment[i + 2] *= decay;
      }
    }
    UNROLL for (int i = 0; i < 2; i++) {
      float& sum = denominator[row_tile][i];
      if constexpr (QUANTIZED) {
        float& own_max = denominator_max[row_tile][i];
        float raised = fmaxf(own_max, fmaxf(scores[i], scores[i + 2]));
        sum *= exponential(own_max - raised);
        sum += exponential(scores[i] - raised) + exponential(scores[i + 2] - raised);
        own_max = raised;
      }
      UNROLL for (int half = 0; half < 2; half++) {
        float& score = scores[i + 2 * half];
        score = two_to((score - max[i]) * LOG2_E + (log2_scales[half] + WEIGHT_EXPONENT));
        if (!QUANTIZED) sum += score;
      }
    }
  }

 public:
  DEVICE WarpAttention(const Queries& queries) : queries(queries) {
    UNROLL for (int i = 0; i < 2 * ROW_TILES; i++) numerator_max[i / 2][i % 2] = denominator_max[i / 2][i % 2] = LOWEST;
  }

  // `after_loads` runs once the tile has been loaded, when its buffer may be reused.
  template <class Hook>
  DEVICE void attend(const KeyTile& tile, Hook after_loads) {
    uint4 keys[KEY_LOADS][2], values[VALUE_LOADS][4];
    float2 scales[2] = {{1, 1}, {1, 1}};
    if constexpr (QUANTIZED)
      UNROLL for (int i = 0; i < 2; i++)
        scales[i] = load_from_tile<float2>(tile.address + SCALES_OFFSET + 8 * (g + 8 * i));
    if (!WIDE) {
      UNROLL for (int j = 0; j < KEY_LOADS; j++) load_keys(tile, j, keys[j]);
      UNROLL for (int j = 0; j < VALUE_LOADS; j++) load_values(tile, j, values[j]);
      after_loads();
    }

    float scores[ROW_TILES][4] = {};
    UNROLL for (int j = 0; j < KEY_LOADS; j++) {
      if (WIDE) load_keys(tile, j, keys[j]);
      add_products(keys[j], j, scores);
    }
    if (tile.unmasked) {
      shape<true>(tile, scales, scores);
    } else {
      shape<false>(tile, scales, scores);
      UNROLL for (int i = 0; i < 2; i++)
        if (tile.is_stale(g + 8 * i)) scales[i].y = 1;
      if (!WIDE) UNROLL for (auto& chunks : values) clear_stale(tile, chunks);
    }

    const float log2_scales[2] = {QUANTIZED ? __log2f(scales[0].y) : 0, QUANTIZED ? __log2f(scales[1].y) : 0};
    unsigned weights[ROW_TILES][2];
    UNROLL for (int n = 0; n < ROW_TILES; n++) {
      soften(n, scores[n], log2_scales);
      UNROLL for (int i = 0; i < 2; i++) weights[n][i] = round_and_transpose(scores[n][2 * i], scores[n][2 * i + 1]);
    }
    UNROLL for (int j = 0; j < VALUE_LOADS; j++) {
      if (WIDE) load_values(tile, j, values[j]), clear_stale(tile, values[j]);
      add_values(values[j], j, weights);
    }
    if (WIDE) after_loads();
  }

  // Writes the warp's ROWS state rows.
  DEVICE void store(float* states) const {
    UNROLL for (int n = 0; n < ROW_TILES; n++)
      UNROLL for (int i = 0; i < 2; i++) {
        float max = numerator_max[n][i], factor = 1.0f / (1 << WEIGHT_EXPONENT), sum = denominator[n][i] * factor;
        if constexpr (QUANTIZED) {
          max = max_over_tokens(denominator_max[n][i]);
          sum = denominator[n][i] * exponential(denominator_max[n][i] - max);
          factor *= exponential(numerator_max[n][i] - max);
        }
        UNROLL for (int distance = 4; distance < 32; distance *= 2) sum += from_lane_xor(sum, distance);
        if (row(n, i) >= ROWS) continue;
        UNROLL for (int j = 0; j < VALUE_LOADS; j++)
          UNROLL for (int pair = 0; pair < CHUNK_PAIRS; pair += 2) {
            const float(&a)[4] = numerator[n][j][pair], (&b)[4] = numerator[n][j][pair + 1];
            State state{max, sum, {a[i] * factor, a[i + 2] * factor, b[i] * factor, b[i + 2] * factor}};
            int dim = (8 * j + g) * CHUNK_DIMS + 2 * pair;
            if (dim < VALUE_DIM) store_state(states + row(n, i) * STATE_WIDTH, VALUE_DIM, dim, state);
          }
      }
  }
};
