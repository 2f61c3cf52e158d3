// One rank's attention over a ragged batch, cut into jobs for OpenMP threads.
//
// A unit is a range of query rows of one KV head. Its tiles are cut into splits, and each split is a job with its own
// state. The states are merged in order, so the result does not depend on scheduling. A reproducible sequence's splits
// are its stripes, whose states are left for fold.c to merge.
//
// Pages that several sequences share have units of their own, with the rows of all those sequences. They come first.
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "prefixes.h"
#include "state.h"

#define DECODE_JOBS_PER_THREAD 8  // Small jobs let the other threads make up for a slow or shared core.
#define PREFILL_JOBS_PER_THREAD 2  // Prefill has fewer jobs, since each must first transpose many queries.
#define MIN_JOB_TILES 32
#define RUN_TILES 512  // Sums restart after this many tiles, which bounds their rounding error at any length.

int td_best_instruction_set(void) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    return AVX512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return AVX2;
#endif
  return PORTABLE;
}

typedef struct {
  Task task;
  int first_tile, stop_tile, first_job, splits;
  long first_float;  // The states of its splits begin here.
} Unit;

typedef struct {
  int count;
  long long tiles;
  long floats, most_floats;  // These are the sizes of all jobs' states, and of the largest job's.
} Jobs;

static int divide_up(long long a, long long b) { return (a + b - 1) / b; }

static int count_units(const Step* step, const Work* work) {
  return step->kv_heads * divide_up(head_rows(step, work), PREFILL_ROWS);
}

// Lists the units of the task's work that visit the tiles from `first_page` on, and returns the end of the list.
static Unit* list_units(Task task, int first_page, int tiles, Unit* unit) {
  const Scene scene = task.scene;
  const int *positions = scene.work->shard.positions, pages = divide_up(tiles, PAGE_TILES);
  const int rows = head_rows(scene.step, scene.work);
  for (task.head = 0; task.head < scene.step->kv_heads; task.head++)
    for (task.first_row = 0; task.first_row < rows; task.first_row += PREFILL_ROWS, unit++) {
      task.rows = smaller(rows - task.first_row, PREFILL_ROWS);
      Reach reach = task_reach(&task, 0, task.rows);
      int stop_page = pages_before(positions, pages, scene.length + reach.below);
      *unit = (Unit){task, PAGE_TILES * larger(first_page_within(scene, &reach, positions, pages), first_page)};
      unit->stop_tile = larger(smaller(PAGE_TILES * stop_page, tiles), unit->first_tile);
    }
  return unit;
}

// A tile takes about as long for each group of rows.
static long long cost_of(const Unit* unit) {
  return (long long)(unit->stop_tile - unit->first_tile) * divide_up(unit->task.rows, ROW_GROUP);
}

static long state_floats(const Task* task) { return (task->rows * state_width(task->layout) + 15) & -16; }

// Cuts the units into jobs of about equal cost.
static Jobs split_units(Unit* units, int count, int threads, int stripes) {
  long long total_cost = 0;
  Jobs jobs = {0};
  for (Unit* unit = units; unit < units + count; unit++) {
    total_cost += cost_of(unit), jobs.tiles += unit->stop_tile - unit->first_tile;
    if (state_floats(&unit->task) > jobs.most_floats) jobs.most_floats = state_floats(&unit->task);
  }
  for (Unit* unit = units; unit < units + count; unit++) {
    int wanted = threads * (unit->task.rows > DECODE_ROWS ? PREFILL_JOBS_PER_THREAD : DECODE_JOBS_PER_THREAD);
    int fair = total_cost ? divide_up(cost_of(unit) * wanted, total_cost) : 1;
    unit->splits = stripes ?: larger(smaller(fair, divide_up(unit->stop_tile - unit->first_tile, MIN_JOB_TILES)), 1);
    unit->first_job = jobs.count, unit->first_float = jobs.floats;
    jobs.count += unit->splits, jobs.floats += unit->splits * state_floats(&unit->task);
  }
  return jobs;
}

// `workspace` begins with room for the states of one run.
static void run_job(const Task* task, int first, int stop, int instruction_set, float* workspace, long run_floats,
                    float* states) {
  AttendTiles* kernel = task->rows > DECODE_ROWS ? FOR_INSTRUCTION_SET(instruction_set, td_prefill)
                                                 : FOR_INSTRUCTION_SET(instruction_set, td_decode);
  int width = state_width(task->layout), run_tiles = RUN_TILES * task->page_step;
  float* run = states;
  do {
    td_clear(run, task->rows, width, task->scene.step->signature);
    kernel(task, first, smaller(first + run_tiles, stop), workspace + run_floats, run);
    if (run != states) td_merge(states, states, run, task->rows, width);
    run = workspace, first += run_tiles;
  } while (first < stop);
}

static int first_tile_of_split(const Unit* unit, int split) {
  long long pages = divide_up(unit->stop_tile - unit->first_tile, PAGE_TILES);
  return smaller(unit->first_tile + PAGE_TILES * (pages * split / unit->splits), unit->stop_tile);
}

static int first_tile_of_stripe(const Unit* unit, int stripe) {
  int stripes = unit->task.page_step;
  return unit->first_tile + PAGE_TILES * ((stripe + stripes - unit->first_tile / PAGE_TILES % stripes) % stripes);
}

