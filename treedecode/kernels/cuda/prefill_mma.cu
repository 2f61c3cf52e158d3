// Prefill on Ampere and later, for any 16-bit or 8-bit cache of up to 256 dims. Eight warps share each stretch of keys
// and values in shared memory, while the next one arrives.
#include "prefill_rows.cuh"

constexpr int WARPS = BLOCK_ROWS / 16, TILE_THREADS = 32 * WARPS / (KEYS_PER_STEP / TILE_TOKENS);

// The eight spare dims put the rows of a matrix into different banks.
struct Stage {
  alignas(16) unsigned short keys[KEYS_PER_STEP][KEY_DIM + 8], values[KEYS_PER_STEP][VALUE_DIM + 8];
  float key_scales[KEYS_PER_STEP];
};

extern __shared__ Stage stages[];  // two

// Sixteen bytes of a row, or zeros for a stale one. Keys' codes stay exact, and their scale is applied to the scores.
template <bool IS_VALUE>
DEVICE void stage_chunk(unsigned short* target, const char* source, const float* scale, bool stale) {
  if constexpr (QUANTIZED) {
    uint4 codes = stale ? uint4{} : *(const uint4*)source;
    float factor = IS_VALUE && !stale ? *scale : 0;
    unsigned pairs[8];
    UNROLL for (int i = 0; i < 8; i++) {
      pairs[i] = widen_codes(word(codes, i / 2), i % 2);
      if (IS_VALUE)
        pairs[i] = round_pair<false>(from_float16(pairs[i]) * factor, from_float16(pairs[i] >> 16) * factor);
    }
    UNROLL for (int i = 0; i < 2; i++)
      ((uint4*)target)[i] = {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]};
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"(shared_address(target)), "l"(source), "r"(stale ? 0 : 16));
  }
}

DEVICE void fetch(const Parameters& parameters, const KeyWalk<KEYS_PER_STEP>& walk, Stage& stage) {
  const int first_token = threadIdx.x / TILE_THREADS * TILE_TOKENS, member = threadIdx.x % TILE_THREADS;
  const char* tile =
      tile_address(parameters.step, parameters.work.shard.blocks, blockIdx.z, walk.tile + first_token / TILE_TOKENS);
  const float* scales = (const float*)(tile + SCALES_OFFSET);
  const int fresh_tokens = -walk.position - first_token;
  UNROLL for (int i = member; i < KEY_BYTES; i += TILE_THREADS) {
    int token = i / (KEY_BYTES / 16), chunk = i % (KEY_BYTES / 16);
    stage_chunk<false>(&stage.keys[first_token + token][chunk * CHUNK_DIMS], tile + 16 * i, nullptr,
                       token >= fresh_tokens);
  }
  UNROLL for (int i = member; i < VALUE_BYTES; i += TILE_THREADS) {
    int token = i / (VALUE_BYTES / 16), chunk = i % (VALUE_BYTES / 16);
    const char* source = tile + VALUES_OFFSET + token * VALUE_STRIDE + 16 * chunk;
    stage_chunk<true>(&stage.values[first_token + token][chunk * CHUNK_DIMS], source, scales + 2 * token + 1,
                      token >= fresh_tokens);
  }
  if (QUANTIZED && member < TILE_TOKENS) stage.key_scales[first_token + member] = scales[2 * member];
}

template <bool TRANSPOSED>
DEVICE uint4 load_matrices(const unsigned short* row) {
  uint4 x;
#define LOAD(kind)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" kind ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "r"(shared_address(row)) : "memory")
  if constexpr (TRANSPOSED) LOAD(".trans");
  else LOAD("");
#undef LOAD
  return x;
}

template <bool HALF>
DEVICE void mma_twice(float (&left)[4], float (&right)[4], const unsigned (&a)[4], const uint4& b) {
  mma<HALF>(left, a[0], a[1], a[2], a[3], b.x, b.y);
  mma<HALF>(right, a[0], a[1], a[2], a[3], b.z, b.w);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) prefill(const __grid_constant__ Parameters parameters) {
  KeyWalk<KEYS_PER_STEP> walk(parameters);
  bool more = walk.next();
  if (more) fetch(parameters, walk, stages[0]);
  ThreadRows<KEYS_PER_STEP> rows(parameters, warp_index());
  const int line = lane_index() % 8, odd = lane_index() & 8, upper = lane_index() / 16 * 8;

  for (int turn = 0; more; turn ^= 1) {
    const Stage& stage = stages[turn];
    const int positions[2] = {walk.position};
    const bool plain = walk.plain;
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    if ((more = walk.next())) fetch(parameters, walk, stages[turn ^ 1]);

    float scores[KEYS_PER_STEP / 8][4] = {};
    UNROLL for (int k = 0; k < KEY_DIM / 16; k++)
      UNROLL for (int j = 0; j < KEYS_PER_STEP / 8; j += 2)
        mma_twice<HALF_QUERIES>(scores[j], scores[j + 1], rows.queries[k],
                                load_matrices<false>(&stage.keys[8 * j + upper + line][16 * k + odd]));
    unsigned weights[KEYS_PER_STEP / 16][4];
    rows.soften(scores, positions, plain, stage.key_scales);
    rows.prepare(scores, weights);
    UNROLL for (int k = 0; k < KEYS_PER_STEP / 16; k++)
      UNROLL for (int j = 0; j < VALUE_DIM / 8; j += 2)
        mma_twice<HALF_WEIGHTS>(rows.numerator[j], rows.numerator[j + 1], weights[k],
                                load_matrices<true>(&stage.values[16 * k + odd + line][8 * j + upper]));
  }
  rows.deliver();
}
