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

// `warp` counts among the warps of one ring.
template <bool IS_VALUE>
DEVICE void feed_ring(const Task& task, int warp, unsigned& turn) {
  Ring& ring = IS_VALUE ? value_ring : key_ring;
  const int* blocks = task.shard().blocks;
  TileLoader<IS_VALUE> loader(task, warp);
  KeyWalk<STRETCH> walk(task);
  Tiles tiles = gather_tiles(walk, task.parameters.step, blocks, task.head);
  do {
    loader.load(tiles);
    const Tiles next = gather_tiles(walk, task.parameters.step, blocks, task.head);
    StepKeys& keys = keys_of(turn);
    ring.await_emptied(turn);
    if constexpr (IS_VALUE) {
      loader.fill(tiles, value_buffer(turn), keys, ring.filled[turn % STAGES]);
    } else {
      if (threadIdx.x < STEP_TILES) keys.positions[threadIdx.x] = tiles.position;
      if (threadIdx.x == 0) keys.unmasked = tiles.unmasked, keys.is_last = next.is_empty;
      loader.fill(tiles, key_buffer(turn), keys, ring.filled[turn % STAGES]);
    }
    loader.prefetch_step(next, warp);
    tiles = next, turn++;
  } while (!tiles.is_empty);
}

DEVICE void produce(const Parameters& parameters, int warp) {
  unsigned turn = 0;
  if (ONE_RING || warp < RING_WARPS)
    for_each_task(parameters, [&](const Task& task) { feed_ring<false>(task, warp, turn); });
  else
    for_each_task(parameters, [&](const Task& task) { feed_ring<true>(task, warp - RING_WARPS, turn); });
}
