// Normalises each query and key head, if it has gains, and applies RoPE in place. A warp has one head of one token.
#include "model.cuh"

struct Parameters {
  char* qkv;
  const char* gains[2];  // For queries, and for keys.
  const float2* rotations;
  int q_heads, stride;
  float epsilon;
};

extern "C" __global__ void head_norm(const __grid_constant__ Parameters parameters) {
  constexpr int EACH = divide_up(HALF_HEAD, 32);
  int head = blockIdx.x, token = blockIdx.y;
  char* x = parameters.qkv + ((long long)token * parameters.stride + head * HEAD_DIM) * ITEM_BYTES;
  const char* gain = parameters.gains[head >= parameters.q_heads];
  let_next_kernel_start();
  wait_for_previous_kernel();
  float2 pairs[EACH];
  float squares = 0;
  UNROLL for (int i = 0; i < EACH; i++) {
    int dim = 32 * i + lane_index();
    pairs[i] = dim < HALF_HEAD ? float2{number(x, dim), number(x, dim + HALF_HEAD)} : float2{};
    squares += pairs[i].x * pairs[i].x + pairs[i].y * pairs[i].y;
  }
  float scale = rsqrtf(warp_sum(squares) / HEAD_DIM + parameters.epsilon);
  UNROLL for (int i = 0; i < EACH; i++) {
    int dim = 32 * i + lane_index();
    if (dim >= HALF_HEAD) break;
    if (gain) pairs[i].x *= scale * number(gain, dim), pairs[i].y *= scale * number(gain, dim + HALF_HEAD);
    float2 rotated = rotate(pairs[i], parameters.rotations[token * HALF_HEAD + dim]);
    store_number(x, dim, rotated.x, DTYPE);
    store_number(x, dim + HALF_HEAD, rotated.y, DTYPE);
  }
}
