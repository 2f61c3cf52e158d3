// One warp's attention over tiles, on tensor cores (Ampere and later), for 16-bit and 8-bit caches.
//
// Keys and values go from global memory straight into the A operand of mma.m16n8k16, in 16-byte chunks. Tokens
// lie on M and the few query rows on N. A dot product does not care how its dims are permuted, so a chunk is used
// as it comes, against the same chunk of the query.
#pragma once
#include "queries.cuh"
#include "state.cuh"
#include "tile_feed.cuh"

constexpr int ROW_TILES = divide_up(ROWS, 8), PADDED_ROWS = 8 * ROW_TILES;
constexpr int CHUNK_DIMS = 16 / ITEM_BYTES, CHUNK_PAIRS = CHUNK_DIMS / 2;
constexpr int KEY_CHUNKS = KEY_BYTES / 16, VALUE_CHUNKS = VALUE_BYTES / 16;
constexpr int KEY_LOADS = divide_up(KEY_CHUNKS, 4), VALUE_LOADS = divide_up(VALUE_CHUNKS, 8);
constexpr bool HALF_OPERANDS = DTYPE != BFLOAT16;  // 8-bit codes are exact in float16
constexpr int WEIGHT_EXPONENT = HALF_OPERANDS ? 14 : 0;  // lifts small weights clear of float16's underflow

struct Queries : QueryRows<PADDED_ROWS> {
  static constexpr int DIMS = KEY_LOADS * 4 * CHUNK_DIMS;
  static constexpr int STRIDE = round_up(DIMS, 64) + (QUANTIZED ? 8 : 32);  // spreads a warp's reads over the banks
  alignas(16) unsigned short values[PADDED_ROWS][STRIDE];

  // A warp calls this. For float16 operands a power of two brings the row's largest entry near 2^10,
  // so that a query of any magnitude fits.
  DEVICE void set(int row, const WarpRow<KEY_DIM>& query, float score_scale) {
    int exponent = HALF_OPERANDS ? clamp((int)(query.largest_magnitude() >> 23) - 137, -60, 120) : 0;
    UNROLL for (int i = 0; i < DIMS / 32; i++) {
      float x = i < query.COUNT ? query.x[i] * float_from((127 - exponent) << 23) : 0;
      values[row][query.dim(i)] = HALF_OPERANDS ? to_float16(x) : to_bfloat16(x);
    }
    if (lane_index() == 0) scale[row] = score_scale * float_from((127 + exponent) << 23);
  }
};

DEVICE void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
#define MMA(type)                                                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                       \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (HALF_OPERANDS) MMA("f16");
  else MMA("bf16");
#undef MMA
}

// Rounds a thread's two entries of an 8 x 8 matrix to 16 bits and transposes the matrix across the warp.
DEVICE unsigned round_and_transpose(float low, float high) {
  unsigned pair;
  if constexpr (HALF_OPERANDS) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Codes 2 * half and 2 * half + 1 of four, as two float16 numbers.
DEVICE unsigned widen_codes(unsigned codes, int half) {
  unsigned pair;
  if constexpr (DTYPE == INT8) {
    // The float16 with bits 0x6400 + n is 1024 + n.
    pair = __byte_perm(codes ^ 0x80808080u, 0x64646464u, half ? 0x4342 : 0x4140);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480u));
  } else if constexpr (__CUDA_ARCH__ >= 890) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)(codes >> 16 * half)));
  } else {
    // Moved into place, a code's bits are the float16 of 1/256 of its value.
    pair = __byte_perm(codes, 0, half ? 0x3424 : 0x1404);
    pair = (pair & 0x80008000u) | (pair >> 1 & 0x3f803f80u);
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00u));
  }
  return pair;
}

DEVICE unsigned word(const uint4& chunk, int i) {
  return i == 0 ? chunk.x : i == 1 ? chunk.y : i == 2 ? chunk.z : chunk.w;
}

// Dims 2 * pair and 2 * pair + 1 of one token.
DEVICE unsigned dim_pair(const uint4& chunk, int pair) {
  return QUANTIZED ? widen_codes(word(chunk, pair / 2), pair % 2) : word(chunk, pair);
}

// One dim of two tokens.
DEVICE unsigned token_pair(const uint4& a, const uint4& b, int dim) {
  if (!QUANTIZED) return __byte_perm(word(a, dim / 2), word(b, dim / 2), dim % 2 ? 0x7632 : 0x5410);
  return widen_codes(__byte_perm(word(a, dim / 4), word(b, dim / 4), dim % 4 < 2 ? 0x5140 : 0x7362), dim % 2);
}

