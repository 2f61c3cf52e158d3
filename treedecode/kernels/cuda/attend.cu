// One rank's whole step in one launch: store the new tokens, attend, and merge over warps and thread blocks.
// Compiled for a DTYPE, KEY_DIM, VALUE_DIM, ROWS, WARPS, MAX_BATCH and TENSOR_CORES.
#if MAX_BATCH == 1
#include "schedule_single.cuh"
#else
#include "schedule_batch.cuh"
#endif
#if TENSOR_CORES
#include "warp_tensor.cuh"
#else
#include "warp_portable.cuh"
#endif
#if STAMPS
#define STAMP(i) if (threadIdx.x == 0) { long long t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t) :: "memory"); ((long long*)(parameters.targets.partials + 1000000))[((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * 16 + i] = t; }
#else
#define STAMP(i)
#endif

constexpr int THREADS = 32 * WARPS, UNIT_FLOATS = ROWS * STATE_WIDTH;
static_assert(MAX_BATCH <= THREADS);

__shared__ Schedule schedule;
__shared__ Queries queries;
__shared__ bool merges_splits;
extern __shared__ float4 warp_states[];  // [WARPS][UNIT_FLOATS / 4]

DEVICE int first_tile_of_warp(const Segment& segment) { return segment.first_tile + warp_index() * segment.tile_stride; }

DEVICE void load_queries(const Parameters& parameters, const Segment& segment) {
  const Step& step = parameters.step;
  const Work& work = parameters.works[segment.sequence];
#pragma unroll 1
  for (int row = warp_index(); row < PADDED_ROWS; row += WARPS) {
    // Rows that only fill the operand are zero, and see what the last real one sees.
    int index = segment.first_row + min(row, segment.rows - 1), group = parameters.targets.group;
    int token = (index + 0.5f) * parameters.targets.inverse_group, head = (segment.head - token) * group + index;
    queries.set(row, WarpRow<KEY_DIM>(work.q, token, head, row < segment.rows ? step.head_dim : 0), step.scale);
    if (lane_index()) continue;
    queries.visible[row] = step.causal ? token + 1 - work.query_tokens - work.later_tokens : 0;
    queries.target[row] = work.first_row + token * step.q_heads + head;
  }
}

// A block stores the new tokens of the tiles that it is about to read.
DEVICE void store_new_tokens(const Parameters& parameters, const Segment& segment) {
  const Work& work = parameters.works[segment.sequence];
  if (!work.new_tokens) return;
  const Shard& shard = schedule.shard(segment.sequence);
  unsigned old_tiles = max(shard.local_tokens / TILE_TOKENS - segment.first_tile, 0), stride = segment.tile_stride;
  int tile = segment.first_tile + (old_tiles + stride - 1) / stride * stride;
  if (tile >= segment.stop_tile) return;
#pragma unroll 1
  for (; tile < segment.stop_tile; tile += stride) {
    int first = max(shard.local_tokens, tile * TILE_TOKENS);
    int stop = min(slots_after_store(shard, work.new_tokens), (tile + 1) * TILE_TOKENS);
#pragma unroll 1
    for (int item = warp_index(); item < 2 * (stop - first); item += WARPS)
      store_slot(parameters.step, work, shard, segment.head, first + item / 2, item % 2);
  }
  __syncthreads();
}

DEVICE void attend_tiles(const Parameters& parameters, const Segment& segment) {
  const Shard& shard = schedule.shard(segment.sequence);
  WarpAttention attention(queries);
  const char* next_address = nullptr;
  int next_position = 0, tile = first_tile_of_warp(segment);
  auto look_up = [&] {
    if (tile >= segment.stop_tile) return;
    next_address = tile_address(parameters.step, shard.blocks, segment.head, tile);
    next_position = slot_position(shard.positions, tile * TILE_TOKENS);
  };
  look_up();
  while (tile < segment.stop_tile) {
    const char* address = next_address;
    int position = next_position - shard.length - parameters.works[segment.sequence].new_tokens;
    if (queries.sees_none_of_tile(position)) break;
    tile += WARPS * segment.tile_stride;
    look_up();
    attention.attend(address, position, [&] {
      if (PREFETCH && tile < segment.stop_tile && lane_index() == 0) prefetch<TILE_BYTES>(next_address);
    });
  }
  STAMP(4)
  attention.store((float*)warp_states + warp_index() * UNIT_FLOATS);
}

