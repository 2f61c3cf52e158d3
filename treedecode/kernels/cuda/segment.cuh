// What a schedule hands to a thread block, and the shards that CUDA graphs keep on the GPU.
//
// A unit is up to ROWS query rows of one KV head of one sequence. A segment is one block's share of a unit's tiles.
#pragma once
#include "cache.cuh"

struct Parameters {
  Step step;
  Targets targets;
  Work works[MAX_BATCH];
};

struct Segment {
  int sequence, head;
  int first_row, rows;  // rows count this head's queries, by token and then by query head
  int first_tile, stop_tile, tile_stride;
  int first_block, split, splits;  // the thread blocks that share this unit, and which of them this is
};

// The last thread plans, since the first warps are busy with the queries.
DEVICE bool is_planner() { return threadIdx.x == 32 * WARPS - 1; }

DEVICE int head_rows(const Parameters& parameters, int sequence) {
  return parameters.works[sequence].query_tokens * parameters.targets.group;
}

// The shard as this step finds it. `failed` also says whether this very step would overrun the reservation.
DEVICE Shard read_shard(const Work& work) {
  Shard shard = work.shard;
  if (work.live) {
    UNROLL for (int i = 0; i < sizeof(Shard) / 8; i++)
      ((long long*)&shard)[i] = __ldcg((const long long*)work.live + i);
    shard.failed |= work.new_tokens && shard.length + work.new_tokens > shard.reserved;
  }
  return shard;
}

DEVICE int tiles_of(const Shard& shard, int new_tokens) {
  return shard.failed ? 0 : (unsigned)(slots_after_store(shard, new_tokens) + TILE_TOKENS - 1) / TILE_TOKENS;
}

// Leaves a live shard as the next replay must find it.
DEVICE void advance_live_shard(const Work& work, const Shard& shard) {
  if (shard.failed) {
    work.live->failed = 1;
    return;
  }
  int length = shard.length + work.new_tokens, slot = shard.local_tokens;
#pragma unroll 1
  while (slot < slots_after_store(shard, work.new_tokens) && slot_position(shard.positions, slot) < length) slot++;
  work.live->local_tokens = slot, work.live->length = length;
}
