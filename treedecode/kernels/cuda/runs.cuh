// The plan by which the prefill kernel takes over a part of a batch. plan_runs.cu makes it.
//
// A run is a range of pages that many query rows read: those of the sequences that share it, or those of one sequence
// with many queries. The prefill kernel leaves states for each run. attend.cu reads the other pages, and merges all.
#pragma once
#include "cache.cuh"
#include "state.cuh"

constexpr int PLAN_BYTES = 64 << 10;  // The states follow at this offset.

// A run's sequences are neighbours in `members`. The first of them lends it a page table.
struct Run {
  int first_member, stop_member, first_page, stop_page;
  int rows, splits;  // The rows are those of one KV head.
  int first_state;   // Its states are [split][KV head][row].
};

// Tells attend.cu what the runs have done for one sequence.
struct Cover {
  int pages, count;
  struct {
    int first_state, rows, split_rows, splits;  // `first_state` is that of this sequence's first row.
  } runs[SHARED_LEVELS + 1];
};

struct RunPlan {
  int tasks, count;
  int stop_tasks[2 * STEP_SEQUENCES];  // These rise. The runs with the longest tasks come first.
  Run runs[2 * STEP_SEQUENCES];
  int first_rows[STEP_SEQUENCES + 1];  // So many rows of a KV head belong to the members before.
  Work members[STEP_SEQUENCES];        // Their entries have been read.
  Masking maskings[STEP_SEQUENCES];
  Cover covers[STEP_SEQUENCES];  // by sequence

  DEVICE float* state(long long index) const { return (float*)((char*)this + PLAN_BYTES) + index * SPLIT_WIDTH; }
};
static_assert(sizeof(RunPlan) <= PLAN_BYTES);

// Merges into `state` every `stride`th split of each run that has this row.
DEVICE State merge_runs(State state, const RunPlan& plan, int sequence, int head, int row, int dim, int first_split,
                        int stride) {
  const Cover& cover = plan.covers[sequence];
#pragma unroll 1
  for (int i = 0; i < cover.count; i++) {
    const auto run = cover.runs[i];
    const float* first = plan.state(run.first_state + head * run.rows + row);
    state = merge_strided<8>(state, first_split, run.splits, stride, [&](int split) {
      return load_state(first + split * run.split_rows * SPLIT_WIDTH, VALUE_DIM, dim);
    });
  }
  return state;
}
