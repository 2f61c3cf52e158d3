// Merges states along the fixed tree of folding.py. A warp has four dims of one row of one slot, and a lane four leaves.
#include "state.cuh"

struct Parameters {
  Output output;  // used when `fold.folded` is null
  Fold fold;
};

static_assert(STRIPES == 4 * 32);

extern "C" __global__ void fold(const __grid_constant__ Parameters parameters) {
  const Fold& fold = parameters.fold;
  int dims = fold.width - STATE_TRAILER, item = (blockIdx.x * blockDim.x + threadIdx.x) / 32, slot = blockIdx.y;
  int index = item / (dims / 4), dim = item % (dims / 4) * 4;
  if (index >= fold.rows) return;
  int row = fold.first_row + index, head = row % fold.all_heads - fold.first_head;
  State leaves[4];
  UNROLL for (int i = 0; i < 4; i++) {
    int leaf = 4 * lane_index() + i, source = fold.sources[leaf];
    long long source_row = (long long)source * fold.state_rows + row / fold.all_heads * fold.heads + head;
    if (head >= 0 && head < fold.heads && source != NO_SOURCE && fold.targets[leaf] == slot)
      leaves[i] = load_state_past_l1(fold.states + source_row * fold.width, dims, dim);
  }
  State state = merge(merge(leaves[0], leaves[1]), merge(leaves[2], leaves[3]));
  UNROLL for (int distance = 1; distance < 32; distance *= 2) state = merge_with_lane_xor(state, distance);
  if (lane_index()) return;
  state = merge(state, {});  // as a combine does to -0
  if (fold.folded) store_state(fold.folded + (slot * fold.rows + index) * fold.width, dims, dim, state, fold.signature);
  else finish(parameters.output, index, dim, state);
}
