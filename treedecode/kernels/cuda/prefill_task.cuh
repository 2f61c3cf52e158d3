// Defines the tasks of the prefill kernels: BLOCK_ROWS query rows of one KV head, and one split of their keys.
// They come from a single sequence or, with RUNS, from the runs of a batch.
#pragma once
#include "entries.cuh"
#include "runs.cuh"

struct Parameters {
  alignas(64) char tensor_maps[2][128];  // of the keys and the values
  Step step;
  Work work;  // store.cu has stored its new tokens.
  Masking masking;
  Output output;      // It is used when `states` is null.
  float* states;      // [split][row], or with RUNS the `RunPlan`
  unsigned* counter;  // It is zero between launches.
  int group, splits;
  int longest_first;  // Otherwise the tasks of a head are neighbours, so that L2 can hold what they are reading.
};

// A query row, with the array that holds it.
struct Query {
  const Array* q;
  Row row;
};

struct TaskPlace {
  int head, split, first_row, stop_row;

  // The last rows see the most keys, so they go first.
  DEVICE TaskPlace(unsigned index, int rows, unsigned splits, unsigned kv_heads, bool longest_first) {
    unsigned tiles = divide_up(rows, BLOCK_ROWS), tile = longest_first ? index / (splits * kv_heads) : index % tiles;
    unsigned rest = longest_first ? index % (splits * kv_heads) : index / tiles;
    head = rest / splits, split = rest % splits;
    first_row = (tiles - 1 - tile) * BLOCK_ROWS, stop_row = min(first_row + BLOCK_ROWS, rows);
  }
};

#if RUNS
class Task : public TaskPlace {
  const RunPlan& plan;
  const Run& run;

  static DEVICE const RunPlan& plan_of(const Parameters& parameters) { return *(const RunPlan*)parameters.states; }

  static DEVICE int find_run(const RunPlan& plan, int index) {
    int run = 0, count = uniform(plan.count);
    for (int first = 0; first < count; first += 32) {
      int other = first + lane_index();
      run += __popc(__ballot_sync(ALL_LANES, other < count && plan.stop_tasks[other] <= index));
    }
    return run;
  }

  DEVICE Task(const Parameters& parameters, int index, const RunPlan& plan, int run)
      : TaskPlace(index - (run ? plan.stop_tasks[run - 1] : 0), plan.runs[run].rows, plan.runs[run].splits,
                  parameters.step.kv_heads, false),
        plan(plan), run(plan.runs[run]), parameters(parameters) {}

  DEVICE Scene scene_of(int member) const {
    const Work& work = plan.members[member];
    return {&parameters.step, &work, &plan.maskings[MASK || DEPTHS || BLOCKS ? member : 0],
            work.shard.length + work.new_tokens};
  }

  DEVICE bool is_shared() const { return run.stop_member - run.first_member > 1; }

 public:
  const Parameters& parameters;

  static DEVICE void start(const Parameters&) {}
  static DEVICE void finish(const Parameters&) {}
  static DEVICE int count(const Parameters& parameters) { return plan_of(parameters).tasks; }

  // A whole warp calls this.
  DEVICE Task(const Parameters& parameters, int index)
      : Task(parameters, index, plan_of(parameters), find_run(plan_of(parameters), index)) {}

  DEVICE Scene scene() const { return scene_of(run.first_member); }
  DEVICE const Shard& shard() const { return plan.members[run.first_member].shard; }
  DEVICE int first_page() const { return run.first_page; }
  DEVICE int stop_page() const { return run.stop_page; }
  DEVICE int splits() const { return run.splits; }
  DEVICE int head_rows() const { return run.rows; }
  DEVICE int token_of(unsigned row) const { return is_shared() ? 0 : row / parameters.group; }

