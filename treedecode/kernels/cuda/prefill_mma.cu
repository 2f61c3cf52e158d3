// Prefill on Ampere and later, for any 16-bit or 8-bit cache of up to 256 dims. Eight warps share each stretch of keys
// and values in shared memory, while the next one arrives.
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

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) prefill(const __grid_constant__ Parameters parameters) {
  KeyWalk<KEYS_PER_STEP> walk(parameters);
  bool more = walk.next();
  if (more) stages[0].fetch({parameters, walk});
  ThreadRows<KEYS_PER_STEP> rows(parameters, warp_index());
  const int key = lane_index() % 16, dim = lane_index() / 16 * 8;

  for (int turn = 0; more; turn ^= 1) {
    const Stage& stage = stages[turn];
    const int positions[2] = {walk.position};
    const bool unmasked = walk.unmasked;
    await_fetches();
    if ((more = walk.next())) stages[turn ^ 1].fetch({parameters, walk});

    float scores[KEYS_PER_STEP / 8][4] = {};
    stage.keys.multiply(rows, scores);
    unsigned weights[KEYS_PER_STEP / 16][4];
    rows.soften(scores, positions, unmasked, stage.keys.scales);
    rows.prepare(scores, weights);
    UNROLL for (int k = 0; k < KEYS_PER_STEP / 16; k++)
      UNROLL for (int j = 0; j < VALUE_DIM / 8; j += 2)
        mma_twice<HALF_WEIGHTS>(rows.numerator[j], rows.numerator[j + 1], weights[k],
                                load_matrices<true>(&stage.values[16 * k + key][8 * j + dim]));
  }
  rows.deliver();
}
