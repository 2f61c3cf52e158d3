// One rank's local decode attention: it stores the new tokens, attends, and merges over warps and thread blocks. The
// merge across ranks happens afterwards. This file is compiled for a layout, for the attention variants in use, and for
// the fields of a `Variant` of variants.py.
#include "recompute.cuh"
#include "runs.cuh"
#if STRIPED
#include "schedule_striped.cuh"
#elif MAX_BATCH == 1
#include "schedule_single.cuh"
#else
#include "schedule_batch.cuh"
#endif
#if TENSOR_CORES
#include "warp_tensor.cuh"
#else
#include "warp_portable.cuh"
#endif

constexpr int THREADS = 32 * WARPS, UNIT_FLOATS = ROWS * STATE_WIDTH;
constexpr int SHORT_BLOCK_TILES = (1 << 20) / TILE_BYTES;
static_assert(MAX_BATCH <= THREADS);

__shared__ Schedule schedule;
__shared__ Queries queries;
__shared__ bool merges_splits;
extern __shared__ __align__(128) float4 warp_states[];  // [WARPS][UNIT_FLOATS / 4], then the feeds' buffers

DEVICE void load_queries(const Parameters& parameters, const Segment& segment) {
  const Step& step = parameters.step;
  const Work& work = parameters.works[segment.sequence];
  constexpr int EACH = divide_up(PADDED_ROWS, WARPS);
  WarpRow<KEY_DIM> rows[EACH];
  UNROLL for (int i = 0; i < EACH; i++) {
    // Padding rows are zero, and take the mask of the last real row.
    int row = warp_index() + i * WARPS, index = segment.first_row + min(row, segment.rows - 1);
    if (row >= PADDED_ROWS) break;
    int token = token_of_row(parameters, index), head = (segment.head - token) * parameters.targets.group + index;
    rows[i] = WarpRow<KEY_DIM>(work.q, token, head, row < segment.rows ? step.head_dim : 0);
    if (lane_index()) continue;
    queries.rows[row] = row_for(scene_of(parameters, segment.sequence, 0), token, head);  // This needs no length.
    queries.target[row] = work.first_row + token * step.q_heads + head;
    if (LEAVES_SPLITS) queries.target[row] += blockIdx.x * work.query_tokens * step.q_heads;
  }
  UNROLL for (int i = 0; i < EACH; i++)
    if (warp_index() + i * WARPS < PADDED_ROWS) queries.set(warp_index() + i * WARPS, rows[i], step.scale);
}

DEVICE void load_sinks(const Step& step) {
  if (!SINKS || threadIdx.x >= PADDED_ROWS) return;
  bool has_sinks = step.sinks.data && !(LEAVES_SPLITS && blockIdx.x);
  queries.sink[threadIdx.x] = has_sinks ? vector_number(&step.sinks, queries.rows[threadIdx.x].head) : minus_infinity();
}

// A block stores the new tokens of the tiles that it is about to read.
DEVICE void store_new_tokens(const Parameters& parameters, const Segment& segment) {
  const Work& work = parameters.works[segment.sequence];
  if (!work.new_tokens) return;
  const Shard& shard = schedule.shard(segment.sequence);
  unsigned old_tiles = max(shard.local_tokens / TILE_TOKENS - segment.first_tile, 0);
  unsigned stride = STRIPED ? 1 : segment.tile_stride;
  int tile = segment.first_tile + (old_tiles + stride - 1) / stride * stride;
  if (tile >= segment.stop_tile) return;
#pragma unroll 1
  for (; tile < segment.stop_tile; tile += stride) {
    if (STRIPED && tile / PAGE_TILES % gridDim.x != blockIdx.x) continue;
    int first = max(shard.local_tokens, tile * TILE_TOKENS);
    int stop = min(slots_after_store(shard, work.new_tokens), (tile + 1) * TILE_TOKENS);
#pragma unroll 1
    for (int item = warp_index(); item < 2 * (stop - first); item += WARPS)
      store_slot(parameters.step, work, shard, segment.head, first + item / 2, item % 2);
  }
  TileFeed::publish();
  __syncthreads();
}

DEVICE int first_tile_of_warp(const Segment& segment) {
#if STRIPED
  return first_tile_in_stripe(segment);
#else
  return segment.first_tile + warp_index() * segment.tile_stride;
#endif
}

// Returns the tile's address, or null beyond the segment's end.
DEVICE const char* find_tile(const Parameters& parameters, const Segment& segment, int tile) {
  const int* blocks = schedule.shard(segment.sequence).blocks;
  return tile < segment.stop_tile ? tile_address(parameters.step, blocks, segment.head, tile) : nullptr;
}

