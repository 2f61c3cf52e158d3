// What each query row of a segment may see, kept in shared memory.
// Positions here count back from the sequence's end: its last token is at -1, and slots from 0 on hold stale bytes.
#pragma once
#include "cache.cuh"

template <int PADDED_ROWS>
struct QueryRows {
  float scale[PADDED_ROWS];  // turns a dot product into a score
  int visible[PADDED_ROWS];  // a row sees the positions below this; never less than the row before it
  int target[PADDED_ROWS];   // its row of the result

  DEVICE bool sees_whole_tile(int position) const { return position + TILE_TOKENS <= visible[0]; }
  DEVICE float masked(float score, int row, int position) const {
    return position < visible[row] ? score : minus_infinity();
  }
};
