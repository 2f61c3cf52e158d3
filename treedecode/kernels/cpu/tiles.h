// The interface between the threaded driver and the attention loops of each instruction set.
#pragma once
#include <limits.h>
#include <stddef.h>

#include "../masking.h"
#include "layout.h"

#define ROW_GROUP 4      // In decode, this many rows share each load of a key or value.
#define DECODE_ROWS 32   // Decode takes up to this many rows, which share a tile while it is in L1.
#define PREFILL_ROWS 256  // A prefill task has up to this many rows, which share each page's conversion to float32.

// One query token of a batch.
typedef struct {
  const Work* work;
  int token;
  int place;  // This is its position for ALiBi, counted from the start of the sequence.
} Query;

typedef struct {
  Scene scene;
  const Layout* layout;
  int head, first_row, rows;  // Rows count this KV head's queries, by token and then by query head.
  int page_step;              // It is 1, or this rank's stripe count if the task visits a single stripe.
  const Query* queries;       // If the task serves several sequences, this says whose each query token is.
} Task;

// `masking` may be null.
static inline Scene scene_of(const Step* step, const Work* work, const Masking* masking) {
  static const Masking none;
  return (Scene){step, work, masking ?: &none, work->shard.length + work->new_tokens};
}

static inline Query query_of(const Task* task, const Row* row) {
  return task->queries ? task->queries[row->token] : (Query){task->scene.work, row->token};
}

static inline int head_rows(const Step* step, const Work* work) {
  return work->query_tokens * (step->q_heads / step->kv_heads);
}

// Padding rows beyond the task's end repeat its last row.
static inline Row task_row(const Task* task, int row) {
  int group = task->scene.step->q_heads / task->scene.step->kv_heads;
  int index = task->first_row + smaller(row, task->rows - 1);
  Row found = row_for(task->scene, index / group, task->head * group + index % group);
  if (task->queries) found.place = task->queries[found.token].place - task->scene.length;
  return found;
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

// Returns the position of the tile's first token, relative to the sequence's end.
static inline int tile_position(const Task* task, int tile) {
  return slot_position(&task->scene.work->shard, tile * TILE_TOKENS) - task->scene.length;
}

// Writes a row's query, in float32 and padded with zeros, to every `stride`th float of `target`.
static inline void load_query(const Task* task, const Row* row, float* target, int stride) {
  const Query source = query_of(task, row);
  const Array* q = &source.work->q;
  const char* query = row_of(q, source.token, row->head);
  int dim = 0;
  for (; dim < task->scene.step->head_dim; dim++)
    target[dim * stride] = load_number(query + dim * q->dim_stride, q->dtype);
  for (; dim < task->layout->key_dim; dim++) target[dim * stride] = 0;
}

// Returns scratch memory, or null if out of memory. It is reused across steps, since fresh pages cost a fault each.
float* td_scratch(size_t floats);

// Adds the keys of tiles [first, stop) to the task's cleared `states`. `first` begins a page.
typedef void AttendTiles(const Task* task, int first, int stop, float* workspace, float* states);

// This many floats of workspace are enough for any of the loops.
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
