// The online softmax of both prefill kernels, on fragments of scores.
#pragma once
#include "prefill_rows.cuh"
#include "recompute.cuh"

constexpr bool HALF_WEIGHTS = DTYPE == FLOAT16;  // 8-bit values are scaled on the way in, which needs bfloat16's range
constexpr float WEIGHT_EXPONENT = HALF_WEIGHTS ? 13 : 0;  // This keeps small weights from underflowing in float16.

// Holds the states of a thread's two rows. The maximum is kept in base 2, so a weight costs one FMA and one ex2.
template <int KEYS>
class ThreadRows : public ThreadQueries {
  float max[2] = {LOWEST, LOWEST}, denominator[2] = {};

  DEVICE float* split_state(long long target) const {
    long long rows_in_all = (long long)parameters.work.query_tokens * parameters.step.q_heads;
    return parameters.states + (blockIdx.y * rows_in_all + target) * STATE_WIDTH;
  }

  DEVICE void write_row(long long target, const State& state, float factor, int r) const {
    const Output& output = parameters.output;
    auto each_pair = [&](auto write) {
      UNROLL for (int j = 0; j < VALUE_DIM / 8; j++)
        write(8 * j + 2 * t, numerator[j][2 * r] * factor, numerator[j][2 * r + 1] * factor);
    };
    if (parameters.states) {
      float* row = split_state(target);
      each_pair([&](int dim, float a, float b) { *(float2*)(row + dim) = {a, b}; });
      if (t == 0)
        *(float4*)(row + VALUE_DIM) = {state.max, state.denominator, float_from(parameters.step.signature), 0};
      return;
    }
    factor *= state.denominator == 0 ? 0 : __fdividef(1, state.denominator);
    if (t == 0 && output.lse) output.lse[target] = state.max + logf(state.denominator);
    long long first = target * output.value_dim;
    unsigned* pairs = (unsigned*)output.data + first / 2;
    if (output.value_dim == VALUE_DIM && output.dtype == BFLOAT16)
      each_pair([&](int dim, float a, float b) { pairs[dim / 2] = round_pair<false>(a, b); });
    else if (output.value_dim == VALUE_DIM && output.dtype == FLOAT16)
      each_pair([&](int dim, float a, float b) { pairs[dim / 2] = round_pair<true>(a, b); });
    else
      each_pair([&](int dim, float a, float b) {
        if (dim < output.value_dim) store_number(output.data, first + dim, a, output.dtype);
        if (dim + 1 < output.value_dim) store_number(output.data, first + dim + 1, b, output.dtype);
      });
  }

  DEVICE State with_sink(const State& state, const Row& row) const {
    const Vector& sinks = parameters.step.sinks;
    return sinks.data && blockIdx.y == 0 ? merge(state, {vector_number(&sinks, row.head), 1}) : state;
  }

  // Writes the warp's rows again if a hidden infinity or NaN may have reached them; see recompute.cuh.
  DEVICE void repair_rows() const {
    const Scene scene = scene_of(parameters);
    auto for_each_tile = [&](auto visit) {
      for (KeyWalk<PAGE_TOKENS> walk(parameters); walk.next();) {
#pragma unroll 1
        for (int i = 0; i < PAGE_TILES; i++) {
          const char* tile = tile_address(parameters.step, parameters.work.shard.blocks, blockIdx.z, walk.tile + i);
          visit(KeyTile{tile, scene, walk.position + i * TILE_TOKENS, walk.unmasked});
        }
      }
    };
    if (!masked_tiles_have_non_finite(for_each_tile)) return;
    __syncwarp();
    const int warp_first_row = first_row - lane_index() / 4;
#pragma unroll 1
    for (int i = 0; i < min(16, head_rows(parameters) - warp_first_row); i++) {
      // A row with a NaN score is NaN whatever its values are. Skipping it keeps a cache full of NaNs fast.
      const float sum = i < 8 ? denominator[0] : denominator[1];
      if (__any_sync(ALL_LANES, lane_index() / 4 == i % 8 && sum != sum)) continue;
      const Row row = row_at(warp_first_row + i);
      recompute_row<true>(scene, row, for_each_tile, [&](int dim, State state) {
        state = with_sink(state, row);
        if (!parameters.states) finish(parameters.output, result_row(row), dim, state);
        else store_state(split_state(result_row(row)), VALUE_DIM, dim, state, parameters.step.signature);
      });
    }
  }

 public:
  float numerator[VALUE_DIM / 8][4], decay[2];

  DEVICE ThreadRows(const Parameters& parameters, int warp) : ThreadQueries(parameters, warp) {
    UNROLL for (auto& fragment : numerator) UNROLL for (float& sum : fragment) sum = 0;
  }

  // Turns dot products into weights, in place.
  DEVICE void soften(float (&scores)[KEYS / 8][4], const int (&positions)[2], bool unmasked, const float* key_scales) {
    score(scores, positions, unmasked, key_scales);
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

  // Rescales the numerator to the maximum of the last `soften`, and packs the weights as mma operands.
  DEVICE void prepare(const float (&scores)[KEYS / 8][4], unsigned (&weights)[KEYS / 16][4]) {
    UNROLL for (auto& fragment : numerator) UNROLL for (int i = 0; i < 4; i++) fragment[i] *= decay[i / 2];
    UNROLL for (int j = 0; j < KEYS / 8; j++)
      UNROLL for (int r = 0; r < 2; r++)
        weights[j / 2][j % 2 * 2 + r] = round_pair<HALF_WEIGHTS>(scores[j][2 * r], scores[j][2 * r + 1]);
  }

  DEVICE void deliver() const {
    UNROLL for (int r = 0; r < 2; r++) {
      float sum = denominator[r];
      UNROLL for (int distance = 1; distance < 4; distance *= 2) sum += from_lane_xor(sum, distance);
      // The rounding error from converting the maximum to base e is folded into the sums.
      float natural = sum == 0 ? LOWEST : __fmul_rn(max[r], LN_2);
      float factor = sum == 0 ? 0 : exponential(fminf(fmaf(max[r], LN_2, -natural) + max[r] * LN_2_REST, 8));
      const State state = with_sink({natural, sum * factor, {factor}}, rows[r]);
      if (has_row(r)) write_row(result_row(rows[r]), state, state.numerator.x, r);
    }
    // An infinite or NaN value reaches every row, so it is enough to look at one.
    float total = 0;
    UNROLL for (auto& fragment : numerator) total += fragment[0] + fragment[1];
    if (__builtin_expect(__any_sync(ALL_LANES, is_non_finite(total)), 0)) repair_rows();
  }
};
