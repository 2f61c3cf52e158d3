// The product for a batch, on tensor cores. Lanes 4 * g to 4 * g + 3 load rows g and g + 8 of each 16, and token g of
// each 8. The warps take the columns in turn, with LOADS vectors of a row in each thread.
#include "product.cuh"

constexpr int ROW_TILES = ROWS / 16, TOKEN_TILES = divide_up(BATCH, 8), ROUND_VECTORS = 4 * LOADS * WARPS;

extern "C" __global__ void __launch_bounds__(THREADS) product_batch(const __grid_constant__ Parameters parameters) {
  let_next_kernel_start();
  const int warp = threadIdx.x / 32, g = lane_index() / 4, t = lane_index() % 4, first = 4 * LOADS * warp + t;
  const uint4* rows[2 * ROW_TILES];
  UNROLL for (int i = 0; i < 2 * ROW_TILES; i++) {
    const Place place = place_of(parameters, 8 * i + g);
    rows[i] = (const uint4*)parameters.weights[place.matrix] + (long long)place.row * VECTORS;
  }
  auto is_inside = [](int vector) { return (VECTORS && VECTORS % ROUND_VECTORS == 0) || vector < VECTORS; };
  uint4 weights[LOADS][2 * ROW_TILES], gains[LOADS], x[LOADS][TOKEN_TILES];
  auto load_rows = [&](int start) {
    UNROLL for (int load = 0, vector = start + first; load < LOADS; load++, vector += 4) {
      gains[load] = NORM && is_inside(vector) ? load_vector(parameters.gain, vector) : uint4{};
      UNROLL for (int i = 0; i < 2 * ROW_TILES; i++)
        weights[load][i] = is_inside(vector) ? load_weights(rows[i] + vector) : uint4{};
    }
  };
  auto load_x = [&](int start) {
    UNROLL for (int load = 0, vector = start + first; load < LOADS; load++, vector += 4)
      UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
        const char* row = x_of(parameters, min(8 * tile + g, BATCH - 1));
        x[load][tile] = is_inside(vector) ? load_vector(row, vector) : uint4{};
      }
  };
  load_rows(0);
  wait_for_previous_kernel();
  load_x(0);

  // Each round loads for the next. Loads that it used itself would be put off until then, and their latencies add up.
  float fragments[TOKEN_TILES][ROW_TILES + 1][4] = {};
#pragma unroll 1
  for (int start = 0; start < VECTORS; start += ROUND_VECTORS) {
    UNROLL for (int load = 0; load < LOADS; load++)
      UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
        const uint4 own = x[load][tile];
        if (NORM) add_dots(fragments[tile][ROW_TILES], own, own, own);
        UNROLL for (int i = 0; i < ROW_TILES; i++)
          add_dots(fragments[tile][i], weights[load][2 * i], weights[load][2 * i + 1], with_gain(own, gains[load]));
      }
    if (int next = start + ROUND_VECTORS; next < VECTORS) load_rows(next), load_x(next);
  }

  UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
    UNROLL for (int i = 0; i < 4 * ROW_TILES; i++)
      if (int slot = 8 * tile + 2 * t + i % 2; slot < BATCH)
        sums_by_warp[warp][slot][i / 2 * 8 + g] = fragments[tile][i / 4][i % 4];
    if (NORM && t == g / 2 && 8 * tile + g < BATCH)
      sums_by_warp[warp][8 * tile + g][ROWS] = diagonal(fragments[tile][ROW_TILES], 0);
  }
  __syncthreads();
  for (int index = threadIdx.x; index < OutputPair::COUNT; index += THREADS) OutputPair(parameters, index).store();
}
