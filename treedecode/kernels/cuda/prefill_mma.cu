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

  // The whole block calls this.
  DEVICE void clear_non_finite_values() {
    for (int i = threadIdx.x; i < KEYS_PER_STEP * VALUE_DIM / 8; i += 32 * WARPS)
      if (clear_non_finite(((uint4*)values[i / (VALUE_DIM / 8)])[i % (VALUE_DIM / 8)])) cleared = true;
    __syncthreads();
  }
};

extern __shared__ Stage stages[];  // two

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) prefill(const __grid_constant__ Parameters parameters) {
  KeyWalk<KEYS_PER_STEP> walk(parameters);
  bool more = walk.next();
  if (more) stages[0].fetch({parameters, walk});
  ThreadRows<KEYS_PER_STEP> rows(parameters, warp_index());
  const int key = lane_index() % 16, dim = lane_index() / 16 * 8;
  cleared = false;

  for (int turn = 0; more; turn ^= 1) {
    Stage& stage = stages[turn];
    const int positions[2] = {walk.position};
    const bool plain = walk.plain;
    await_fetches();
    if ((more = walk.next())) stages[turn ^ 1].fetch({parameters, walk});
    if (!plain) stage.clear_non_finite_values();

    float scores[KEYS_PER_STEP / 8][4] = {};
    stage.keys.multiply(rows, scores);
    unsigned weights[KEYS_PER_STEP / 16][4];
    rows.soften(scores, positions, plain, stage.keys.scales);
    rows.prepare(scores, weights);
    UNROLL for (int k = 0; k < KEYS_PER_STEP / 16; k++)
      UNROLL for (int j = 0; j < VALUE_DIM / 8; j += 2)
        mma_twice<HALF_WEIGHTS>(rows.numerator[j], rows.numerator[j + 1], weights[k],
                                load_matrices<true>(&stage.values[16 * k + key][8 * j + dim]));
  }
  if (cleared) rows.restore_non_finite();
  rows.deliver();
}
