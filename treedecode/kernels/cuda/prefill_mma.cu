// The prefill kernel of GPUs without wgmma, for 16-bit and 8-bit caches of up to 256 dims. Eight warps share each
// stretch of keys and values in shared memory, while the next one arrives.
#include "key_stage.cuh"
#include "prefill_softmax.cuh"

struct Stage {
  KeyStage keys;
  alignas(16) unsigned short values[KEYS_PER_STEP][VALUE_DIM + 8];

  DEVICE void fetch(const TileShare& share) {
    keys.fetch(share);
    UNROLL for (int i = share.member; i < VALUE_BYTES; i += TILE_THREADS) {
      int token = i / (VALUE_BYTES / 16), chunk = i % (VALUE_BYTES / 16);
      const char* source = share.tile + VALUES_OFFSET + token * VALUE_STRIDE + 16 * chunk;
      stage_chunk<true>(&values[share.first_token + token][chunk * CHUNK_DIMS], source, share.scales() + 2 * token + 1,
                        token >= share.fresh_tokens);
    }
  }
};

extern __shared__ Stage stages[];  // There are two, for double buffering.

DEVICE void attend(const Task& task) {
  KeyWalk<KEYS_PER_STEP> walk(task);
  bool more = walk.next();
  if (more) stages[0].fetch({task, walk});
  ThreadRows<VALUE_DIM> rows(task, warp_index());
  unsigned queries[KEY_DIM / 16][4];
  rows.load_operands(queries);
  rows.clear();
  const int key = lane_index() % 16, dim = lane_index() / 16 * 8;
  const bool has_rows = __any_sync(ALL_LANES, rows.has_row(0));

  for (int turn = 0; more; turn ^= 1) {
    const Stage& stage = stages[turn];
    const Stretch stretch{walk.position, stage.keys.scales};
    const bool unmasked = walk.unmasked;
    await_fetches();
    if ((more = walk.next())) stages[turn ^ 1].fetch({task, walk});
    if (!has_rows) continue;

    Scores scores = {};
    WeightOperands weights;
    stage.keys.multiply(queries, scores);
    rows.soften(scores, stretch, unmasked);
    rows.rescale();
    round_weights(scores, weights);
    UNROLL for (int k = 0; k < KEYS_PER_STEP / 16; k++)
      UNROLL for (int j = 0; j < VALUE_DIM / 8; j += 2)
        mma_twice<HALF_WEIGHTS>(rows.numerator[j], rows.numerator[j + 1], weights[k],
                                load_matrices<true>(&stage.values[16 * k + key][8 * j + dim]));
  }
  rows.deliver();
  if (__builtin_expect(rows.has_non_finite(), 0)) rows.repair();
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) prefill(const __grid_constant__ Parameters parameters) {
  wait_for_previous_kernel();
  if (threadIdx.x == 0) Task::start(parameters);
  __syncthreads();
  for_each_task(parameters, [](const Task& task) { attend(task); });
  if (threadIdx.x == 0) Task::finish(parameters);
}
