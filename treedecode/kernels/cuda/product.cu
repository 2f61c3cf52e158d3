// The product for very few tokens, and that of experts. Each thread holds its columns of all the block's rows at once.
#include "product.cuh"

constexpr int LOADS = VECTORS ? divide_up(VECTORS, THREADS) : 1;
// With experts, GATED computes one of a token's routes in each block. RESIDUAL lays a token's experts side by side.
constexpr int ROW_VECTORS = TOP_K && KIND == RESIDUAL && VECTORS ? divide_up(VECTORS, TOP_K ? TOP_K : 1) : VECTORS;
static_assert(OutputPair::COUNT <= THREADS);

typedef uint4 Rows[LOADS][ROWS];

DEVICE int vector_of(int load) { return load * THREADS + threadIdx.x; }
DEVICE bool is_inside(int load) { return (load + 1) * THREADS <= VECTORS || vector_of(load) < VECTORS; }

DEVICE void load_rows(const Parameters& parameters, Rows& weights) {
  UNROLL for (int load = 0; load < LOADS; load++) {
    int vector = vector_of(load);
    long long first_row = 0;
    if (TOP_K && KIND == GATED) first_row = 2LL * parameters.rows[0] * __ldcg(&parameters.routes[blockIdx.y].expert);
    if constexpr (TOP_K && KIND == RESIDUAL && VECTORS) {
      int route = blockIdx.y * TOP_K + min(vector / ROW_VECTORS, TOP_K - 1);
      first_row = (long long)parameters.rows[0] * __ldcg(&parameters.routes[route].expert), vector %= ROW_VECTORS;
    }
    UNROLL for (int row = 0; row < ROWS; row++) {
      Place place = place_of(parameters, row);
      const uint4* start = (const uint4*)parameters.weights[place.matrix] + (first_row + place.row) * ROW_VECTORS;
      weights[load][row] = is_inside(load) ? load_weights(start + vector) : uint4{};
    }
  }
}

#if TENSOR_CORES
// This needs only the diagonal of each result, and still takes far fewer instructions than widening the weights would.
DEVICE void multiply(const Rows& weights, const uint4 (&x)[LOADS], const uint4 (&gains)[LOADS], float* sums) {
  float fragments[ROWS / 2 + 1][4] = {};
  UNROLL for (int load = 0; load < LOADS; load++) {
    if (NORM) add_dots(fragments[ROWS / 2], x[load], x[load], x[load]);
    UNROLL for (int row = 0; row < ROWS; row += 2)
      add_dots(fragments[row / 2], weights[load][row], weights[load][row + 1], with_gain(x[load], gains[load]));
  }
  UNROLL for (int row = 0; row < ROWS + NORM; row++) {
    float sum = diagonal(fragments[row / 2], row % 2);
    sum += from_lane_xor(sum, 4), sum += from_lane_xor(sum, 9), sum += from_lane_xor(sum, 18);
    if (lane_index() == 0) sums[row] = sum;
  }
}
#else
DEVICE void multiply(const Rows& weights, const uint4 (&x)[LOADS], const uint4 (&gains)[LOADS], float* sums) {
  float own[ROWS + 1] = {};
  UNROLL for (int load = 0; load < LOADS; load++)
    UNROLL for (int i = 0; i < ITEMS; i++) {
      float value = item(x[load], i);
      if (NORM) own[ROWS] += value * value, value *= item(gains[load], i);
      UNROLL for (int row = 0; row < ROWS; row++) own[row] += value * item(weights[load][row], i);
    }
  UNROLL for (int row = 0; row < ROWS + NORM; row++) {
    float sum = warp_sum(own[row]);
    if (lane_index() == 0) sums[row] = sum;
  }
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS) product(const __grid_constant__ Parameters parameters) {
  // The routes come from the kernel just before the experts' GATED. Waiting here also makes them safe for the next.
  if (TOP_K && KIND == GATED) wait_for_previous_kernel();
  let_next_kernel_start();
  Rows weights;
  load_rows(parameters, weights);
  uint4 x[LOADS], gains[LOADS];
  UNROLL for (int load = 0; load < LOADS; load++)
    gains[load] = NORM && is_inside(load) ? load_vector(parameters.gain, vector_of(load)) : uint4{};
  wait_for_previous_kernel();

  const int first_token = TOP_K && KIND == GATED ? blockIdx.y / (TOP_K ? TOP_K : 1) : blockIdx.y;
  auto load_x = [&](int slot) {
    UNROLL for (int load = 0; load < LOADS; load++)
      x[load] = is_inside(load) ? load_vector(x_of(parameters, first_token + slot), vector_of(load)) : uint4{};
  };
  load_x(0);
  const OutputPair pair(parameters, threadIdx.x);
  UNROLL for (int slot = 0; slot < BATCH; slot++) {
    if (slot) load_x(slot);
    multiply(weights, x, gains, sums_by_warp[threadIdx.x / 32][slot]);
  }
  __syncthreads();
  if (threadIdx.x < OutputPair::COUNT) pair.store();
}
