// Merges states along the fixed tree of folding.py.
#include <string.h>

#include "state.h"

#define MAX_WIDTH (512 + STATE_TRAILER)

// Merges those of `count` leaves that go into `slot`. Returns the result, which may be in `room`, or null if none do.
static const float* fold_leaves(const Fold* fold, const float* row, int slot, int first, int count, float* room) {
  if (fold->targets[first] > slot || fold->targets[first + count - 1] < slot) return NULL;
  if (count == 1)
    return fold->sources[first] == NO_SOURCE ? NULL : row + (long)fold->sources[first] * fold->state_rows * fold->width;
  float other_room[MAX_WIDTH];
  const float* left = fold_leaves(fold, row, slot, first, count / 2, room);
  if (!left) return fold_leaves(fold, row, slot, first + count / 2, count / 2, room);
  const float* right = fold_leaves(fold, row, slot, first + count / 2, count / 2, other_room);
  if (!right) return left;
  td_merge(room, left, right, 1, fold->width);
  return room;
}

void td_fold(const Fold* fold, int threads) {
#pragma omp parallel for num_threads(threads) if (fold->rows > 8)
  for (int index = 0; index < fold->rows; index++) {
    const float* source = fold->states + (long)(fold->first_row + index) * fold->width;
    for (int slot = 0; slot < fold->slots; slot++) {
      float* target = fold->folded + ((long)slot * fold->rows + index) * fold->width;
      const float* state = fold_leaves(fold, source, slot, 0, STRIPES, target);
      if (!state) td_clear(target, 1, fold->width, fold->signature);
      else if (state != target) memcpy(target, state, sizeof(float) * fold->width);
      // A combine turns -0 into 0, so this does too.
      for (int dim = 0; dim < fold->width - STATE_TRAILER; dim++) target[dim] += 0.0f;
    }
  }
}
