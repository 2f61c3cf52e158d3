// What the threaded driver asks of an instruction set: attention of a few query rows over a run of tiles.
#pragma once
#include "layout.h"

#define MAX_DIM 256
#define ROW_GROUP 4   // rows that share each load of a key or value
#define TASK_ROWS 32  // rows that share a tile while it is in the first-level cache

typedef struct {
  const Step* step;
  const Layout* layout;
  const Shard* shard;
  int head, rows;
  int length;              // slots from this position on hold stale bytes
  int visible[TASK_ROWS];  // a row sees the positions below this
  _Alignas(64) float queries[TASK_ROWS * MAX_DIM];  // [row][key_dim], zero up to a whole ROW_GROUP
} Task;

// Writes the state of the task's rows over tiles [first, stop) into `states`, which the caller has cleared.
typedef void AttendTiles(const Task* task, int first, int stop, float* states);

AttendTiles td_tiles_portable, td_tiles_avx2, td_tiles_avx512;
