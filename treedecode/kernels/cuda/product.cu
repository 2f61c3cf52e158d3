// A weight matrix times the activations of a few tokens, with the steps around it fused in: the RMS norm before it,
// and RoPE, the gate or the residual after it. It needs no tensor cores, because reading the weights takes the time.
//
// A thread block computes ROWS outputs, in pairs. It loads their weights before it waits for the previous kernel, so
// that memory stays busy from one kernel to the next. product.py lists the compile-time constants.
#include "model.cuh"

enum { PLAIN, QKV, GATED, RESIDUAL };

struct Parameters {
  const char *weights[3], *biases[3];  // QKV has three matrices, GATED has two, and the others one.
  const char *x, *gain, *residual;
  const float2* rotations;
  const Route* routes;
  char* y;
  int rows[3], x_stride, y_stride, y_dtype;
  int as_states;  // If set, `y` takes the state rows of a sum. Exactly one rank passes a residual.
  float epsilon;
};

constexpr int VECTORS = COLUMNS / ITEMS, LOADS = VECTORS ? divide_up(VECTORS, THREADS) : 1, WARPS = THREADS / 32;
// With experts, GATED computes one of a token's routes in each block. RESIDUAL lays a token's experts side by side.
constexpr int ROW_VECTORS = TOP_K && KIND == RESIDUAL && VECTORS ? divide_up(VECTORS, TOP_K ? TOP_K : 1) : VECTORS;

struct Place {
  int matrix, row, output;
};

// Finds one row of a pair. Those are RoPE's two dims, or a gate and its value, or else neighbours.
DEVICE Place place_of(const Parameters& parameters, int index) {
  const int* rows = parameters.rows;
  int pair = index / 2, second = index % 2;
  if (KIND == GATED) return {second, min(pair, rows[0] - 1), pair};
  if (KIND != QKV) return {0, min(index, rows[0] - 1), index};
  int output = pair / HALF_HEAD * HEAD_DIM + pair % HALF_HEAD + second * HALF_HEAD;
  int matrix = (output >= rows[0]) + (output >= rows[0] + rows[1]);
  return {matrix, output - (matrix > 0) * rows[0] - (matrix > 1) * rows[1], output};
}

DEVICE void load_weights(const Parameters& parameters, uint4 (&weights)[LOADS][ROWS]) {
  UNROLL for (int load = 0; load < LOADS; load++) {
    int vector = load * THREADS + threadIdx.x;
    bool inside = vector < VECTORS;
    long long first_row = 0;
    if (TOP_K && KIND == GATED) first_row = 2LL * parameters.rows[0] * __ldcg(&parameters.routes[blockIdx.y].expert);
    if constexpr (TOP_K && KIND == RESIDUAL && VECTORS) {
      int route = blockIdx.y * TOP_K + min(vector / ROW_VECTORS, TOP_K - 1);
      first_row = (long long)parameters.rows[0] * __ldcg(&parameters.routes[route].expert), vector %= ROW_VECTORS;
    }
    UNROLL for (int row = 0; row < ROWS; row++) {
      Place place = place_of(parameters, blockIdx.x * ROWS + row);
      const uint4* matrix = (const uint4*)parameters.weights[place.matrix];
      weights[load][row] = inside ? load_once(matrix + (first_row + place.row) * ROW_VECTORS + vector) : uint4{};
    }
  }
}

// The last of the sums is that of the squares of `x`.
DEVICE void multiply(const Parameters& parameters, const uint4 (&weights)[LOADS][ROWS], float (&sums)[BATCH][ROWS + 1]) {
  int first_token = TOP_K && KIND == GATED ? blockIdx.y / (TOP_K ? TOP_K : 1) : blockIdx.y;
  UNROLL for (int load = 0; load < LOADS; load++) {
    int vector = load * THREADS + threadIdx.x;
    if (vector >= VECTORS) break;
    uint4 gain = NORM ? __ldg((const uint4*)parameters.gain + vector) : uint4{};
    UNROLL for (int token = 0; token < BATCH; token++) {
      const char* row = parameters.x + (long long)(first_token + token) * parameters.x_stride * ITEM_BYTES;
      uint4 x = load_fresh((const uint4*)row + vector);
      UNROLL for (int i = 0; i < ITEMS; i++) {
        float value = item(x, i);
        if (NORM) sums[token][ROWS] += value * value, value *= item(gain, i);
        UNROLL for (int row = 0; row < ROWS; row++) sums[token][row] += value * item(weights[load][row], i);
      }
    }
  }
}

DEVICE void store_pair(const Parameters& parameters, int token, const Place (&places)[2], float2 pair) {
  if (KIND == QKV && parameters.rotations && places[0].matrix < 2)
    pair = rotate(pair, parameters.rotations[token * HALF_HEAD + places[0].row % HEAD_DIM]);
  if (KIND == GATED) pair.x *= pair.y / (1 + __expf(-pair.x)) * (TOP_K ? __ldcg(&parameters.routes[token].weight) : 1);
  UNROLL for (int i = 0; i < (KIND == GATED ? 1 : 2); i++) {
    int output = places[i].output;
    if (KIND != QKV && output >= parameters.rows[0]) return;
    float value = i ? pair.y : pair.x;
    if (KIND == RESIDUAL && parameters.residual) value += number(parameters.residual, token * parameters.rows[0] + output);
    store_number(parameters.y, (long long)token * parameters.y_stride + output, value, parameters.y_dtype);
  }
  if (KIND == RESIDUAL && parameters.as_states && places[0].output == 0) {
    float* trailer = (float*)parameters.y + token * parameters.y_stride + parameters.rows[0];
    *(float4*)trailer = {0, parameters.residual ? 1.f : 0.f, 0, 0};
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) product(const __grid_constant__ Parameters parameters) {
  // The routes come from the kernel just before the experts' GATED. Waiting here also makes them safe for the next.
  if (TOP_K && KIND == GATED) wait_for_previous_kernel();
  let_next_kernel_start();
  uint4 weights[LOADS][ROWS];
  load_weights(parameters, weights);
  wait_for_previous_kernel();

  float sums[BATCH][ROWS + 1] = {};
  multiply(parameters, weights, sums);
  __shared__ float by_warp[WARPS][BATCH][ROWS + 1];
  UNROLL for (int token = 0; token < BATCH; token++)
    UNROLL for (int row = 0; row < ROWS + NORM; row++) {
      float sum = warp_sum(sums[token][row]);
      if (lane_index() == 0) by_warp[threadIdx.x / 32][token][row] = sum;
    }
  __syncthreads();

  int token = threadIdx.x / (ROWS / 2), row = threadIdx.x % (ROWS / 2) * 2;
  if (token >= BATCH) return;
  auto total = [&](int row) {
    float sum = 0;
    UNROLL for (int warp = 0; warp < WARPS; warp++) sum += by_warp[warp][token][row];
    return sum;
  };
  float scale = NORM ? rsqrtf(total(ROWS) / (COLUMNS ? COLUMNS : 1) + parameters.epsilon) : 1;
  const Place places[] = {place_of(parameters, blockIdx.x * ROWS + row), place_of(parameters, blockIdx.x * ROWS + row + 1)};
  auto output = [&](int i) {
    const char* bias = parameters.biases[places[i].matrix];
    return total(row + i) * scale + (bias ? number(bias, places[i].row) : 0);
  };
  store_pair(parameters, blockIdx.y + token, places, {output(0), output(1)});
}
