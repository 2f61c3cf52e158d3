// The online softmax of both prefill kernels, on fragments of scores.
#pragma once
#include "prefill_rows.cuh"
#include "recompute.cuh"

constexpr bool HALF_WEIGHTS = DTYPE == FLOAT16;  // 8-bit values are scaled on the way in, which needs bfloat16's range
constexpr float WEIGHT_EXPONENT = HALF_WEIGHTS ? 13 : 0;  // This keeps small weights from underflowing in float16.

typedef float Scores[KEYS_PER_STEP / 8][4];
typedef unsigned WeightOperands[KEYS_PER_STEP / 16][4];

DEVICE void round_weights(const Scores& scores, WeightOperands& weights) {
  UNROLL for (int j = 0; j < KEYS_PER_STEP / 8; j++)
    UNROLL for (int r = 0; r < 2; r++)
      weights[j / 2][j % 2 * 2 + r] = round_pair<HALF_WEIGHTS>(scores[j][2 * r], scores[j][2 * r + 1]);
}

// Holds the states of a thread's two rows, for DIMS of the values' dims from `first_dim` on. The maximum is kept in
// base 2, so a weight costs one FMA and one ex2.
template <int DIMS>
class ThreadRows : public ThreadQueries {
  const int first_dim;

  DEVICE bool has_fragment(int j) const { return !WIDE || VALUE_DIM == 2 * DIMS || first_dim + 8 * j < VALUE_DIM; }

  // Neighbouring lanes trade pairs, so that each stores 16 bytes. The whole warp calls this.
  DEVICE void write_state(const State& state, float factor, int r) const {
    float* row = task.state(first_row + 8 * r);
    const bool is_odd = t % 2;
    float4* const target = (float4*)(row + first_dim + 8 * is_odd + t / 2 * 4);
    UNROLL for (int j = 0; j < DIMS / 8; j += 2) {
      const float *left = numerator[j] + 2 * r, *right = numerator[j + 1] + 2 * r;
      const float x = from_lane_xor(is_odd ? left[0] : right[0], 1), y = from_lane_xor(is_odd ? left[1] : right[1], 1);
      const float4 four = {(is_odd ? x : left[0]) * factor, (is_odd ? y : left[1]) * factor,
                           (is_odd ? right[0] : x) * factor, (is_odd ? right[1] : y) * factor};
      if (has_row(r) && has_fragment(j)) __stcg(target + 2 * j, four);
    }
    if (has_row(r) && t == 0 && first_dim == 0)
      *(float4*)(row + VALUE_DIM) = {state.max, state.denominator, float_from(task.signature()), 0};
  }

  DEVICE void write_output(const State& state, float factor, int r) const {
    const Output& output = task.parameters.output;
    auto each_pair = [&](auto write) {
      UNROLL for (int j = 0; j < DIMS / 8; j++)
        if (has_fragment(j))
          write(first_dim + 8 * j + 2 * t, numerator[j][2 * r] * factor, numerator[j][2 * r + 1] * factor);
    };
    const long long target = task.result_row(first_row + 8 * r), first = target * output.value_dim;
    factor *= state.denominator == 0 ? 0 : __fdividef(1, state.denominator);
    if (t == 0 && first_dim == 0 && output.lse) output.lse[target] = state.max + logf(state.denominator);
    unsigned* pairs = (unsigned*)output.data + first / 2;
    if (output.value_dim == VALUE_DIM && output.dtype == BFLOAT16)
      each_pair([&](int dim, float a, float b) { pairs[(unsigned)dim / 2] = round_pair<false>(a, b); });
    else if (output.value_dim == VALUE_DIM && output.dtype == FLOAT16)
      each_pair([&](int dim, float a, float b) { pairs[(unsigned)dim / 2] = round_pair<true>(a, b); });
    else
      each_pair([&](int dim, float a, float b) {
        if (dim < output.value_dim) store_number(output.data, first + dim, a, output.dtype);
        if (dim + 1 < output.value_dim) store_number(output.data, first + dim + 1, b, output.dtype);
      });
  }

  DEVICE State with_sink(const State& state, int row) const {
    if (!task.has_sinks()) return state;
    return merge(state, {vector_number(&task.parameters.step.sinks, task.query(row).row.head), 1});
  }

 public:
  float max[2], denominator[2], numerator[DIMS / 8][4], decay[2];

  DEVICE ThreadRows(const Task& task, int warp, int first_dim = 0) : ThreadQueries(task, warp), first_dim(first_dim) {}

