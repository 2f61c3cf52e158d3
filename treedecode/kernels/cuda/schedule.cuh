// Divides a ragged batch evenly among the thread blocks, on the GPU, because in a graph only the GPU knows the lengths.
//
// A unit is up to ROWS query rows of one KV head of one sequence. The tiles of all units are laid end to end,
// and each block takes an equal stretch. Where a stretch meets a unit, the block has a segment to do.
#pragma once
#include "cache.cuh"

struct Parameters {
  Step step;
  Targets targets;
  Work works[MAX_BATCH];
};

struct Segment {
  int sequence, head;
  int first_row, rows;        // rows count this head's queries, by token and then by query head
  int first_tile, stop_tile;  // those to visit
  int first_block, blocks;    // the thread blocks that share this unit
  long long next;             // where the following segment starts
};

struct Schedule {
  struct Entry {
    Shard shard;  // `failed` also says whether this very step would overrun the reservation
    int tiles, padded_tiles, row_groups, units;
  } entries[MAX_BATCH];
  long long total, begin, end;
  Segment segment;

  // The whole block calls this. Afterwards `segment` is its first.
  DEVICE void plan(const Parameters& parameters) {
    // Neighbouring sequences go to different warps: lanes of one warp would read the parameters one at a time.
    int sequence = warp_index() + WARPS * lane_index();
    if (sequence < parameters.step.count) measure(parameters, sequence);
    if (MAX_BATCH > 1) __syncthreads();
    if (threadIdx.x == 0) {
      long long sum = 0;
      for (int i = 0; i < count(parameters); i++) sum += span(i);
      total = sum, begin = sum * blockIdx.x / gridDim.x, end = sum * (blockIdx.x + 1) / gridDim.x;
      locate(parameters, begin);
    }
    __syncthreads();
  }

  DEVICE void locate(const Parameters& parameters, long long cursor) {
    int sequence = 0;
    long long offset = cursor;
    if (MAX_BATCH > 1) while (offset >= span(sequence)) offset -= span(sequence++);
    const Entry& entry = entries[sequence];
    int unit = offset / entry.padded_tiles, first_tile = offset - (long long)unit * entry.padded_tiles;
    long long unit_begin = cursor - first_tile, unit_end = unit_begin + entry.padded_tiles, next = min(unit_end, end);
    int first_row = unit % entry.row_groups * ROWS, first_block = block_of(unit_begin);
    segment = {sequence, unit / entry.row_groups,
               first_row, min(ROWS, head_rows(parameters, sequence) - first_row),
               first_tile, min((int)(next - unit_begin), entry.tiles),
               first_block, block_of(unit_end - 1) - first_block + 1,
               next};
  }

  // Leaves live shards as the next replay must find them. Only for the block that is last to have read them.
  DEVICE void advance_live_shards(const Parameters& parameters) const {
    for (int sequence = lane_index(); sequence < count(parameters); sequence += 32) {
      const Work& work = parameters.works[sequence];
      const Shard& shard = entries[sequence].shard;
      if (shard.failed) {
        work.live->failed = 1;
        continue;
      }
      int length = shard.length + work.new_tokens, slot = shard.local_tokens;
      while (slot < slots_after_store(shard, work.new_tokens) && slot_position(shard.positions, slot) < length) slot++;
      work.live->local_tokens = slot, work.live->length = length;
    }
  }

 private:
  static DEVICE int count(const Parameters& parameters) { return MAX_BATCH == 1 ? 1 : parameters.step.count; }
  static DEVICE int head_rows(const Parameters& parameters, int sequence) {
    return parameters.works[sequence].query_tokens * (parameters.step.q_heads / parameters.step.kv_heads);
  }
  DEVICE long long span(int sequence) const { return (long long)entries[sequence].units * entries[sequence].padded_tiles; }
  DEVICE int block_of(long long tile) const { return ((tile + 1) * gridDim.x - 1) / total; }

  DEVICE void measure(const Parameters& parameters, int sequence) {
    if (MAX_BATCH == 1) sequence = 0;
    const Work& work = parameters.works[sequence];
    Shard shard = work.shard;
    if (work.live) {
      UNROLL for (int i = 0; i < sizeof(Shard) / 8; i++) ((long long*)&shard)[i] = __ldcg((const long long*)work.live + i);
      shard.failed |= work.new_tokens && shard.length + work.new_tokens > shard.reserved;
    }
    int tiles = shard.failed ? 0 : divide_up(slots_after_store(shard, work.new_tokens), TILE_TOKENS);
    int row_groups = divide_up(head_rows(parameters, sequence), ROWS);
    entries[sequence] = {shard, tiles, max(tiles, parameters.targets.min_tiles), row_groups,
                         row_groups * parameters.step.kv_heads};
  }
};
