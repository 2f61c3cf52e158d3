// Reads and advances the table entries of a CUDA graph.
#pragma once
#include "cache.cuh"

// Returns the shard as it is before this step. It also sets `failed` if this step would overrun the reservation, or
// reach back to dropped tokens.
DEVICE Shard read_shard(const Step& step, const Work& work) {
  Shard shard = work.shard;
  if (work.entry) {
    TableEntry entry;
    UNROLL for (int i = 0; i < sizeof(TableEntry) / 8; i++)
      ((long long*)&entry)[i] = __ldcg((const long long*)work.entry + i);
    shard = entry.shard;
    shard.blocks += (long long)work.entry_row * entry.blocks_stride;
    int length = shard.length + work.new_tokens;
    shard.failed |= entry.owner != work.entry_owner || (work.new_tokens && length > entry.reserved);
    shard.failed |= WINDOW && shard.kept_from && length - work.query_tokens - step.window + 1 < shard.kept_from;
  }
  return shard;
}

DEVICE bool advances_entry(const Work& work) { return work.entry_owner & ADVANCING && work.new_tokens; }

// One thread of each block calls this after the block has read its entries. The last one may advance them.
DEVICE bool is_last_reader(unsigned* counter) {
  unsigned others = gridDim.x * gridDim.y * gridDim.z - 1;
  return atomicInc(counter, others) == others;
}

// Updates a table entry for the next replay.
DEVICE void advance_entry(const Work& work, const Shard& shard) {
  Shard& next = work.entry->shard;
  if (shard.failed) {
    if (__ldcg(&work.entry->owner) == work.entry_owner) next.failed = 1;
    return;
  }
  int length = shard.length + work.new_tokens, slot = shard.local_tokens;
#pragma unroll 1
  while (slot < slots_after_store(shard, work.new_tokens) && slot_position(shard.positions, slot) < length) slot++;
  next.local_tokens = slot, next.length = length;
}