  // The row's positions count from the end of the first member, which sees shared pages as plainly as the others do.
  DEVICE Query query(int index) const {
    int member = run.first_member, stop = run.stop_member;
    index += plan.first_rows[member];
    while (stop - member > 1) {
      int middle = (member + stop) / 2;
      (plan.first_rows[middle] <= index ? member : stop) = middle;
    }
    const unsigned own = index - plan.first_rows[member], group = parameters.group;
    const Scene own_scene = scene_of(member);
    Row row = row_for(own_scene, own / group, head * group + own % group);
    if (is_shared()) row.below = 0, row.place += own_scene.length - scene().length;
    return {&own_scene.work->q, row};
  }

  // attend.cu adds the sinks and the signature.
  DEVICE bool has_sinks() const { return false; }
  DEVICE bool has_failed() const { return false; }
  DEVICE unsigned signature() const { return 0; }
  DEVICE long long result_row(int) const { return 0; }
  DEVICE bool writes_states() const { return true; }
  DEVICE float* state(int row) const {
    return plan.state(run.first_state + (split * parameters.step.kv_heads + head) * run.rows + row);
  }
};

#else
__shared__ Shard only_shard;

class Task : public TaskPlace {
  static DEVICE int head_rows(const Parameters& parameters) { return parameters.work.query_tokens * parameters.group; }

 public:
  const Parameters& parameters;

  // One thread calls these two. The block may construct tasks after the barrier that follows `start`.
  static DEVICE void start(const Parameters& parameters) { only_shard = read_shard(parameters.step, parameters.work); }
  static DEVICE void finish(const Parameters& parameters) {
    if (advances_entry(parameters.work) && is_last_reader(parameters.counter))
      advance_entry(parameters.work, only_shard);
  }

  static DEVICE int count(const Parameters& parameters) {
    return divide_up(head_rows(parameters), BLOCK_ROWS) * parameters.splits * parameters.step.kv_heads;
  }

  DEVICE Task(const Parameters& parameters, int index)
      : TaskPlace(index, head_rows(parameters), parameters.splits, parameters.step.kv_heads, parameters.longest_first),
        parameters(parameters) {}

  DEVICE Scene scene() const {
    return {&parameters.step, &parameters.work, &parameters.masking, only_shard.length + parameters.work.new_tokens};
  }
  DEVICE const Shard& shard() const { return only_shard; }
  DEVICE int first_page() const { return 0; }
  DEVICE int stop_page() const {
    return has_failed() ? 0 : divide_up(slots_after_store(only_shard, parameters.work.new_tokens), PAGE_TOKENS);
  }
  DEVICE int splits() const { return parameters.splits; }
  DEVICE int head_rows() const { return head_rows(parameters); }
  DEVICE int token_of(unsigned row) const { return row / parameters.group; }
  DEVICE int head_of(unsigned row) const { return head * parameters.group + row % parameters.group; }
  DEVICE Query query(int row) const { return {&parameters.work.q, row_for(scene(), token_of(row), head_of(row))}; }

  DEVICE bool has_sinks() const { return parameters.step.sinks.data && split == 0; }
  DEVICE bool has_failed() const { return only_shard.failed; }
  DEVICE unsigned signature() const { return parameters.step.signature ^ only_shard.signature; }
  DEVICE long long result_row(int row) const {
    return (long long)token_of(row) * parameters.step.q_heads + head_of(row);
  }
  DEVICE bool writes_states() const { return parameters.states; }
  DEVICE float* state(int row) const {
    long long rows_in_all = (long long)parameters.work.query_tokens * parameters.step.q_heads;
    return parameters.states + (split * rows_in_all + result_row(row)) * SPLIT_WIDTH;
  }
};
#endif

// The blocks take the tasks forwards and backwards in turn, which evens out a falling series of lengths.
template <class Visit>
DEVICE void for_each_task(const Parameters& parameters, Visit visit) {
  const int count = uniform(Task::count(parameters));
  for (int index = blockIdx.x; index < count; index += 2 * (gridDim.x - index % gridDim.x) - 1)
    visit(Task(parameters, index));
}
