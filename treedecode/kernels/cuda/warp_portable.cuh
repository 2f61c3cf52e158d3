// One warp's attention over tiles, in float32 on the CUDA cores: for any cache dtype and any GPU from Volta on.
//
// A team of lanes shares a token, eight dims to a lane unless the rows are wide. Each team keeps a state of its own
// until the end.
#pragma once
#include "queries.cuh"
#include "state.cuh"
#include "tile_feed.cuh"

constexpr int PADDED_ROWS = ROWS;
constexpr int TEAM_LANES = clamp(power_of_two_above((KEY_DIM > VALUE_DIM ? KEY_DIM : VALUE_DIM) / 8), 2, 32);
constexpr int TEAMS = 32 / TEAM_LANES;
constexpr int TEAM_TOKENS = clamp(TILE_TOKENS / TEAMS, 1, WIDE ? 1 : DTYPE == FLOAT32 ? 2 : 4);  // in flight at once

struct Queries : QueryRows<PADDED_ROWS> {
  float values[ROWS][round_up(KEY_DIM, 32)];

  DEVICE void set(int row, const WarpRow<KEY_DIM>& query, float score_scale) {
    UNROLL for (int i = 0; i < query.COUNT; i++) values[row][query.dim(i)] = query.x[i];
    if (lane_index() == 0) scale[row] = score_scale;
  }
};

// A lane's dims of a row of DIMS, dealt so that each load is contiguous across the team.
template <int DIMS>
struct LaneDims {
  static constexpr int PER_LOAD = DTYPE == FLOAT32 ? 4 : 8, LOADS = divide_up(DIMS, PER_LOAD * TEAM_LANES);
  static constexpr int COUNT = LOADS * PER_LOAD;
  alignas(16) unsigned words[COUNT * ITEM_BYTES / 4] = {};

  static DEVICE int dim(int i) {
    return (i / PER_LOAD * TEAM_LANES + lane_index() % TEAM_LANES) * PER_LOAD + i % PER_LOAD;
  }
  static DEVICE bool has(int i) { return (i / PER_LOAD + 1) * PER_LOAD * TEAM_LANES <= DIMS || dim(i) < DIMS; }

  DEVICE void load(const char* row) {
    UNROLL for (int i = 0; i < LOADS; i++) {
      if (!has(i * PER_LOAD)) break;
      if constexpr (QUANTIZED) ((uint2*)words)[i] = load_from_tile<uint2>(row + dim(i * PER_LOAD));
      else ((uint4*)words)[i] = load_from_tile<uint4>(row + dim(i * PER_LOAD) * ITEM_BYTES);
    }
  }

  DEVICE float operator[](int i) const { return item_of(words, i); }
};

class WarpAttention {
  using Key = LaneDims<KEY_DIM>;
  using Value = LaneDims<VALUE_DIM>;
  const int team = lane_index() / TEAM_LANES;
  const Queries& queries;
  float query[ROWS][Key::COUNT], max[ROWS], denominator[ROWS] = {}, numerator[ROWS][Value::COUNT] = {};

  DEVICE void attend_tokens(const KeyTile& tile, int first_token) {
    Key keys[TEAM_TOKENS];
    Value values[TEAM_TOKENS];
    float2 scales[TEAM_TOKENS];
    auto token = [&](int j) { return first_token + j * TEAMS + team; };
    UNROLL for (int j = 0; j < TEAM_TOKENS; j++) {
      keys[j].load(tile.address + token(j) * KEY_BYTES);
      scales[j] = QUANTIZED ? load_from_tile<float2>(tile.address + SCALES_OFFSET + 8 * token(j)) : float2{1, 1};
    }
    UNROLL for (int j = 0; j < TEAM_TOKENS; j++) values[j].load(tile.address + VALUES_OFFSET + token(j) * VALUE_STRIDE);

    float scores[TEAM_TOKENS][ROWS] = {};
    UNROLL for (int j = 0; j < TEAM_TOKENS; j++)
      UNROLL for (int row = 0; row < ROWS; row++) {
        float& score = scores[j][row];
        UNROLL for (int i = 0; i < Key::COUNT; i++) score += keys[j][i] * query[row][i];
        UNROLL for (int distance = 1; distance < TEAM_LANES; distance *= 2) score += from_lane_xor(score, distance);
        score = __fmul_rn(score * scales[j].x, queries.scale[row]);
      }
    if (tile.unmasked) {
      UNROLL for (int j = 0; j < TEAM_TOKENS; j++)
        UNROLL for (int row = 0; row < ROWS; row++)
          scores[j][row] = tile.score<true>(queries.rows[row], token(j), scores[j][row]);
    } else {
      UNROLL for (int j = 0; j < TEAM_TOKENS; j++) {
        UNROLL for (int row = 0; row < ROWS; row++)
          scores[j][row] = tile.score<false>(queries.rows[row], token(j), scores[j][row]);
        // Stale values are cleared, because zero times NaN is still NaN.
        if (tile.is_stale(token(j))) values[j] = {}, scales[j].y = 1;
      }
    }

    UNROLL for (int row = 0; row < ROWS; row++) {
      float raised = max[row];
      UNROLL for (int j = 0; j < TEAM_TOKENS; j++) raised = fmaxf(raised, scores[j][row]);
      if (raised == max[row]) continue;
      float decay = exponential(max[row] - raised);
      max[row] = raised, denominator[row] *= decay;
      UNROLL for (float& sum : numerator[row]) sum *= decay;
    }
    UNROLL for (int j = 0; j < TEAM_TOKENS; j++)
      UNROLL for (int row = 0; row < ROWS; row++) {
        float weight = exponential(scores[j][row] - max[row]);
        denominator[row] += weight;
        UNROLL for (int i = 0; i < Value::COUNT; i++) numerator[row][i] += weight * scales[j].y * values[j][i];
      }
  }

 public:
  DEVICE WarpAttention(const Queries& queries) : queries(queries) {
    UNROLL for (int row = 0; row < ROWS; row++) {
      max[row] = LOWEST;
      UNROLL for (int i = 0; i < Key::COUNT; i++) query[row][i] = Key::has(i) ? queries.values[row][Key::dim(i)] : 0;
    }
  }

  template <class Hook>
  DEVICE void attend(const KeyTile& tile, Hook after_loads) {
#pragma unroll 1
    for (int token = 0; token < TILE_TOKENS; token += TEAM_TOKENS * TEAMS) attend_tokens(tile, token);
    after_loads();
  }

  // Writes the warp's ROWS state rows.
  DEVICE void store(float* states) const {
    UNROLL for (int row = 0; row < ROWS; row++)
      UNROLL for (int i = 0; i < Value::COUNT; i += 4) {
        const float* sums = numerator[row] + i;
        State state{max[row], denominator[row], {sums[0], sums[1], sums[2], sums[3]}};
        UNROLL for (int distance = TEAM_LANES; distance < 32; distance *= 2)
          state = merge_with_lane_xor(state, distance);
        if (team == 0 && Value::has(i)) store_state(states + row * STATE_WIDTH, VALUE_DIM, Value::dim(i), state);
      }
  }
};