  // Loading the queries comes first, since that needs many registers.
  DEVICE void clear() {
    max[0] = max[1] = LOWEST, denominator[0] = denominator[1] = 0;
    UNROLL for (auto& fragment : numerator) UNROLL for (float& sum : fragment) sum = 0;
  }

  // Turns dot products into weights, in place.
  template <class Keys>
  DEVICE void soften(Scores& scores, const Keys& keys, bool unmasked) {
    score(scores, keys, unmasked);
    UNROLL for (int r = 0; r < 2; r++) {
      float factor = to_exponent(r), largest = minus_infinity(), sum = 0;
      UNROLL for (auto& fragment : scores) largest = fmaxf(largest, fmaxf(fragment[2 * r], fragment[2 * r + 1]));
      UNROLL for (int distance = 1; distance < 4; distance *= 2)
        largest = fmaxf(largest, from_lane_xor(largest, distance));
      float raised = fmaxf(max[r], largest * factor - WEIGHT_EXPONENT);
      decay[r] = two_to(max[r] - raised), max[r] = raised;
      UNROLL for (auto& fragment : scores)
        UNROLL for (int i = 2 * r; i < 2 * r + 2; i++) sum += fragment[i] = two_to(fragment[i] * factor - raised);
      denominator[r] = denominator[r] * decay[r] + sum;
    }
  }

  // Rescales the numerator to the maximum of the last `soften`.
  DEVICE void rescale() {
    UNROLL for (auto& fragment : numerator) UNROLL for (int i = 0; i < 4; i++) fragment[i] *= decay[i / 2];
  }

  DEVICE void deliver() const {
    UNROLL for (int r = 0; r < 2; r++) {
      float sum = denominator[r];
      UNROLL for (int distance = 1; distance < 4; distance *= 2) sum += from_lane_xor(sum, distance);
      if (!__any_sync(ALL_LANES, has_row(r))) continue;
      // The rounding error from converting the maximum to base e is folded into the sums.
      float natural = sum == 0 ? LOWEST : __fmul_rn(max[r], LN_2);
      float factor = sum == 0 ? 0 : exponential(fminf(fmaf(max[r], LN_2, -natural) + max[r] * LN_2_REST, 8));
      State state = with_sink({natural, sum * factor, {factor}}, min(first_row + 8 * r, task.stop_row - 1));
      if (task.has_failed()) state.denominator = not_a_number();
      if (task.writes_states()) write_state(state, state.numerator.x, r);
      else if (has_row(r)) write_output(state, state.numerator.x, r);
    }
  }

  // An infinite or NaN value reaches every row, so it is enough to look at one.
  DEVICE bool has_non_finite() const {
    float total = 0;
    UNROLL for (int j = 0; j < DIMS / 8; j++) total += has_fragment(j) ? numerator[j][0] + numerator[j][1] : 0;
    return __any_sync(ALL_LANES, is_non_finite(total));
  }

  // Writes the warp's rows again if a hidden infinity or NaN may have reached them; see recompute.cuh.
  DEVICE void repair() const {
    const Scene scene = task.scene();
    auto for_each_tile = [&](auto visit) {
      for (KeyWalk<PAGE_TOKENS> walk(task); walk.next();) {
#pragma unroll 1
        for (int i = 0; i < PAGE_TILES; i++) {
          const char* tile = tile_address(*scene.step, task.shard().blocks, task.head, walk.tile + i);
          visit(KeyTile{tile, scene, walk.position + i * TILE_TOKENS, walk.unmasked});
        }
      }
    };
    if (!masked_tiles_have_non_finite(for_each_tile)) return;
    __syncwarp();
    const int warp_first_row = uniform(first_row), count = uniform(min(16, task.stop_row - warp_first_row));
#pragma unroll 1
    for (int i = 0; i < count; i++) {
      // A row with a NaN score is NaN whatever its values are. Skipping it keeps a cache full of NaNs fast.
      const float sum = i < 8 ? denominator[0] : denominator[1];
      if (__any_sync(ALL_LANES, lane_index() / 4 == i % 8 && sum != sum)) continue;
      const int row = warp_first_row + i;
      const Query own = task.query(row);
      recompute_row<true>(scene, *own.q, own.row, for_each_tile, [&](int dim, State state) {
        if (dim < first_dim || dim >= first_dim + DIMS) return;
        state = with_sink(state, row);
        if (task.writes_states()) store_state(task.state(row), VALUE_DIM, dim, state, task.signature());
        else finish(task.parameters.output, task.result_row(row), dim, state);
      });
    }
  }
};