// Merges `count` states of each row and hands each (row, dim, state) to `emit`. Neighbouring lanes share the parts,
// and take AT_ONCE of them in a round.
template <int AT_ONCE, class Load, class Emit>
DEVICE void merge_parts(int rows, int count, Load load, Emit emit) {
  constexpr int QUADS = VALUE_DIM / 4, ITEMS = ROWS * QUADS;
  constexpr int LANES = clamp(power_of_two_above(THREADS / ITEMS + 1) / 2, 1, SHARERS), EACH = divide_up(AT_ONCE, LANES);
#pragma unroll 1
  for (unsigned item = threadIdx.x / LANES; item < round_up(ITEMS, 32 / LANES); item += THREADS / LANES) {
    int row = item / QUADS, dim = item % QUADS * 4, lane = threadIdx.x % LANES;
    State state;
#pragma unroll 1
    for (int first = 0; first < count; first += EACH * LANES) {
      State parts[EACH];
      UNROLL for (int i = 0; i < EACH; i++)
        if (row < rows && first + i * LANES + lane < count) parts[i] = load(first + i * LANES + lane, row, dim);
      State round = merge_all<LANES>(parts);
      state = first ? merge(state, round) : round;
    }
    if (row < rows && lane == 0) emit(row, dim, state);
  }
}

DEVICE void merge_segment(const Parameters& parameters, const Segment& segment) {
  const Targets& targets = parameters.targets;
  auto deliver = [&](int row, int dim, State state) {
    int target = queries.target[row];
    if (schedule.shard(segment.sequence).failed) state.denominator = not_a_number();
    if (!targets.states) finish(targets.output, target, dim, state);
    else store_state(targets.states + target * STATE_WIDTH, VALUE_DIM, dim, state, parameters.step.signature);
  };
  // A block can share two units with others: the one it continues, and the one it begins.
  auto partial = [&](int split, int row) {
    return targets.partials + (2 * (segment.first_block + split) + (split == 0)) * UNIT_FLOATS + row * STATE_WIDTH;
  };

  merge_parts<WARPS>(
      segment.rows, WARPS,
      [](int warp, int row, int dim) {
        return load_state((float*)warp_states + warp * UNIT_FLOATS + row * STATE_WIDTH, VALUE_DIM, dim);
      },
      [&](int row, int dim, const State& state) {
        if (__builtin_expect(segment.splits > 1, 1)) store_state(partial(segment.split, row), VALUE_DIM, dim, state);
        else deliver(row, dim, state);
      });
  if (segment.splits == 1) return;

  __syncthreads();
  STAMP(6)
  if (threadIdx.x == 0) merges_splits = arrive_last(targets.counters + 1 + segment.first_block, segment.splits);
  __syncthreads();
  STAMP(7)
  if (!merges_splits) return;
  merge_parts<SPLITS_AT_ONCE>(
      segment.rows, segment.splits,
      [&](int split, int row, int dim) { return load_state_past_l1(partial(split, row), VALUE_DIM, dim); }, deliver);
  STAMP(8)
}

// The block that is last to have read the live shards advances them. One warp calls this.
DEVICE void advance_live_shards(const Parameters& parameters) {
  unsigned others = gridDim.x * gridDim.y * gridDim.z - 1;
  bool last = lane_index() == 0 && atomicInc(parameters.targets.counters, others) == others;
  if (!__any_sync(ALL_LANES, last)) return;
  for (int sequence = lane_index(); sequence < parameters.step.count; sequence += 32)
    advance_live_shard(parameters.works[sequence], schedule.shard(sequence));
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) attend(const __grid_constant__ Parameters parameters) {
  STAMP(0)
  if (STARTS_EARLY && EARLY_KIB && warp_index() == WARPS - 2) schedule.prefetch_first_tiles(parameters);
  STAMP(1)
  wait_for_previous_kernel();
  let_next_kernel_start();
  STAMP(2)
  for (bool more = schedule.start(parameters); more; more = schedule.advance(parameters)) {
    load_queries(parameters, schedule.segment(parameters));
    __syncthreads();
    STAMP(3)
    store_new_tokens(parameters, schedule.segment(parameters));
    attend_tiles(parameters, schedule.segment(parameters));
    __syncthreads();
    STAMP(5)
    merge_segment(parameters, schedule.segment(parameters));
  }
  if (parameters.works[0].live && parameters.works[0].new_tokens && warp_index() == WARPS - 1) advance_live_shards(parameters);
}
