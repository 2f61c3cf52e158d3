// The running softmax of both prefill kernels, on fragments of scores.
#pragma once
#include "prefill_rows.cuh"
#include "state.cuh"

constexpr bool HALF_WEIGHTS = DTYPE == FLOAT16;  // 8-bit values are scaled on the way in, which needs bfloat16's range
constexpr float WEIGHT_EXPONENT = HALF_WEIGHTS ? 13 : 0;  // lifts small weights clear of float16's underflow

__shared__ bool cleared;  // whether the block has set a stored infinity or NaN to zero; see `restore_non_finite`

// Sets the infinities and NaNs among eight values in shared memory to zero. Returns whether there were any.
DEVICE bool clear_non_finite(uint4& values) {
  if (!has_non_finite<HALF_WEIGHTS>(values)) return false;
  values = without_non_finite<HALF_WEIGHTS>(values);
  return true;
}

// The states of a thread's two rows. Their maximum is an exponent of two, which makes a weight one FMA and one ex2.
template <int KEYS>
class ThreadRows : public ThreadQueries {
  float max[2] = {LOWEST, LOWEST}, denominator[2] = {};

  DEVICE void write_row(long long target, const State& state, float factor, int r) const {
    const Output& output = parameters.output;
    auto each_pair = [&](auto write) {
      UNROLL for (int j = 0; j < VALUE_DIM / 8; j++)
        write(8 * j + 2 * t, numerator[j][2 * r] * factor, numerator[j][2 * r + 1] * factor);
    };
    if (parameters.states) {
      long long rows_in_all = (long long)parameters.work.query_tokens * parameters.step.q_heads;
      float* row = parameters.states + (blockIdx.y * rows_in_all + target) * STATE_WIDTH;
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

 public:
  float numerator[VALUE_DIM / 8][4], decay[2];

  DEVICE ThreadRows(const Parameters& parameters, int warp) : ThreadQueries(parameters, warp) {
    UNROLL for (auto& fragment : numerator) UNROLL for (float& sum : fragment) sum = 0;
  }

  // Turns dot products into weights, in place.
  DEVICE void soften(float (&scores)[KEYS / 8][4], const int (&positions)[2], bool plain, const float* key_scales) {
    score(scores, positions, plain, key_scales);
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

  // Catches the numerator up with the last `soften`, and makes its weights operands.
  DEVICE void prepare(const float (&scores)[KEYS / 8][4], unsigned (&weights)[KEYS / 16][4]) {
    UNROLL for (auto& fragment : numerator) UNROLL for (int i = 0; i < 4; i++) fragment[i] *= decay[i / 2];
    UNROLL for (int j = 0; j < KEYS / 8; j++)
      UNROLL for (int r = 0; r < 2; r++)
        weights[j / 2][j % 2 * 2 + r] = round_pair<HALF_WEIGHTS>(scores[j][2 * r], scores[j][2 * r + 1]);
  }

  // The tensor cores multiply every value with every row's weight, and zero times an infinity or NaN is NaN. So the
  // kernels set such values to zero in masked pages. If they found any, they call this slow pass over those pages in
  // the cache, which gives NaN to the rows that do see them.
  DEVICE void restore_non_finite() {
    constexpr unsigned ROUNDS_TO_INFINITY = 0x7f7f8000u;  // in bfloat16, which scaled 8-bit values pass through
    const Scene scene = scene_of(parameters);
    for (KeyWalk<PAGE_TOKENS> walk(parameters); walk.next();) {
      _Pragma("unroll 1") for (int key = 0; key < PAGE_TOKENS && !walk.plain; key++) {
        const int position = walk.position + key, within = key % TILE_TOKENS;
        const bool sees[2] = {is_visible(scene, &rows[0], position) != 0, is_visible(scene, &rows[1], position) != 0};
        if (!sees[0] && !sees[1]) continue;
        const char* tile =
            tile_address(parameters.step, parameters.work.shard.blocks, blockIdx.z, walk.tile + key / TILE_TOKENS);
        const float scale = QUANTIZED ? ((const float*)(tile + SCALES_OFFSET))[2 * within + 1] : 1;
        UNROLL for (int j = 0; j < VALUE_DIM / 8; j++)
          UNROLL for (int i = 0; i < 4; i++) {
            float value = load_item(tile + VALUES_OFFSET + within * VALUE_STRIDE, 8 * j + 2 * t + i % 2, DTYPE) * scale;
            if (magnitude_bits(value) >= ROUNDS_TO_INFINITY && sees[i / 2]) numerator[j][i] = not_a_number();
          }
      }
    }
  }

  DEVICE void deliver() const {
    UNROLL for (int r = 0; r < 2; r++) {
      float sum = denominator[r];
      UNROLL for (int distance = 1; distance < 4; distance *= 2) sum += from_lane_xor(sum, distance);
      // What the maximum loses in its change of base goes into the sums.
      float natural = sum == 0 ? LOWEST : __fmul_rn(max[r], LN_2);
      float factor = sum == 0 ? 0 : exponential(fminf(fmaf(max[r], LN_2, -natural) + max[r] * LN_2_REST, 8));
      State state{natural, sum * factor, {factor}};
      const Vector& sinks = parameters.step.sinks;
      if (sinks.data && blockIdx.y == 0) state = merge(state, {vector_number(&sinks, rows[r].head), 1});
      if (has_row(r)) write_row(result_row(r), state, state.numerator.x, r);
    }
  }
};