static float* result_of(const Task* task, const Row* row, float* states) {
  Query query = query_of(task, row);
  long index = query.work->first_row + query.token * task->scene.step->q_heads + row->head;
  return states + index * state_width(task->layout);
}

static void deliver(const Task* task, float* rows, int with_sinks, float* states) {
  const Step* step = task->scene.step;
  int width = state_width(task->layout);
  for (int index = 0; index < task->rows; index++, rows += width) {
    Row row = task_row(task, index);
    if (with_sinks && step->sinks.data) td_add_sink(rows, width, vector_number(&step->sinks, row.head));
    memcpy(result_of(task, &row, states), rows, sizeof(float) * width);
  }
}

static void merge_into_results(const Task* task, const float* rows, float* states) {
  int width = state_width(task->layout);
  for (int index = 0; index < task->rows; index++, rows += width) {
    Row row = task_row(task, index);
    float* result = result_of(task, &row, states);
    td_merge(result, result, rows, 1, width);
  }
}

static void merge_splits(const Unit* unit, float* merged) {
  const Task* task = &unit->task;
  for (int split = 1; split < unit->splits; split++)
    td_merge(merged, merged, merged + split * state_floats(task), task->rows, state_width(task->layout));
}

float* td_scratch(size_t floats) {
  static _Thread_local float* memory;
  static _Thread_local size_t size;
  if (floats > size) {
    free(memory);
    memory = aligned_alloc(64, sizeof(float) * ((floats + 15) & -16));
    size = memory ? floats : 0;
  }
  return memory;
}

static int run_units(const Step* step, Unit* units, int count, int instruction_set, int threads, int stripes,
                     float* states) {
  const Jobs jobs = split_units(units, count, threads, stripes);
  const long thread_floats = jobs.most_floats + WORKSPACE_FLOATS(units->task.layout);
  float* workspaces = td_scratch(threads * thread_floats + jobs.floats + jobs.count);
  if (!workspaces) return -1;
  float* partials = workspaces + threads * thread_floats;
  int* job_units = (int*)(partials + jobs.floats);
  for (int i = 0; i < count; i++)
    for (int split = 0; split < units[i].splits; split++) job_units[units[i].first_job + split] = i;

#pragma omp parallel num_threads(threads) if (jobs.tiles > MIN_JOB_TILES)
  {
    float* workspace = workspaces + omp_get_thread_num() * thread_floats;
#pragma omp for schedule(dynamic)
    for (int job = 0; job < jobs.count; job++) {
      const Unit* unit = &units[job_units[job]];
      const Task* task = &unit->task;
      int split = job - unit->first_job;
      int first = stripes ? first_tile_of_stripe(unit, split) : first_tile_of_split(unit, split);
      int stop = stripes ? unit->stop_tile : first_tile_of_split(unit, split + 1);
      float* partial = partials + unit->first_float + split * state_floats(task);
      run_job(task, first, stop, instruction_set, workspace, jobs.most_floats, partial);
      long stripe_floats = (long)task->scene.work->query_tokens * step->q_heads * state_width(task->layout);
      if (stripes) deliver(task, partial, split == 0, states + split * stripe_floats);
    }
#pragma omp for nowait
    for (int i = 0; i < (stripes ? 0 : count); i++) {
      merge_splits(&units[i], partials + units[i].first_float);
      if (!units[i].task.queries) deliver(&units[i].task, partials + units[i].first_float, 1, states);
    }
    if (units->task.queries) {  // A row may be in several of the shared units, so one thread takes a whole head.
#pragma omp barrier
#pragma omp for nowait
      for (int head = 0; head < step->kv_heads; head++)
        for (const Unit* unit = units; unit->task.queries; unit++)
          if (unit->task.head == head) merge_into_results(&unit->task, partials + unit->first_float, states);
    }
  }
  return 0;
}

// Writes one state row per query token and head. If `stripes` is not 0, the only work gets such rows for each stripe.
// `maskings` may be null. Returns 0, or -1 when out of memory.
int td_attend(const Step* step, const Layout* layout, const Work* works, const Masking* maskings, int instruction_set,
              int threads, int stripes, float* states) {
  Prefixes* prefixes = td_find_prefixes(step, layout, works, maskings);
  if (!prefixes) return -1;
  int count = 0, status = -1;
  for (int i = 0; i < prefixes->count; i++) count += count_units(step, &prefixes->shared[i].work);
  for (int i = 0; i < step->count; i++) count += count_units(step, &works[i]);
  Unit *units = malloc(sizeof(Unit) * (count + 1)), *next = units;
  if (units) {
    for (const SharedPages* shared = prefixes->shared; shared < prefixes->shared + prefixes->count; shared++) {
      Task task = {scene_of(&prefixes->step, &shared->work, NULL), layout, .page_step = 1, .queries = shared->queries};
      next = list_units(task, shared->first_page, PAGE_TILES * shared->stop_page, next);
    }
    for (int i = 0; i < step->count; i++) {
      Task task = {scene_of(step, &works[i], maskings ? &maskings[i] : NULL), layout, .page_step = larger(stripes, 1)};
      int tiles = divide_up(td_store(step, layout, &works[i], threads), TILE_TOKENS);
      next = list_units(task, prefixes->own_pages[i], tiles, next);
    }
    status = count ? run_units(step, units, count, instruction_set, threads, stripes, states) : 0;
  }
  free(units), free(prefixes);
  return status;
}
