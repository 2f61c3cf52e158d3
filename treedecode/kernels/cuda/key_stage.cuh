// A stretch of keys in shared memory, which a thread block's eight warps fetch together and each multiply with `mma`.
#pragma once
#include "prefill_rows.cuh"

constexpr int WARPS = BLOCK_ROWS / 16, TILE_THREADS = 32 * WARPS / (KEYS_PER_STEP / TILE_TOKENS);

// Stages 16 bytes of a row, or zeros if it is stale.
template <bool IS_VALUE>
DEVICE void stage_chunk(unsigned short* target, const char* source, const float* scale, bool stale) {
  if constexpr (QUANTIZED) {
    uint4 codes = stale ? uint4{} : *(const uint4*)source;
    float factor = IS_VALUE && !stale ? *scale : 0;
    ((uint4*)target)[0] = code_operands<IS_VALUE>(codes.x, codes.y, factor);
    ((uint4*)target)[1] = code_operands<IS_VALUE>(codes.z, codes.w, factor);
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"(shared_address(target)), "l"(source), "r"(stale ? 0 : 16));
  }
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

// The tile of a stretch that this thread helps to fetch.
struct TileShare {
  const int first_token = threadIdx.x / TILE_THREADS * TILE_TOKENS, member = threadIdx.x % TILE_THREADS, fresh_tokens;
  const char* tile;

  DEVICE TileShare(const Task& task, const KeyWalk<KEYS_PER_STEP>& walk)
      : fresh_tokens(-walk.position - first_token),
        tile(tile_address(task.parameters.step, task.shard().blocks, task.head,
                          walk.tile + first_token / TILE_TOKENS)) {}

  DEVICE const float* scales() const { return (const float*)(tile + SCALES_OFFSET); }
};

DEVICE void await_fetches() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Describes a stretch for `ThreadQueries::score`.
struct Stretch {
  int first_position;
  const float* scales;

  DEVICE int position(int tile) const { return first_position + tile * TILE_TOKENS; }
};

struct KeyStage {
  alignas(16) unsigned short rows[KEYS_PER_STEP][KEY_DIM + 8];  // The padding avoids bank conflicts.
  float scales[KEYS_PER_STEP];

  DEVICE void fetch(const TileShare& share) {
    UNROLL for (int i = share.member; i < KEY_BYTES; i += TILE_THREADS) {
      int token = i / (KEY_BYTES / 16), chunk = i % (KEY_BYTES / 16);
      stage_chunk<false>(&rows[share.first_token + token][chunk * CHUNK_DIMS], share.tile + 16 * i, nullptr,
                         token >= share.fresh_tokens);
    }
    if (QUANTIZED && share.member < TILE_TOKENS)
      scales[share.first_token + share.member] = share.scales()[2 * share.member];
  }

  DEVICE void multiply(const unsigned (&queries)[KEY_DIM / 16][4], float (&products)[KEYS_PER_STEP / 8][4]) const {
    const int key = lane_index() / 16 * 8 + lane_index() % 8, dim = lane_index() & 8;
    UNROLL for (int k = 0; k < KEY_DIM / 16; k++)
      UNROLL for (int j = 0; j < KEYS_PER_STEP / 8; j += 2)
        mma_twice<HALF_QUERIES>(products[j], products[j + 1], queries[k],
                                load_matrices<false>(&rows[8 * j + key][16 * k + dim]));
  }
};