class WarpAttention {
  // In an mma fragment, lane 4 * g + t holds tokens g and g + 8 (entries 0, 1 and 2, 3) of rows 2t and 2t + 1.
  const int g = lane_index() / 4, t = lane_index() % 4;
  const Queries& queries;
  float numerator[ROW_TILES][VALUE_LOADS][CHUNK_PAIRS][4] = {};
  float numerator_max[ROW_TILES][2];
  // Of this thread's own tokens. With 8-bit values a weight includes the value's scale, so that it fits float16
  // whatever that scale is; the denominator then needs a maximum of its own.
  float denominator[ROW_TILES][2] = {}, denominator_max[ROW_TILES][2];

  DEVICE int row(int row_tile, int entry) const { return 8 * row_tile + 2 * t + entry % 2; }
  DEVICE int value_token(int i) const { return 2 * t + i % 2 + 8 * (i / 2); }

  static DEVICE float max_over_tokens(float x) {
    UNROLL for (int distance = 4; distance < 32; distance *= 2) x = fmaxf(x, from_lane_xor(x, distance));
    return x;
  }

  DEVICE void dot_products(const uint4 (&keys)[KEY_LOADS][2], int row_tile, float (&scores)[4]) const {
    UNROLL for (int j = 0; j < KEY_LOADS; j++) {
      const uint4* query = (const uint4*)&queries.values[8 * row_tile + g][(4 * j + t) * CHUNK_DIMS];
      UNROLL for (int pair = 0; pair < CHUNK_PAIRS; pair += 2)
        mma(scores, dim_pair(keys[j][0], pair), dim_pair(keys[j][1], pair), dim_pair(keys[j][0], pair + 1),
            dim_pair(keys[j][1], pair + 1), word(query[pair / 4], pair % 4), word(query[pair / 4], pair % 4 + 1));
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

  // `after_loads` runs once the tile is no longer needed where it lies.
  template <class Hook>
  DEVICE void attend(const char* tile, int position, Hook after_loads) {
    uint4 keys[KEY_LOADS][2] = {}, values[VALUE_LOADS][4] = {};
    float2 scales[2] = {{1, 1}, {1, 1}};
    UNROLL for (int j = 0; j < KEY_LOADS; j++)
      UNROLL for (int i = 0; i < 2; i++)
        if (KEY_CHUNKS % 4 == 0 || 4 * j + t < KEY_CHUNKS)
          keys[j][i] = load_from_tile<uint4>(tile + (g + 8 * i) * KEY_BYTES + (4 * j + t) * 16);
    if constexpr (QUANTIZED)
      UNROLL for (int i = 0; i < 2; i++) scales[i] = load_from_tile<float2>(tile + SCALES_OFFSET + 8 * (g + 8 * i));
    UNROLL for (int j = 0; j < VALUE_LOADS; j++)
      UNROLL for (int i = 0; i < 4; i++)
        if (VALUE_CHUNKS % 8 == 0 || 8 * j + g < VALUE_CHUNKS)
          values[j][i] = load_from_tile<uint4>(tile + VALUES_OFFSET + value_token(i) * VALUE_BYTES + (8 * j + g) * 16);

    after_loads();

    float scores[ROW_TILES][4] = {};
    UNROLL for (int n = 0; n < ROW_TILES; n++) {
      dot_products(keys, n, scores[n]);
      UNROLL for (int i = 0; i < 4; i++) scores[n][i] = scores[n][i] * scales[i / 2].x * queries.scale[row(n, i)];
    }
    if (!queries.sees_whole_tile(position)) {
      UNROLL for (int i = 0; i < 4; i++) {
        UNROLL for (int n = 0; n < ROW_TILES; n++)
          scores[n][i] = queries.masked(scores[n][i], row(n, i), position + g + 8 * (i / 2));
        // A weight of zero would not silence a stale NaN.
        if (position + g + 8 * (i / 2) >= 0) scales[i / 2].y = 1;
        if (position + value_token(i) >= 0)
          UNROLL for (int j = 0; j < VALUE_LOADS; j++) values[j][i] = {};
      }
    }

    const float log2_scales[2] = {QUANTIZED ? __log2f(scales[0].y) : 0, QUANTIZED ? __log2f(scales[1].y) : 0};
    unsigned weights[ROW_TILES][2];
    UNROLL for (int n = 0; n < ROW_TILES; n++) {
      soften(n, scores[n], log2_scales);
      UNROLL for (int i = 0; i < 2; i++) weights[n][i] = round_and_transpose(scores[n][2 * i], scores[n][2 * i + 1]);
    }
    UNROLL for (int j = 0; j < VALUE_LOADS; j++)
      UNROLL for (int pair = 0; pair < CHUNK_PAIRS; pair++) {
        const uint4(&v)[4] = values[j];
        UNROLL for (int n = 0; n < ROW_TILES; n++)
          mma(numerator[n][j][pair], token_pair(v[0], v[1], 2 * pair), token_pair(v[0], v[1], 2 * pair + 1),
              token_pair(v[2], v[3], 2 * pair), token_pair(v[2], v[3], 2 * pair + 1), weights[n][0], weights[n][1]);
      }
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
