// The gate of an MLP whose two projections lie side by side in each row. A thread has one vector of a token's outputs.
#include "model.cuh"

struct Parameters {
  const uint4* both;
  char* y;
  int vectors;  // A row of `y` has so many.
};

extern "C" __global__ void gate(const __grid_constant__ Parameters parameters) {
  int vector = blockIdx.x * blockDim.x + threadIdx.x;
  long long row = (long long)blockIdx.y * parameters.vectors;
  if (vector >= parameters.vectors) return;
  uint4 gates = parameters.both[2 * row + vector], values = parameters.both[2 * row + parameters.vectors + vector], y;
  __align__(16) char items[16];
  UNROLL for (int i = 0; i < ITEMS; i++)
    store_number(items, i, item(gates, i) * item(values, i) / (1 + __expf(-item(gates, i))), DTYPE);
  memcpy(&y, items, sizeof y);
  ((uint4*)parameters.y)[row + vector] = y;
}
