// One rank's whole step in one launch: store the new tokens, attend, and merge over warps and thread blocks.
// Compiled for a DTYPE, KEY_DIM, VALUE_DIM, ROWS, WARPS, MAX_BATCH and TENSOR_CORES.
#include "schedule.cuh"
#if TENSOR_CORES
#include "warp_tensor.cuh"
#else
#include "warp_portable.cuh"
#endif

constexpr int THREADS = 32 * WARPS, UNIT_FLOATS = ROWS * STATE_WIDTH;
static_assert(MAX_BATCH <= THREADS);

__shared__ Schedule schedule;
__shared__ Queries queries;
__shared__ bool merges_splits;
extern __shared__ float4 warp_states[];  // [WARPS][UNIT_FLOATS / 4]

DEVICE int current_sequence() { return MAX_BATCH == 1 ? 0 : schedule.segment.sequence; }
DEVICE const Shard& current_shard() { return schedule.entries[current_sequence()].shard; }

struct RowIndex {
  int token, head;

  DEVICE RowIndex(const Step& step, int row) {
    int group = step.q_heads / step.kv_heads, index = schedule.segment.first_row + row;
    token = index / group, head = schedule.segment.head * group + index % group;
  }
};

DEVICE void prefetch_first_tiles(const Step& step) {
  const Segment& segment = schedule.segment;
  UNROLL for (int i = 0; i < EARLY_TILES; i++) {
    int tile = segment.first_tile + i * WARPS + warp_index();
    if (tile < segment.stop_tile) prefetch<TILE_BYTES>(tile_address(step, current_shard().blocks, segment.head, tile));
  }
}

DEVICE void load_queries(const Step& step, const Work& work) {
  int length = current_shard().length + work.new_tokens;
  for (int row = warp_index(); row < PADDED_ROWS; row += WARPS) {
    // Rows that only fill the operand are zero, and see what the last real one sees.
    RowIndex index(step, min(row, schedule.segment.rows - 1));
    int dims = row < schedule.segment.rows ? step.head_dim : 0;
    queries.set(row, WarpRow<KEY_DIM>(work.q, index.token, index.head, dims), step.scale);
    int position = length - work.later_tokens - work.query_tokens + index.token;
    if (lane_index() == 0) queries.visible[row] = step.causal ? position + 1 : length;
  }
  if (threadIdx.x == 0) queries.length = length;
}

// A block stores the new tokens of the tiles that it is about to read. The last warps go first, since the
// first ones are busy with the queries.
DEVICE void store_new_tokens(const Step& step, const Work& work) {
  const Segment& segment = schedule.segment;
  const Shard& shard = current_shard();
  int first = max(shard.local_tokens, segment.first_tile * TILE_TOKENS);
  int stop = min(slots_after_store(shard, work.new_tokens), segment.stop_tile * TILE_TOKENS);
  for (int item = WARPS - 1 - warp_index(); item < 2 * (stop - first); item += WARPS)
    store_slot(step, work, shard, segment.head, first + item / 2, item % 2);
}

DEVICE void attend_tiles(const Step& step) {
  const Segment& segment = schedule.segment;
  WarpAttention attention(queries);
  const char* next_tile = nullptr;
  int next_position = 0;
  auto look_up = [&](int tile) {
    if (tile >= segment.stop_tile) return;
    next_tile = tile_address(step, current_shard().blocks, segment.head, tile);
    next_position = slot_position(current_shard().positions, tile * TILE_TOKENS);
  };
  look_up(segment.first_tile + warp_index());
  for (int tile = segment.first_tile + warp_index(); tile < segment.stop_tile; tile += WARPS) {
    const char* address = next_tile;
    int position = next_position;
    if (queries.sees_none_of_tile(position)) break;
    look_up(tile + WARPS);
#if PREFETCH
    if (tile + WARPS < segment.stop_tile) prefetch<TILE_BYTES>(next_tile);
#endif
    attention.attend(address, position);
  }
  attention.store((float*)warp_states + warp_index() * UNIT_FLOATS);
}

