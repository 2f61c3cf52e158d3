// The rings of keys and values in shared memory, between the producer and the consumers of prefill_wgmma.cu.
#pragma once
#include "barrier.cuh"
#include "wgmma.cuh"

constexpr int GROUP_THREADS = 128, STEP_TILES = KEYS_PER_STEP / TILE_TOKENS;
constexpr int PRODUCER_WARPS = QUANTIZED ? 8 : 4;  // Four could not widen codes as fast as the products take them.
constexpr int GROUP_DIMS = WIDE ? round_up(VALUE_DIM, 2 * LINE_DIMS) / 2 : VALUE_DIM;  // A group sums so many.
constexpr int SUMMED_DIMS = WIDE ? 2 * GROUP_DIMS : VALUE_DIM;
constexpr bool ONE_RING = WIDE && VALUES_IN_KEYS && !QUANTIZED;  // The keys' buffer serves for the values too.
constexpr int RING_WARPS = ONE_RING ? PRODUCER_WARPS : PRODUCER_WARPS / 2;

typedef Matrix<ONE_RING && SUMMED_DIMS >= KEY_DIM ? SUMMED_DIMS : KEY_DIM, KEYS_PER_STEP> KeyBuffer;
typedef Matrix<SUMMED_DIMS, KEYS_PER_STEP> ValueBuffer;
constexpr int RING_BYTES = STAGES * (sizeof(KeyBuffer) + (ONE_RING ? 0 : sizeof(ValueBuffer)));

// `turn` counts the block's steps, over all of its tasks.
struct Ring {
  Barrier filled[STAGES], emptied[STAGES];

  DEVICE void await_filled(unsigned turn) { filled[turn % STAGES].wait(turn / STAGES % 2); }
  DEVICE void await_emptied(unsigned turn) { emptied[turn % STAGES].wait(turn / STAGES % 2 ^ 1); }
  DEVICE void release(unsigned turn) {
    __syncwarp();
    if (lane_index() == 0) emptied[turn % STAGES].arrive();
  }
};

// Describes a step's keys. A task has at least one step, which may be all padding.
struct StepKeys {
  int positions[STEP_TILES], unmasked, is_last;
  alignas(8) float scales[QUANTIZED ? KEYS_PER_STEP : 2];

  DEVICE int position(int tile) const { return positions[tile]; }
};

__shared__ Ring key_ring, value_ring;
__shared__ StepKeys step_keys[STAGES + 1];  // The softmax reads one after its keys have been released.
extern __shared__ __align__(1024) char shared_bytes[];

DEVICE StepKeys& keys_of(unsigned turn) { return step_keys[turn % (STAGES + 1)]; }
DEVICE KeyBuffer& key_buffer(unsigned turn) { return ((KeyBuffer*)shared_bytes)[turn % STAGES]; }
DEVICE ValueBuffer& value_buffer(unsigned turn) {
  if (ONE_RING) return (ValueBuffer&)key_buffer(turn);
  return ((ValueBuffer*)(shared_bytes + STAGES * sizeof(KeyBuffer)))[turn % STAGES];
}

// A warp calls this before the block's first barrier.
DEVICE void start_rings() {
  if (lane_index() < 2 * STAGES) {
    Ring& ring = lane_index() % 2 ? value_ring : key_ring;
    ring.filled[lane_index() / 2].start(RING_WARPS), ring.emptied[lane_index() / 2].start(4 * GROUPS);
    fence_shared_for_async();
  }
}

// Lane i describes a step's ith tile. Padding lies at position 0, and so is stale.
struct Tiles {
  TilePlace place = {};
  int position = 0;
  bool unmasked = true, is_empty = true;

  DEVICE int fresh_tokens() const { return clamp(-position, 0, TILE_TOKENS); }
};
