// Plans the runs of a batch; see runs.cuh. One thread block does it, since in a graph only the GPU knows the lengths.
#include "runs.cuh"
#include "segment.cuh"

struct PlanParameters {
  Parameters attend;
  int hints[MAX_BATCH];  // cache/sharing.py makes them. A planned step's graph reads them from its entries instead.
  int block_rows, task_cost_pages, multiprocessors, most_states;
};

constexpr int THREADS = 1024, MOST_WAVES = 4, MASKINGS = sizeof(Parameters::maskings) / sizeof(Masking);
constexpr int LEAST_PAGES = 2;  // Fewer are not worth a task.

__shared__ Work works[MAX_BATCH];
__shared__ Masking maskings[MASKINGS];
__shared__ int hints[MAX_BATCH], order[MAX_BATCH], first_rows[MAX_BATCH + 1];
__shared__ int common_pages[MAX_BATCH + 1];  // Each member shares so many with the one before it.
__shared__ Run runs[2 * MAX_BATCH];
__shared__ int run_count, run_keys[2 * MAX_BATCH], task_counts[2 * MAX_BATCH];
__shared__ float durations[MOST_WAVES + 1];

// The whole block copies `count` structures, taking the ith from `source(i)`.
template <class T, class Source>
DEVICE void copy_each(T* target, int count, Source source) {
  constexpr int WORDS = sizeof(T) / 8;
  for (int i = threadIdx.x; i < count * WORDS; i += THREADS)
    ((long long*)target)[i] = ((const long long*)&source(i / WORDS))[i % WORDS];
}

DEVICE Scene scene_at(const Step& step, int place) {
  const Work& work = works[order[place]];
  return {&step, &work, &maskings[MASKINGS > 1 ? order[place] : 0], work.shard.length + work.new_tokens};
}

// Returns the block in which the first `pages` pages end, or -1 unless they are full and all queries see all of them.
DEVICE int last_plain_block(Scene scene, int pages) {
  const Shard& shard = scene.work->shard;
  if (WINDOW || BLOCKS || shard.failed || shard.kept_from || pages > shard.local_tokens / PAGE_TOKENS) return -1;
  int block = tile_place(*scene.step, shard.blocks, scene.step->kv_heads - 1, pages * PAGE_TILES - 1).block;
  int stop = shard.positions[pages - 1] + PAGE_TOKENS;
  return stop <= scene.length + reach_of(scene, 0, 0).plain_below ? block : -1;
}

// A hint may be out of date. Only a fork shares blocks, so two sequences that share one share all before it.
DEVICE int checked_common_pages(const Step& step, int place) {
  int pages = hints[order[place]] / STEP_SEQUENCES;
  if (!place || !pages) return 0;
  int block = last_plain_block(scene_at(step, place), pages);
  int other = last_plain_block(scene_at(step, place - 1), pages);
  return block >= 0 && block == other ? pages : 0;
}

// Returns the run of the pages that this member and the one before it share, unless an earlier pair has found it.
DEVICE Run shared_run(int place) {
  int pages = common_pages[place], first = place - 1, stop = place + 1;
  if (!pages) return {};
  while (common_pages[first] > pages) first--;
  while (common_pages[stop] >= pages) stop++;
  if (common_pages[first] == pages) return {};
  return {first, stop, max(common_pages[first], common_pages[stop]), pages};
}

// Returns the run of a member's own full pages, if attend.cu would read them more than once.
DEVICE Run own_run(const Step& step, int place) {
  const Scene scene = scene_at(step, place);
  const Shard& shard = scene.work->shard;
  if (shard.failed || first_rows[place + 1] - first_rows[place] <= ROWS) return {};
  const Reach reach = reach_of(scene, 0, 0);
  int stop = shard.local_tokens / PAGE_TOKENS, first = first_page_within(scene, &reach, shard.positions, stop);
  first = max(first, max(common_pages[place], common_pages[place + 1]));
  return stop - first < LEAST_PAGES ? Run{} : Run{place, place + 1, first, stop};
}

// Cuts the runs into tasks of about one size, for some number of waves over the SMs. A whole warp constructs it.
struct Splitting {
  const PlanParameters& parameters;
  float splits_per_page;

  DEVICE Splitting(const PlanParameters& parameters, int waves) : parameters(parameters) {
    float total = sum([&](const Run& run) { return (float)units(run) * pages(run); });
    splits_per_page = (waves * parameters.multiprocessors + 0.5f) / total;
  }

  template <class Term>
  static DEVICE float sum(Term term) {
    float own = 0;
    for (int i = lane_index(); i < run_count; i += 32) own += term(runs[i]);
    return warp_sum(own);
  }

  static DEVICE int pages(const Run& run) { return run.stop_page - run.first_page; }
  DEVICE int kv_heads() const { return parameters.attend.step.kv_heads; }
  DEVICE int units(const Run& run) const { return divide_up(run.rows, parameters.block_rows) * kv_heads(); }
  DEVICE int splits(const Run& run) const {
    return max(min((int)(pages(run) * splits_per_page), pages(run) / LEAST_PAGES), 1);
  }
  DEVICE int task_pages(const Run& run) const {
    return divide_up(pages(run), splits(run)) + parameters.task_cost_pages;
  }

