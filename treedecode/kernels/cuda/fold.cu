// Merges states along the fixed tree of folding.py. A warp takes four dims of a slot's row, and a lane four leaves.
#include "state.cuh"

struct Parameters {
  Output output;  // It is used when `fold.folded` is null.
  Fold fold;
};

static_assert(STRIPES == 4 * 32);

extern "C" __global__ void fold(const __grid_constant__ Parameters parameters) {
  const Fold& fold = parameters.fold;
  int dims = fold.width - STATE_TRAILER, item = (blockIdx.x * blockDim.x + threadIdx.x) / 32, slot = blockIdx.y;
  int index = item / (dims / 4), dim = item % (dims / 4) * 4;
  if (index >= fold.rows) return;
  State leaves[4];
  UNROLL for (int i = 0; i < 4; i++) {
    int leaf = 4 * lane_index() + i, source = fold.sources[leaf];
    long long source_row = (long long)source * fold.state_rows + fold.first_row + index;
    if (source != NO_SOURCE && fold.targets[leaf] == slot)
      leaves[i] = load_state_past_l1(fold.states + source_row * fold.width, dims, dim);
  }
  State state = merge(merge(leaves[0], leaves[1]), merge(leaves[2], leaves[3]));
  UNROLL for (int distance = 1; distance < 32; distance *= 2) state = merge_with_lane_xor(state, distance);
  if (lane_index()) return;
  state = merge(state, {});  // Like a combine, turn -0 into 0.
  if (fold.folded) store_state(fold.folded + (slot * fold.rows + index) * fold.width, dims, dim, state, fold.signature);
  else finish(parameters.output, index, dim, state);
}