// Returns the warp's first tile of that turn, for a prefetch. It is null if there is none, or if it may be masked.
DEVICE const char* first_tile_in_turn(const Parameters& parameters, int turn) {
  if (!STARTS_EARLY || BLOCKS || !schedule.has_segment(turn)) return nullptr;
  const Segment segment = schedule.segment(parameters, turn);
  return find_tile(parameters, segment, first_tile_of_warp(segment));
}

DEVICE void prefetch_tile(const char* tile) {
  if (tile && lane_index() == 0) prefetch<TILE_BYTES>(tile);
}

// Returns the warp's first tile from `tile` on that is not fully masked. Each lane tests one tile.
DEVICE int skip_hidden_blocks(Scene scene, const Reach& reach, const Shard& shard, int tile, int stride, int stop) {
  for (; BLOCKS && tile < stop; tile += 32 * stride) {
    int mine = tile + lane_index() * stride;
    bool found = mine >= stop ||
                 how_seen(scene, &reach, slot_position(shard.positions, mine * TILE_TOKENS) - scene.length,
                          TILE_TOKENS);
    if (unsigned lanes = __ballot_sync(ALL_LANES, found)) return tile + (__ffs(lanes) - 1) * stride;
  }
  return tile;
}

// Repairs the warp's states if a hidden infinity or NaN may have reached them; see recompute.cuh.
DEVICE void repair_states(const Parameters& parameters, int turn, float* states) {
  // Such a value reaches every row, so it is enough to look at the first.
  float sum = 0;
  __syncwarp();
  UNROLL for (int dim = 0; dim < VALUE_DIM; dim += 32)
    if (dim + lane_index() < VALUE_DIM) sum += states[dim + lane_index()];
  if (__builtin_expect(!__any_sync(ALL_LANES, is_non_finite(sum)), 1)) return;

  const Segment segment = schedule.segment(parameters, turn);
  const Shard& shard = schedule.shard(segment.sequence);
  const Scene scene = scene_of(parameters, segment.sequence, shard.length);
  const Reach reach = reach_of(scene, queries.rows[0].token, queries.rows[PADDED_ROWS - 1].token);
  auto for_each_tile = [&](auto visit) {
#pragma unroll 1
    for (int tile = first_tile_of_warp(segment); tile < segment.stop_tile; tile += WARPS * segment.tile_stride) {
      int position = slot_position(shard.positions, tile * TILE_TOKENS) - scene.length;
      bool unmasked = how_seen(scene, &reach, position, TILE_TOKENS) == PLAINLY_SEEN;
      visit(KeyTile{find_tile(parameters, segment, tile), scene, position, unmasked});
    }
  };
  if (!masked_tiles_have_non_finite(for_each_tile)) return;
#pragma unroll 1
  for (int row = 0; row < segment.rows; row++)
    recompute_row<TENSOR_CORES>(scene, scene.work->q, queries.rows[row], for_each_tile, [&](int dim, State state) {
      store_state(states + row * STATE_WIDTH, VALUE_DIM, dim, state);
    });
}

DEVICE void attend_tiles(const Parameters& parameters, int turn, TileFeed& feed) {
  const Segment segment = schedule.segment(parameters, turn);
  const Shard& shard = schedule.shard(segment.sequence);
  const Scene scene = scene_of(parameters, segment.sequence, shard.length);
  const Reach reach = reach_of(scene, queries.rows[0].token, queries.rows[PADDED_ROWS - 1].token);
  const int stride = WARPS * segment.tile_stride, stop = segment.stop_tile;
  int tile = skip_hidden_blocks(scene, reach, shard, first_tile_of_warp(segment), stride, stop);
  if (tile < stop) feed.request(find_tile(parameters, segment, tile));
  const bool is_long = stop - segment.first_tile >= SHORT_BLOCK_TILES * segment.tile_stride;
  // After a long kernel, an early start costs the next one more in uneven placement than it saves.
  if (!is_long) let_next_kernel_start();
  const char* following = first_tile_in_turn(parameters, turn + 1);  // It is prefetched during the merge.
  load_sinks(parameters.step);  // The first tile's latency hides theirs.

  WarpAttention attention(queries);
  while (tile < stop) {
    int position = slot_position(shard.positions, tile * TILE_TOKENS);
    tile = skip_hidden_blocks(scene, reach, shard, tile + stride, stride, stop);
    const char *next = find_tile(parameters, segment, tile), *address = feed.take();
    position -= scene.length;
    attention.attend({address, scene, position, how_seen(scene, &reach, position, TILE_TOKENS) == PLAINLY_SEEN}, [&] {
      if (tile < stop) feed.request(next);
      else prefetch_tile(following);
      // Prefetching the last tile early keeps memory busy as blocks end. Otherwise the next kernel or wave does that.
      if (STARTS_EARLY && !BLOCKS && !STRIPED && is_long && tile + 2 * stride >= stop)
        prefetch_tile(find_tile(parameters, segment, tile + stride));
    });
  }
  if (LEAVES_SPLITS && !STRIPED) let_next_kernel_start();
  float* states = (float*)warp_states + warp_index() * UNIT_FLOATS;
  attention.store(states);
  repair_states(parameters, turn, states);
}

