// Turns one rank's part of a sum into states. All have the same maximum, so merging them adds their numerators.
#include "state.cuh"

struct Parameters {
  Addends addends;
  float* states;
  int width;
  float denominator;  // It is 1 on the first rank and 0 on the others, so that normalizing divides by 1.
  unsigned signature;
};

extern "C" __global__ void pack_addends(const __grid_constant__ Parameters parameters) {
  const Addends& addends = parameters.addends;
  int dims = parameters.width - STATE_TRAILER, item = blockIdx.x * blockDim.x + threadIdx.x;
  int row = item / (dims / 4), dim = item % (dims / 4) * 4;
  int item_bytes = addends.dtype == FLOAT64 ? 8 : addends.dtype == FLOAT32 ? 4 : 2;
  if (row >= addends.rows) return;
  auto load = [&](int column) {
    long long index = (long long)row * addends.columns + column;
    return column >= 0 && column < addends.columns ? load_number(addends.data + index * item_bytes, addends.dtype) : 0;
  };
  int first = dim - addends.first_column;
  State state = {0, parameters.denominator, {load(first), load(first + 1), load(first + 2), load(first + 3)}};
  store_state(parameters.states + row * parameters.width, dims, dim, state, parameters.signature);
}
