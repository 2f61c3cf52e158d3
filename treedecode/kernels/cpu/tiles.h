// What the threaded driver asks of an instruction set: attention of some query rows over a run of tiles.
#pragma once
#include <stddef.h>

#include "../sight.h"
#include "layout.h"

#define ROW_GROUP 4      // in decode, rows that share each load of a key or value
#define DECODE_ROWS 32   // at most, and they share a tile while it is in the first-level cache
#define PREFILL_ROWS 256  // at most, and they share the widening of each page

typedef struct {
  Scene scene;
  const Layout* layout;
  int head, first_row, rows;  // rows count this KV head's queries, by token and then by query head
  int page_step;              // 1, or the number of stripes here if it visits just one
} Task;

static inline int head_rows(const Step* step, const Work* work) {
  return work->query_tokens * (step->q_heads / step->kv_heads);
}

// Rows beyond the task's last stand for that one.
static inline Row task_row(const Task* task, int row) {
  int group = task->scene.step->q_heads / task->scene.step->kv_heads;
  int index = task->first_row + smaller(row, task->rows - 1);
  return row_for(task->scene, index / group, task->head * group + index % group);
}

static inline Reach task_reach(const Task* task, int first_row, int rows) {
  return reach_of(task->scene, task_row(task, first_row).token, task_row(task, first_row + rows - 1).token);
}

static inline const char* task_tile(const Task* task, int tile) {
  return tile_address(task->scene.step, task->layout, &task->scene.work->shard, task->head, tile);
}

static inline int tile_after(const Task* task, int tile) {
  return ++tile % PAGE_TILES ? tile : tile + (task->page_step - 1) * PAGE_TILES;
}

// Counted from the sequence's end.
static inline int tile_position(const Task* task, int tile) {
  return slot_position(&task->scene.work->shard, tile * TILE_TOKENS) - task->scene.length;
}

// Writes a row's query, in float32 and padded with zeros, to every `stride`th float of `target`.
static inline void load_query(const Task* task, const Row* row, float* target, int stride) {
  const Array* q = &task->scene.work->q;
  const char* query = row_of(q, row->token, row->head);
  int dim = 0;
  for (; dim < task->scene.step->head_dim; dim++)
    target[dim * stride] = load_number(query + dim * q->dim_stride, q->dtype);
  for (; dim < task->layout->key_dim; dim++) target[dim * stride] = 0;
}

// Memory that lasts from step to step, because fresh pages would cost a fault each. Null if there is none.
float* td_scratch(size_t floats);

// Adds the keys of tiles [first, stop) to the task's cleared `states`. `first` begins a page.
typedef void AttendTiles(const Task* task, int first, int stop, float* workspace, float* states);

// Its floats, for any of the loops.
#define WORKSPACE_FLOATS(layout) ((PREFILL_ROWS + PAGE_TOKENS) * ((layout)->key_dim + (layout)->value_dim))

AttendTiles td_decode_portable, td_decode_avx2, td_decode_avx512;
AttendTiles td_prefill_portable, td_prefill_avx2, td_prefill_avx512;

// Writes the weights of the task's rows for the keys of tiles [first, stop) that `target` has room for.
typedef void WeighTiles(const Task* task, int first, int stop, float* workspace, const Weights* target, float hidden);
WeighTiles td_weigh_portable, td_weigh_avx2, td_weigh_avx512;
WeighTiles td_weigh_panels_portable, td_weigh_panels_avx2, td_weigh_panels_avx512;

enum { PORTABLE, AVX2, AVX512 };
#ifdef __x86_64__
#define FOR_INSTRUCTION_SET(set, name) (set == AVX512 ? name##_avx512 : set == AVX2 ? name##_avx2 : name##_portable)
#else
#define FOR_INSTRUCTION_SET(set, name) name##_portable
#endif
