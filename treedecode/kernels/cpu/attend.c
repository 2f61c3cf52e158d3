// One rank's attention over a ragged batch, cut into jobs for OpenMP threads.
//
// A unit is some query rows of one KV head. Its tiles are cut into splits; each split is a job with a state of its own,
// and those are merged in order, so the bits do not depend on the scheduling. A reproducible sequence's splits are
// its stripes, whose states are left for fold.c to merge.
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "state.h"
#include "tiles.h"

#define DECODE_JOBS_PER_THREAD 8  // lets the others catch up for a core that is slow or shared
#define PREFILL_JOBS_PER_THREAD 2  // fewer, since each must first rearrange many queries
#define MIN_JOB_TILES 32
#define RUN_TILES 512  // sums start afresh this often, which bounds their rounding error at any length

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
} Unit;

static int divide_up(long long a, long long b) { return (a + b - 1) / b; }

// Stores the new tokens, lists the units, and returns the number of tiles they will visit.
static long long plan_units(const Step* step, const Layout* layout, const Work* works, const Sight* sights, int threads,
                            int stripes, Unit* unit) {
  static const Sight none;
  long long total = 0;
  for (int i = 0; i < step->count; i++) {
    const Work* work = &works[i];
    Scene scene = {step, work, sights ? &sights[i] : &none, work->shard.length + work->new_tokens};
    int tiles = divide_up(td_store(step, layout, work, threads), TILE_TOKENS), pages = divide_up(tiles, PAGE_TILES);
    for (int head = 0; head < step->kv_heads; head++)
      for (int row = 0; row < head_rows(step, work); row += PREFILL_ROWS, unit++) {
        int rows = smaller(head_rows(step, work) - row, PREFILL_ROWS);
        unit->task = (Task){scene, layout, head, row, rows, larger(stripes, 1)};
        Reach reach = task_reach(&unit->task, 0, unit->task.rows);
        int stop_page = pages_before(work->shard.positions, pages, scene.length + reach.below);
        unit->first_tile = PAGE_TILES * first_page_within(scene, &reach, work->shard.positions, pages);
        unit->stop_tile = larger(smaller(PAGE_TILES * stop_page, tiles), unit->first_tile);
        total += unit->stop_tile - unit->first_tile;
      }
  }
  return total;
}

// `workspace` begins with room for the states of one run.
static void run_job(const Task* task, int first, int stop, int instruction_set, float* workspace, long run_floats,
                    float* states) {
  AttendTiles* attend_tiles = task->rows > DECODE_ROWS ? FOR_INSTRUCTION_SET(instruction_set, td_prefill)
                                                       : FOR_INSTRUCTION_SET(instruction_set, td_decode);
  int width = state_width(task->layout), run_tiles = RUN_TILES * task->page_step;
  float* run = states;
  do {
    td_clear(run, task->rows, width, task->scene.step->signature);
    attend_tiles(task, first, smaller(first + run_tiles, stop), workspace + run_floats, run);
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

static void deliver(const Task* task, float* rows, int with_sinks, float* states) {
  const Step* step = task->scene.step;
  int width = state_width(task->layout);
  for (int index = 0; index < task->rows; index++, rows += width) {
    Row row = task_row(task, index);
    if (with_sinks && step->sinks.data) td_add_sink(rows, width, vector_number(&step->sinks, row.head));
    long target = task->scene.work->first_row + row.token * step->q_heads + row.head;
    memcpy(states + target * width, rows, sizeof(float) * width);
  }
}

static void merge_splits(const Unit* unit, float* partials, long job_floats, float* states) {
  float* merged = partials + unit->first_job * job_floats;
  for (int split = 1; split < unit->splits; split++)
    td_merge(merged, merged, merged + split * job_floats, unit->task.rows, state_width(unit->task.layout));
  deliver(&unit->task, merged, 1, states);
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

// Writes a state row per query token and head, and that for each of the `stripes` of a lone work if they are not 0.
// `sights` may be null. Returns 0, or -1 when out of memory.
int td_attend(const Step* step, const Layout* layout, const Work* works, const Sight* sights, int instruction_set,
              int threads, int stripes, float* states) {
  int unit_count = 0, most_rows = 0;
  for (int i = 0; i < step->count; i++) {
    unit_count += step->kv_heads * divide_up(head_rows(step, &works[i]), PREFILL_ROWS);
    most_rows = larger(most_rows, smaller(head_rows(step, &works[i]), PREFILL_ROWS));
  }
  int wanted_jobs = threads * (most_rows > DECODE_ROWS ? PREFILL_JOBS_PER_THREAD : DECODE_JOBS_PER_THREAD);
  long most_jobs = stripes ? unit_count * stripes : unit_count + wanted_jobs;
  long job_floats = (most_rows * state_width(layout) + 15) & -16;
  long thread_floats = job_floats + WORKSPACE_FLOATS(layout);
  float* workspaces = td_scratch(threads * thread_floats + most_jobs * job_floats);
  Unit* units = workspaces ? malloc(sizeof(Unit) * unit_count + sizeof(int) * most_jobs) : NULL;
  if (!units) return -1;
  int* job_units = (int*)(units + unit_count);
  float* partials = workspaces + threads * thread_floats;

  long long total_tiles = plan_units(step, layout, works, sights, threads, stripes, units);
  int job_tiles = larger(divide_up(total_tiles, wanted_jobs), MIN_JOB_TILES), job_count = 0;
  for (int i = 0; i < unit_count; i++) {
    units[i].first_job = job_count;
    units[i].splits = stripes ?: larger(divide_up(units[i].stop_tile - units[i].first_tile, job_tiles), 1);
    for (int split = 0; split < units[i].splits; split++) job_units[job_count++] = i;
  }

#pragma omp parallel num_threads(threads) if (total_tiles > MIN_JOB_TILES)
  {
    float* workspace = workspaces + omp_get_thread_num() * thread_floats;
#pragma omp for schedule(dynamic)
    for (int job = 0; job < job_count; job++) {
      const Unit* unit = &units[job_units[job]];
      int split = job - unit->first_job;
      int first = stripes ? first_tile_of_stripe(unit, split) : first_tile_of_split(unit, split);
      int stop = stripes ? unit->stop_tile : first_tile_of_split(unit, split + 1);
      run_job(&unit->task, first, stop, instruction_set, workspace, job_floats, partials + job * job_floats);
      long stripe_floats = (long)works->query_tokens * step->q_heads * state_width(layout);
      if (stripes) deliver(&unit->task, partials + job * job_floats, split == 0, states + split * stripe_floats);
    }
#pragma omp for nowait
    for (int i = 0; i < (stripes ? 0 : unit_count); i++) merge_splits(&units[i], partials, job_floats, states);
  }
  free(units);
  return 0;
}
