// The producer of prefill_wgmma.cu: warps that walk over a task's keys, and fill the rings a step at a time.
#pragma once
#include "key_walk.cuh"
#if DTYPE == 1 || DTYPE == 2
#include "copy_tiles.cuh"
#else
#include "widen_tiles.cuh"
#endif

constexpr int STRETCH = KEYS_PER_STEP % 64 == 0 ? 64 : KEYS_PER_STEP % 32 == 0 ? 32 : 16;

DEVICE Tiles gather_tiles(KeyWalk<STRETCH>& walk, const Step& step, const int* blocks, int head) {
  constexpr int TILES = STRETCH / TILE_TOKENS;
  Tiles tiles;
  int tile = 0;
#pragma unroll 1
  for (int stretch = 0; stretch < KEYS_PER_STEP / STRETCH; stretch++) {
    const bool found = walk.next();
    tiles.unmasked &= found && walk.unmasked, tiles.is_empty &= !found;
    if (found && lane_index() / TILES == stretch)
      tile = walk.tile + lane_index() % TILES, tiles.position = walk.position + lane_index() % TILES * TILE_TOKENS;
  }
  if (tiles.position < 0) tiles.place = tile_place(step, blocks, head, tile);
  return tiles;
}

// The consumers need a step's values together with the next step's keys, so those come one round later.
DEVICE void feed_keys(const Task& task, unsigned& turn) {
  const TileLoader loader(task);
  const int* blocks = task.shard().blocks;
  KeyWalk<STRETCH> walk(task);
  Tiles before, current;
  auto keys = loader.load<false>(current);
  for (int round = -1;; round++) {  // The first round only looks ahead, and the last only brings values.
    const bool has_ended = round > 0 && current.is_empty;
    const Tiles next = has_ended ? current : gather_tiles(walk, task.parameters.step, blocks, task.head);
    const auto values = loader.load<true>(before);
    if (round >= 0 && !has_ended) {
      StepKeys& about = keys_of(turn);
      key_ring.await_emptied(turn);
      if (threadIdx.x < STEP_TILES) about.positions[threadIdx.x] = current.position;
      if (threadIdx.x == 0) about.unmasked = current.unmasked, about.is_last = next.is_empty;
      loader.fill<false>(keys, key_buffer(turn), about, key_ring.filled[turn % STAGES]);
    }
    keys = loader.load<false>(next);
    loader.prefetch_step(next);
    if (round > 0 && !ONE_RING) {
      value_ring.await_emptied(turn - 1);
      loader.fill<true>(values, value_buffer(turn - 1), keys_of(turn - 1), value_ring.filled[(turn - 1) % STAGES]);
    }
    if (has_ended) return;
    turn += round >= 0, before = current, current = next;
  }
}
