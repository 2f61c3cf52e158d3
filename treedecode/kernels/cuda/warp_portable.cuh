// One warp's attention over tiles, in float32 on the CUDA cores: for any cache dtype and any GPU from Volta on.
//
// A team of lanes shares a token, eight dims to a lane. Each team keeps a state of its own until the end.
#pragma once
#include "queries.cuh"
#include "state.cuh"
#include "tile_feed.cuh"

constexpr int PADDED_ROWS = ROWS;
constexpr int TEAM_LANES = power_of_two_above((KEY_DIM > VALUE_DIM ? KEY_DIM : VALUE_DIM) / 8), TEAMS = 32 / TEAM_LANES;
constexpr int TEAM_TOKENS = clamp(TILE_TOKENS / TEAMS, 1, DTYPE == FLOAT32 ? 2 : 4);  // in flight at once
static_assert(TEAM_LANES >= 2 && TEAM_LANES <= 32);

struct Queries : QueryRows<PADDED_ROWS> {
  float values[ROWS][round_up(KEY_DIM, 32)];

  DEVICE void set(int row, const WarpRow<KEY_DIM>& query, float score_scale) {
    UNROLL for (int i = 0; i < query.COUNT; i++) values[row][query.dim(i)] = query.x[i];
    if (lane_index() == 0) scale[row] = score_scale;
  }
};

// A lane's eight dims of a row of DIMS. In float32 they come from both halves, so that each load is contiguous
// across the team.
template <int DIMS>
struct LaneDims {
  unsigned words[2 * ITEM_BYTES] = {};

  static DEVICE bool present() { return DIMS == 8 * TEAM_LANES || lane_index() % TEAM_LANES < DIMS / 8; }
  static DEVICE int dim(int i) {
    int member = lane_index() % TEAM_LANES;
    return DTYPE == FLOAT32 ? 4 * member + i % 4 + i / 4 * (DIMS / 2) : 8 * member + i;
  }

  DEVICE void load(const char* row) {
    if (!present()) return;
    if constexpr (QUANTIZED) *(uint2*)words = load_from_tile<uint2>(row + dim(0));
    else UNROLL for (int i = 0; i < ITEM_BYTES / 2; i++)
      ((uint4*)words)[i] = load_from_tile<uint4>(row + dim(4 * i) * ITEM_BYTES);
  }

  DEVICE float operator[](int i) const {
    unsigned bits = words[i * ITEM_BYTES / 4] >> i * ITEM_BYTES % 4 * 8;
    if (DTYPE == FLOAT32) return float_from(bits);
    if (DTYPE == FLOAT16) return from_float16(bits);
    if (DTYPE == BFLOAT16) return from_bfloat16(bits);
    if (DTYPE == INT8) return (signed char)bits;
    return from_float16((signed char)bits * 128 & 0xbf80) * 256;
  }
};

class WarpAttention {
  const int team = lane_index() / TEAM_LANES;
  const Queries& queries;
  float query[ROWS][8], max[ROWS], denominator[ROWS] = {}, numerator[ROWS][8] = {};

  DEVICE void attend_tokens(const char* tile, int tile_position, int first_token) {
    LaneDims<KEY_DIM> keys[TEAM_TOKENS];
    LaneDims<VALUE_DIM> values[TEAM_TOKENS];
    float2 scales[TEAM_TOKENS];
    auto token = [&](int j) { return first_token + j * TEAMS + team; };
    UNROLL for (int j = 0; j < TEAM_TOKENS; j++) {
      keys[j].load(tile + token(j) * KEY_BYTES);
      scales[j] = QUANTIZED ? load_from_tile<float2>(tile + SCALES_OFFSET + 8 * token(j)) : float2{1, 1};
    }
    UNROLL for (int j = 0; j < TEAM_TOKENS; j++) values[j].load(tile + VALUES_OFFSET + token(j) * VALUE_BYTES);

    float scores[TEAM_TOKENS][ROWS] = {};
    UNROLL for (int j = 0; j < TEAM_TOKENS; j++)
      UNROLL for (int row = 0; row < ROWS; row++) {
        float& score = scores[j][row];
        UNROLL for (int i = 0; i < 8; i++) score += keys[j][i] * query[row][i];
        UNROLL for (int distance = 1; distance < TEAM_LANES; distance *= 2) score += from_lane_xor(score, distance);
        score = __fmul_rn(score * scales[j].x, queries.scale[row]);
      }
    if (!queries.sees_whole_tile(tile_position)) {
      UNROLL for (int j = 0; j < TEAM_TOKENS; j++) {
        int position = tile_position + token(j);
        UNROLL for (int row = 0; row < ROWS; row++) scores[j][row] = queries.masked(scores[j][row], row, position);
        // A weight of zero would not silence a stale NaN.
        if (position >= 0) values[j] = {}, scales[j].y = 1;
      }
    }

    UNROLL for (int row = 0; row < ROWS; row++) {
      float raised = max[row];
      UNROLL for (int j = 0; j < TEAM_TOKENS; j++) raised = fmaxf(raised, scores[j][row]);
      if (raised == max[row]) continue;
      float decay = exponential(max[row] - raised);
      max[row] = raised, denominator[row] *= decay;
      UNROLL for (int i = 0; i < 8; i++) numerator[row][i] *= decay;
    }
    UNROLL for (int j = 0; j < TEAM_TOKENS; j++)
      UNROLL for (int row = 0; row < ROWS; row++) {
        float weight = exponential(scores[j][row] - max[row]);
        denominator[row] += weight;
        UNROLL for (int i = 0; i < 8; i++) numerator[row][i] += weight * scales[j].y * values[j][i];
      }
  }

 public:
  DEVICE WarpAttention(const Queries& queries) : queries(queries) {
    using Dims = LaneDims<KEY_DIM>;
    UNROLL for (int row = 0; row < ROWS; row++) {
      max[row] = LOWEST;
      UNROLL for (int i = 0; i < 8; i++) query[row][i] = Dims::present() ? queries.values[row][Dims::dim(i)] : 0;
    }
  }

  template <class Hook>
  DEVICE void attend(const char* tile, int position, Hook after_loads) {
#pragma unroll 1
    for (int token = 0; token < TILE_TOKENS; token += TEAM_TOKENS * TEAMS) attend_tokens(tile, position, token);
    after_loads();
  }

  // Writes the warp's ROWS state rows.
  DEVICE void store(float* states) const {
    using Dims = LaneDims<VALUE_DIM>;
    UNROLL for (int row = 0; row < ROWS; row++)
      UNROLL for (int i = 0; i < 8; i += 4) {
        const float* sums = numerator[row] + i;
        State state{max[row], denominator[row], {sums[0], sums[1], sums[2], sums[3]}};
        UNROLL for (int distance = TEAM_LANES; distance < 32; distance *= 2)
          state = merge_with_lane_xor(state, distance);
        if (team == 0 && Dims::present()) store_state(states + row * STATE_WIDTH, VALUE_DIM, Dims::dim(i), state);
      }
  }
};
