// Merges the states that a kernel has left for each split of the keys. A thread has four dims of a row, and
// the teams of a block take the splits in turn.
#include "state.cuh"

struct Parameters {
  Output output;  // It is used when `merged` is null.
  const float* states;  // [split][row]
  float* merged;
  int rows, width, splits, teams;
  int stride;  // So many floats lie between the rows of `states`.
};

constexpr int THREADS = 256, AT_ONCE = 9;  // With 16 teams, one round takes a split from every SM.

extern "C" __global__ void __launch_bounds__(THREADS, 3) merge_splits(const __grid_constant__ Parameters parameters) {
  __shared__ State by_thread[THREADS];
  const int rows = parameters.rows, width = parameters.width, stride = parameters.stride, dims = width - STATE_TRAILER;
  const int teams = parameters.teams, team_threads = THREADS / teams, team = threadIdx.x / team_threads;
  const int item = blockIdx.x * team_threads + threadIdx.x % team_threads;
  const int row = min(item / (dims / 4), rows - 1), dim = item % (dims / 4) * 4;
  const float* first = parameters.states + row * stride;
  let_next_kernel_start();
  wait_for_previous_kernel();
  State state = merge_strided<AT_ONCE>({}, team, parameters.splits, teams,
                                       [&](int split) { return load_state(first + split * rows * stride, dims, dim); });
  by_thread[threadIdx.x] = state;
  __syncthreads();
  if (team || item >= rows * (dims / 4)) return;
  state = merge_strided<8>(state, team_threads, THREADS, team_threads,
                           [&](int offset) { return by_thread[offset + threadIdx.x]; });
  if (!parameters.merged) return finish(parameters.output, row, dim, state);
  store_state(parameters.merged + row * width, dims, dim, state, bits_of(first[dims + STATE_SIGNATURE]));
}
