// One rank's attention over a ragged batch, cut into tasks for OpenMP threads.
//
// A unit is up to TASK_ROWS query rows of one KV head. Its tiles are cut into splits; each split is a task
// with a state of its own, and those are merged in order, so the bits do not depend on the scheduling.
#include <stdlib.h>
#include <string.h>

#include "../formats.h"
#include "state.h"
#include "tiles.h"

#define TASKS_PER_THREAD 8  // lets the others catch up for a core that is slow or shared
#define MIN_TASK_TILES 32
#define RUN_TILES 256  // sums start afresh this often, which bounds their rounding error at any length

enum { PORTABLE, AVX2, AVX512 };

int td_best_instruction_set(void) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    return AVX512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return AVX2;
#endif
  return PORTABLE;
}

static AttendTiles* loop_for(int instruction_set) {
#ifdef __x86_64__
  if (instruction_set != PORTABLE) return instruction_set == AVX512 ? td_tiles_avx512 : td_tiles_avx2;
#endif
  return td_tiles_portable;
}

typedef struct {
  const Work* work;
  int head, first_row, rows;  // rows count this head's queries, by token and then by query head
  int tiles, first_task, splits;
} Unit;

static int divide_up(long long a, long long b) { return (a + b - 1) / b; }
static int smaller(int a, int b) { return a < b ? a : b; }
static int group_size(const Step* step) { return step->q_heads / step->kv_heads; }
static int row_token(const Step* step, const Unit* unit, int row) { return (unit->first_row + row) / group_size(step); }
static int row_head(const Step* step, const Unit* unit, int row) {
  return unit->head * group_size(step) + (unit->first_row + row) % group_size(step);
}

static void prepare(Task* task, const Step* step, const Layout* layout, const Unit* unit) {
  const Work* work = unit->work;
  task->step = step, task->layout = layout, task->shard = &work->shard;
  task->head = unit->head, task->rows = unit->rows, task->length = work->shard.length + work->new_tokens;
  int padded_rows = divide_up(unit->rows, ROW_GROUP) * ROW_GROUP;
  int first_position = task->length - work->later_tokens - work->query_tokens;
  memset(task->queries, 0, sizeof(float) * padded_rows * layout->key_dim);
  for (int row = 0; row < padded_rows; row++) {
    int token = row_token(step, unit, smaller(row, unit->rows - 1));
    task->visible[row] = step->causal ? first_position + token + 1 : task->length;
    if (row >= unit->rows) continue;
    const char* query = row_of(&work->q, token, row_head(step, unit, row));
    for (int dim = 0; dim < step->head_dim; dim++)
      task->queries[row * layout->key_dim + dim] = load_number(query + dim * work->q.dim_stride, work->q.dtype);
  }
}

static void run_task(const Step* step, const Layout* layout, const Unit* unit, int split, AttendTiles* attend_tiles,
                     float* states) {
  Task task;
  float run[TASK_ROWS * (MAX_DIM + STATE_TRAILER)];
  int width = state_width(layout);
  int first = (long long)unit->tiles * split / unit->splits, stop = unit->tiles * (split + 1LL) / unit->splits;
  prepare(&task, step, layout, unit);
  td_clear(states, unit->rows, width, step->signature);
  for (; first < stop; first += RUN_TILES) {
    td_clear(run, unit->rows, width, step->signature);
    attend_tiles(&task, first, smaller(first + RUN_TILES, stop), run);
    td_merge(states, states, run, unit->rows, width);
  }
}

static void merge_splits(const Step* step, const Unit* unit, float* partials, long task_floats, int width,
                         float* states) {
  float* merged = partials + unit->first_task * task_floats;
  for (int split = 1; split < unit->splits; split++)
    td_merge(merged, merged, merged + split * task_floats, unit->rows, width);
  for (int row = 0; row < unit->rows; row++) {
    long target = unit->work->first_row + row_token(step, unit, row) * step->q_heads + row_head(step, unit, row);
    memcpy(states + target * width, merged + row * width, sizeof(float) * width);
  }
}

// Stores the new tokens, lists the units, and returns the number of tiles they will visit.
static long long plan_units(const Step* step, const Layout* layout, const Work* works, Unit* unit) {
  long long total = 0;
  for (const Work* work = works; work < works + step->count; work++) {
    int tiles = divide_up(td_store(step, layout, work), TILE_TOKENS), rows = work->query_tokens * group_size(step);
    for (int head = 0; head < step->kv_heads; head++)
      for (int row = 0; row < rows; row += TASK_ROWS, total += tiles)
        *unit++ = (Unit){.work = work, .head = head, .first_row = row, .rows = smaller(rows - row, TASK_ROWS),
                         .tiles = tiles};
  }
  return total;
}

// Writes a state row per query token and head. Returns 0, or -1 when out of memory.
int td_attend(const Step* step, const Layout* layout, const Work* works, int instruction_set, int threads,
              float* states) {
  int unit_count = 0, most_rows = 0, width = state_width(layout);
  for (int i = 0; i < step->count; i++) {
    int rows = works[i].query_tokens * group_size(step);
    unit_count += step->kv_heads * divide_up(rows, TASK_ROWS);
    if (rows > most_rows) most_rows = smaller(rows, TASK_ROWS);
  }
  long task_floats = (long)most_rows * width, most_tasks = unit_count + threads * TASKS_PER_THREAD;
  Unit* units = malloc(sizeof(Unit) * unit_count + (sizeof(int) + sizeof(float) * task_floats) * most_tasks);
  if (!units) return -1;
  int* task_units = (int*)(units + unit_count);
  float* partials = (float*)(task_units + most_tasks);

  long long total_tiles = plan_units(step, layout, works, units);
  int task_tiles = divide_up(total_tiles, threads * TASKS_PER_THREAD), task_count = 0;
  if (task_tiles < MIN_TASK_TILES) task_tiles = MIN_TASK_TILES;
  for (int i = 0; i < unit_count; i++) {
    units[i].first_task = task_count;
    units[i].splits = units[i].tiles ? divide_up(units[i].tiles, task_tiles) : 1;
    for (int split = 0; split < units[i].splits; split++) task_units[task_count++] = i;
  }

  AttendTiles* attend_tiles = loop_for(instruction_set);
#pragma omp parallel num_threads(threads) if (total_tiles > MIN_TASK_TILES)
  {
#pragma omp for schedule(dynamic)
    for (int task = 0; task < task_count; task++) {
      const Unit* unit = &units[task_units[task]];
      run_task(step, layout, unit, task - unit->first_task, attend_tiles, partials + task * task_floats);
    }
#pragma omp for nowait
    for (int i = 0; i < unit_count; i++) merge_splits(step, &units[i], partials, task_floats, width, states);
  }
  free(units);
  return 0;
}