  // Estimates the time in pages. It is infinite if the states would not fit.
  DEVICE float duration() const {
    int longest = 0;
    for (int i = lane_index(); i < run_count; i += 32) longest = max(longest, task_pages(runs[i]));
    longest = warp_max(longest);
    float states = sum([&](const Run& run) { return run.rows * kv_heads() * splits(run); });
    float total = sum([&](const Run& run) { return (float)units(run) * splits(run) * task_pages(run); });
    int long_tasks = sum([&](const Run& run) { return units(run) * splits(run) * (2 * task_pages(run) > longest); });
    if (states > parameters.most_states) return -minus_infinity();
    const int sms = parameters.multiprocessors;
    return fmaxf(total / sms, (float)divide_up(long_tasks, sms) * longest);
  }
};

// Puts the sequences into the order of their hints, and finds how many pages the neighbours share.
DEVICE void order_members(const PlanParameters& parameters) {
  const Step& step = parameters.attend.step;
  const int own = threadIdx.x, count = step.count;
  if (own < count) {
    Work& work = works[own];
    if (work.entry && !(work.entry_owner & ADVANCING)) hints[own] = __ldcg(&work.entry->sharing);
    work.shard = read_shard(step, work);
  }
  __syncthreads();
  if (own < count) {
    auto key = [&](int sequence) { return hints[sequence] % STEP_SEQUENCES * STEP_SEQUENCES + sequence; };
    int place = 0;
    for (int other = 0; other < count; other++) place += key(other) < key(own);
    order[place] = own;
  }
  __syncthreads();
  if (own <= count) {
    common_pages[own] = own < count ? checked_common_pages(step, own) : 0;
    int tokens = 0;
    for (int place = 0; place < own; place++) tokens += works[order[place]].query_tokens;
    first_rows[own] = tokens * parameters.attend.targets.group;
  }
  __syncthreads();
}

// Lists the runs in a fixed order, on which the rounding depends.
DEVICE void find_runs(const Step& step) {
  const int own = threadIdx.x, count = step.count;
  Run run = own < count ? shared_run(own) : own < 2 * count ? own_run(step, own - count) : Run{};
  if (own < 2 * count) run_keys[own] = run.stop_member;
  const int found = __syncthreads_count(run.stop_member);
  if (run.stop_member) {
    int index = 0;
    for (int other = 0; other < own; other++) index += run_keys[other] != 0;
    run.rows = first_rows[run.stop_member] - first_rows[run.first_member], runs[index] = run;
  }
  if (own == 0) run_count = found;
  __syncthreads();
}

// Chooses the splits, and writes the runs in the order of their tasks.
DEVICE void write_runs(const PlanParameters& parameters, RunPlan& plan) {
  const int own = threadIdx.x, warp = warp_index();
  if (warp <= MOST_WAVES) durations[warp] = Splitting(parameters, warp).duration();
  __syncthreads();
  if (32 * warp < run_count) {
    int waves = 0;
    UNROLL for (int other = 1; other <= MOST_WAVES; other++)
      if (durations[other] < durations[waves]) waves = other;
    const Splitting splitting(parameters, waves);
    if (own < run_count) {
      runs[own].splits = splitting.splits(runs[own]), run_keys[own] = splitting.task_pages(runs[own]);
      task_counts[own] = splitting.units(runs[own]) * runs[own].splits;
    }
  }
  __syncthreads();
  if (own < run_count) {
    int index = 0, tasks = task_counts[own], states = 0;
    for (int other = 0; other < run_count; other++)
      if (run_keys[other] > run_keys[own] || (run_keys[other] == run_keys[own] && other < own))
        index++, tasks += task_counts[other], states += runs[other].rows * runs[other].splits;
    runs[own].first_state = states * parameters.attend.step.kv_heads;
    plan.runs[index] = runs[own], plan.stop_tasks[index] = tasks;
    if (index == run_count - 1) plan.tasks = tasks, plan.count = run_count;
  }
  __syncthreads();
}

DEVICE void write_cover(int kv_heads, int place, Cover& cover) {
  int pages = 0, count = 0;
  for (int i = 0; i < run_count; i++) {
    const Run& run = runs[i];
    if (place < run.first_member || place >= run.stop_member) continue;
    int first_state = run.first_state + first_rows[place] - first_rows[run.first_member];
    cover.runs[count++] = {first_state, run.rows, run.rows * kv_heads, run.splits};
    pages = max(pages, run.stop_page);
  }
  cover.pages = pages, cover.count = count;
}

extern "C" __global__ void __launch_bounds__(THREADS) plan_runs(const __grid_constant__ PlanParameters parameters) {
  const Step& step = parameters.attend.step;
  const int own = threadIdx.x, count = step.count, masking_count = min(count, MASKINGS);
  RunPlan& plan = *(RunPlan*)parameters.attend.targets.runs;
  let_next_kernel_start();
  copy_each(works, count, [&](int i) -> auto& { return parameters.attend.works[i]; });
  copy_each(maskings, masking_count, [&](int i) -> auto& { return parameters.attend.maskings[i]; });
  if (own < count) hints[own] = parameters.hints[own];
  __syncthreads();
  wait_for_previous_kernel();
  order_members(parameters);
  find_runs(step);
  if (run_count) {
    write_runs(parameters, plan);
    copy_each(plan.members, count, [&](int place) -> auto& { return works[order[place]]; });
    copy_each(plan.maskings, masking_count, [&](int place) -> auto& { return *scene_at(step, place).masking; });
    if (own <= count) plan.first_rows[own] = first_rows[own];
  } else if (own == 0) {
    plan.tasks = 0;
  }
  if (own < count) write_cover(step.kv_heads, own, plan.covers[order[own]]);
}
