// The attention state and its merge. A thread holds four dims of one row. See docs/algorithm.md.
#pragma once
#include "device.cuh"

struct State {
  float max = LOWEST, denominator = 0;
  float4 numerator = {0, 0, 0, 0};
};

DEVICE State merge(const State& a, const State& b) {
  float max = fmaxf(a.max, b.max), a_weight = exponential(a.max - max), b_weight = exponential(b.max - max);
  auto mix = [&](float x, float y) { return __fmaf_rn(x, a_weight, __fmul_rn(y, b_weight)); };
  return {max, mix(a.denominator, b.denominator),
          {mix(a.numerator.x, b.numerator.x), mix(a.numerator.y, b.numerator.y), mix(a.numerator.z, b.numerator.z),
           mix(a.numerator.w, b.numerator.w)}};
}

DEVICE State merge_with_lane_xor(const State& mine, int distance) {
  auto other = [&](float x) { return from_lane_xor(x, distance); };
  const float4& n = mine.numerator;
  return merge(mine, {other(mine.max), other(mine.denominator), {other(n.x), other(n.y), other(n.z), other(n.w)}});
}

// Rescales all states to their common maximum, which takes far fewer dependent steps than merging in pairs.
template <int COUNT>
DEVICE State merge_all(const State& first, const State (&rest)[COUNT]) {
  State all;
  all.max = first.max;
  UNROLL for (const State& part : rest) all.max = fmaxf(all.max, part.max);
  auto add = [&](const State& part) {
    float weight = exponential(part.max - all.max);
    const float4 &x = part.numerator, &sum = all.numerator;
    all.denominator += weight * part.denominator;
    all.numerator = {sum.x + weight * x.x, sum.y + weight * x.y, sum.z + weight * x.z, sum.w + weight * x.w};
  };
  add(first);
  UNROLL for (const State& part : rest) add(part);
  return all;
}

// Merges `load(first)`, `load(first + stride)` and so on, below `stop`, with AT_ONCE loads in flight.
template <int AT_ONCE, class Load>
DEVICE State merge_strided(State state, int first, int stop, int stride, Load load) {
#pragma unroll 1
  for (; first < stop; first += AT_ONCE * stride) {
    State parts[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      if (first + i * stride < stop) parts[i] = load(first + i * stride);
    state = merge_all(state, parts);
  }
  return state;
}

// A row in memory has `dims` floats of numerator, then the trailer.
DEVICE State load_state(const float* row, int dims, int dim) {
  float2 trailer = *(const float2*)(row + dims);
  return {trailer.x, trailer.y, *(const float4*)(row + dim)};
}

// Bypasses L1, which is not coherent with the writes of other thread blocks.
DEVICE State load_state_past_l1(const float* row, int dims, int dim) {
  float2 trailer = __ldcg((const float2*)(row + dims));
  return {trailer.x, trailer.y, __ldcg((const float4*)(row + dim))};
}

DEVICE void store_state(float* row, int dims, int dim, const State& state, unsigned signature = 0) {
  *(float4*)(row + dim) = state.numerator;
  if (dim == 0) *(float4*)(row + dims) = {state.max, state.denominator, float_from(signature), 0};
}

DEVICE void finish(const Output& output, long long row, int dim, const State& state) {
  float x[] = {state.numerator.x, state.numerator.y, state.numerator.z, state.numerator.w};
  float inverse = state.denominator == 0 ? 0 : __fdividef(1, state.denominator);
  UNROLL for (int i = 0; i < 4; i++) x[i] *= inverse;
  long long first = row * output.value_dim + dim;
  // Use one wide store if possible: the output may lie across PCIe, where each store is a packet.
  bool whole = output.value_dim % 4 == 0 && dim < output.value_dim;
  if (__builtin_expect(whole && (output.dtype == BFLOAT16 || output.dtype == FLOAT16), 1)) {
    auto narrow = [&](int i) { return output.dtype == BFLOAT16 ? to_bfloat16(x[i]) : to_float16(x[i]); };
    ((ushort4*)output.data)[first / 4] = {narrow(0), narrow(1), narrow(2), narrow(3)};
  } else if (whole && output.dtype == FLOAT32) {
    ((float4*)output.data)[first / 4] = {x[0], x[1], x[2], x[3]};
  } else {
#pragma unroll 1
    for (int i = 0; i < min(4, output.value_dim - dim); i++)
      store_number(output.data, first + i, i == 0 ? x[0] : i == 1 ? x[1] : i == 2 ? x[2] : x[3], output.dtype);
  }
  if (dim == 0 && output.lse) output.lse[row] = state.max + logf(state.denominator);
}