// Merges `count` states of each row, AT_ONCE per round, and passes each (row, dim, state) to `emit`. A thread handles
// four dims of one row, or of two rows if the block has too few threads.
template <int AT_ONCE, class Load, class Emit>
DEVICE void merge_parts(int rows, int count, Load load, Emit emit) {
  constexpr int QUADS = VALUE_DIM / 4, EACH = ROWS * QUADS > THREADS && WARPS <= 8 && AT_ONCE <= 16 ? 2 : 1;
  constexpr int APART = ROWS / EACH;
#pragma unroll 1
  for (unsigned item = threadIdx.x; item < min(rows, APART) * QUADS; item += THREADS) {
    int row = item / QUADS, dim = item % QUADS * 4;
    State states[EACH];
#pragma unroll 1
    for (int first = 0; first < count; first += AT_ONCE) {
      State parts[EACH][AT_ONCE];
      UNROLL for (int j = 0; j < EACH; j++)
        UNROLL for (int i = 0; i < AT_ONCE; i++)
          if (first + i < count && row + j * APART < rows) parts[j][i] = load(first + i, row + j * APART, dim);
      UNROLL for (int j = 0; j < EACH; j++) states[j] = merge_all(states[j], parts[j]);
    }
    UNROLL for (int j = 0; j < EACH; j++)
      if (row + j * APART < rows) emit(row + j * APART, dim, states[j]);
  }
}

DEVICE void merge_segment(const Parameters& parameters, const Segment& segment) {
  const Targets& targets = parameters.targets;
  auto deliver = [&](int row, int dim, State state) {
    int target = queries.target[row];
    if (SINKS) state = merge(state, {queries.sink[row], 1});
    const Shard& shard = schedule.shard(segment.sequence);
    unsigned signature = parameters.step.signature ^ shard.signature;
    if (shard.failed) state.denominator = not_a_number();
    if (!targets.states) finish(targets.output, target, dim, state);
    else store_state(targets.states + target * STATE_WIDTH, VALUE_DIM, dim, state, signature);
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
      [&](int row, int dim, State state) {
        if (AFTER_RUNS)  // The unit's blocks share out the states that the prefill kernel has left.
          state = merge_runs(state, *(const RunPlan*)targets.runs, segment.sequence, segment.head,
                             segment.first_row + row, dim, segment.split, segment.splits);
        if (__builtin_expect(segment.splits > 1, 1)) store_state(partial(segment.split, row), VALUE_DIM, dim, state);
        else deliver(row, dim, state);
      });
  if (segment.splits == 1) return;

  __syncthreads();
  if (threadIdx.x == 0) merges_splits = arrive_last(targets.counters + 1 + segment.first_block, segment.splits);
  __syncthreads();
  if (!merges_splits) return;
  merge_parts<SPLITS_AT_ONCE>(
      segment.rows, segment.splits,
      [&](int split, int row, int dim) { return load_state_past_l1(partial(split, row), VALUE_DIM, dim); }, deliver);
}

// The last block to have read the table entries advances them. One warp calls this.
DEVICE void advance_entries(const Parameters& parameters) {
  if (!__any_sync(ALL_LANES, lane_index() == 0 && is_last_reader(parameters.targets.counters))) return;
  for (int sequence = lane_index(); sequence < parameters.step.count; sequence += 32)
    advance_entry(parameters.works[sequence], schedule.shard(sequence));
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    attend(const __grid_constant__ Parameters parameters) {
  if (STARTS_EARLY && warp_index() == WARPS - 2) schedule.prefetch_first_tiles(parameters);
  TileFeed feed((char*)warp_states + WARPS * UNIT_FLOATS * 4);
  wait_for_previous_kernel();
  schedule.start(parameters);
  if (MAX_BATCH > 1) prefetch_tile(first_tile_in_turn(parameters, 0));  // It loads while the queries are read.
  for (int turn = 0; schedule.has_segment(turn); turn++) {
    schedule.plan_segment(parameters, turn + 1);
    load_queries(parameters, schedule.segment(parameters, turn));
    __syncthreads();
    store_new_tokens(parameters, schedule.segment(parameters, turn));
    attend_tiles(parameters, turn, feed);
    __syncthreads();
    merge_segment(parameters, schedule.segment(parameters, turn));
    if (MAX_BATCH > 1) __syncthreads();
  }
  if (advances_entry(parameters.works[0]) && warp_index() == WARPS - 1) advance_entries(parameters);
}