// Merges `count` states of the segment's rows and hands each (row, dim, state) to `emit`. Neighbouring lanes
// take the parts in turn, and a shuffle tree joins what they hold.
template <class Load, class Emit>
DEVICE void merge_parts(int count, Load load, Emit emit) {
  constexpr int QUADS = VALUE_DIM / 4, ITEMS = ROWS * QUADS;
  constexpr int SHARERS = clamp(power_of_two_above(THREADS / ITEMS + 1) / 2, 1, 8);
  constexpr int IN_FLIGHT = clamp(divide_up(18, SHARERS), 4, 9);
  for (int item = threadIdx.x / SHARERS; item < round_up(ITEMS, 32 / SHARERS); item += THREADS / SHARERS) {
    int row = item / QUADS, dim = item % QUADS * 4;
    bool wanted = row < schedule.segment.rows;
    State state;
    for (int first = threadIdx.x % SHARERS; first < count && wanted; first += IN_FLIGHT * SHARERS) {
      State parts[IN_FLIGHT];
      UNROLL for (int i = 0; i < IN_FLIGHT; i++)
        if (first + i * SHARERS < count) parts[i] = load(first + i * SHARERS, row, dim);
      UNROLL for (int i = 0; i < IN_FLIGHT; i++) state = merge(state, parts[i]);
    }
    UNROLL for (int distance = 1; distance < SHARERS; distance *= 2) state = merge_with_lane_xor(state, distance);
    if (wanted && threadIdx.x % SHARERS == 0) emit(row, dim, state);
  }
}

DEVICE void merge_segment(const Step& step, const Targets& targets, const Work& work) {
  const Segment& segment = schedule.segment;
  auto deliver = [&](int row, int dim, State state) {
    RowIndex index(step, row);
    long long target = work.first_row + (long long)index.token * step.q_heads + index.head;
    if (current_shard().failed) state.denominator = not_a_number();
    if (targets.states) store_state(targets.states + target * STATE_WIDTH, VALUE_DIM, dim, state, step.signature);
    else finish(targets.output, target, dim, state);
  };
  // A block can share two units with others: the one it continues, and the one it begins.
  auto partial = [&](int split, int row) {
    return targets.partials + (2 * (segment.first_block + split) + (split == 0)) * UNIT_FLOATS + row * STATE_WIDTH;
  };

  merge_parts(
      WARPS,
      [](int warp, int row, int dim) {
        return load_state((float*)warp_states + warp * UNIT_FLOATS + row * STATE_WIDTH, VALUE_DIM, dim);
      },
      [&](int row, int dim, const State& state) {
        if (segment.blocks == 1) deliver(row, dim, state);
        else store_state(partial(blockIdx.x - segment.first_block, row), VALUE_DIM, dim, state);
      });
  if (segment.blocks == 1) return;

  __syncthreads();
  if (threadIdx.x == 0) merges_splits = arrive_last(targets.counters + 1 + segment.first_block, segment.blocks);
  __syncthreads();
  if (!merges_splits) return;
  merge_parts(
      segment.blocks,
      [&](int split, int row, int dim) { return load_state_past_l1(partial(split, row), VALUE_DIM, dim); },
      deliver);
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) attend(const __grid_constant__ Parameters parameters) {
  const Step& step = parameters.step;
  bool live = parameters.works[0].live;

  // The first tiles travel while the previous kernel ends and the queries are read. A live length may still
  // change until then, which can only make the prefetch miss.
  schedule.plan(parameters);
  prefetch_first_tiles(step);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (STARTS_EARLY && live) {
    __syncthreads();
    schedule.plan(parameters);
  }

  for (;;) {
    const Work& work = parameters.works[current_sequence()];
    load_queries(step, work);
    store_new_tokens(step, work);
    __syncthreads();
    attend_tiles(step);
    __syncthreads();
    merge_segment(step, parameters.targets, work);
    long long next = schedule.segment.next;
    if (next == schedule.end) break;
    __syncthreads();
    if (threadIdx.x == 0) schedule.locate(parameters, next);
    __syncthreads();
    prefetch_first_tiles(step);
  }

  if (live && parameters.works[0].new_tokens && warp_index() == 0) {
    bool last = lane_index() == 0 && arrive_last(parameters.targets.counters, gridDim.x);
    if (__any_sync(ALL_LANES, last)) schedule.advance_live_shards(parameters);
  }
}
