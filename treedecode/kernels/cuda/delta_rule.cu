// One token of the gated delta rule, the recurrent mixer of Qwen3.5 and Qwen3-Next. It updates the state in place.
// The grid is (32 value dims, head, sequence). A lane has one value dim, and the warps take the key dims in turn.
#include "model.cuh"

struct Parameters {
  Array q, k, v, log_decay, rate;  // These are [sequence, head, dim], and the last two have one dim.
  char *state, *out;               // These are [sequence, head, key dim, value dim] and the same without key dims.
  int value_dim, state_dtype;
};

constexpr int WARPS = 8, EACH = divide_up(HEAD_DIM, WARPS);
constexpr float EPSILON = 1e-6f;

DEVICE float entry(const Array& array, int dim) {
  return load_number(row_of(&array, blockIdx.z, blockIdx.y) + dim * array.dim_stride, array.dtype);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) delta_rule(const __grid_constant__ Parameters parameters) {
  __shared__ float q[HEAD_DIM], k[HEAD_DIM];
  __shared__ float2 by_warp[WARPS][32];
  const int warp = warp_index(), dims = parameters.value_dim, dim = min(32 * blockIdx.x + lane_index(), dims - 1);
  const long long head = (long long)blockIdx.z * gridDim.y + blockIdx.y;
  auto place = [&](int i) { return (head * HEAD_DIM + warp + WARPS * i) * dims + dim; };
  const bool is_float32 = parameters.state_dtype == FLOAT32;  // Otherwise it has the model's dtype.
  float state[EACH];
  UNROLL for (int i = 0; i < EACH; i++)
    if (warp + WARPS * i < HEAD_DIM)
      state[i] = is_float32 ? ((float*)parameters.state)[place(i)] : number(parameters.state, place(i));
  const float decay = expf(entry(parameters.log_decay, 0)), rate = entry(parameters.rate, 0);
  const float value = entry(parameters.v, dim);
  for (int i = threadIdx.x; i < HEAD_DIM; i += 32 * WARPS) q[i] = entry(parameters.q, i), k[i] = entry(parameters.k, i);
  __syncthreads();

  float qq = 0, kk = 0, qk = 0;
  for (int i = lane_index(); i < HEAD_DIM; i += 32) qq += q[i] * q[i], kk += k[i] * k[i], qk += q[i] * k[i];
  const float q_scale = rsqrtf((warp_sum(qq) + EPSILON) * HEAD_DIM), k_scale = rsqrtf(warp_sum(kk) + EPSILON);
  float2 recalled = {};  // This is the state times the query, and times the key.
  UNROLL for (int i = 0; i < EACH; i++)
    if (int key = warp + WARPS * i; key < HEAD_DIM) recalled.x += state[i] * q[key], recalled.y += state[i] * k[key];
  by_warp[warp][lane_index()] = recalled, recalled = {}, qk = warp_sum(qk);
  __syncthreads();
  UNROLL for (auto& part : by_warp) recalled.x += part[lane_index()].x, recalled.y += part[lane_index()].y;

  if (32 * blockIdx.x + lane_index() >= dims) return;
  const float change = (value - decay * k_scale * recalled.y) * rate * k_scale;
  UNROLL for (int i = 0; i < EACH; i++)
    if (int key = warp + WARPS * i; key < HEAD_DIM)
      store_number(parameters.state, place(i), state[i] * decay + k[key] * change, parameters.state_dtype);
  if (warp == 0) store_number(parameters.out, head * dims + dim, (decay * recalled.x + qk * change) * q_scale, DTYPE);
}
