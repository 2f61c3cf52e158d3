// The schedule of a ragged batch, worked out on the GPU because in a graph only the GPU knows the lengths.
// The tiles of all units are laid end to end, and each block takes an equal stretch.
#pragma once
#include "segment.cuh"

// Starting and merging a segment takes as long as this many tiles, so each unit is counted as that much longer.
constexpr int UNIT_COST_TILES = divide_up(COST_KIB << 10, TILE_BYTES);

struct Schedule {
  struct Entry {
    Shard shard;
    int tiles, unit_span, row_groups;
    long long span;
  } entries[MAX_BATCH];
  long long stretch, next, end;
  Segment current;

  DEVICE void prefetch_first_tiles(const Parameters&) const {}  // which those are takes the whole plan

  // The whole block calls this, and `advance`. Both return whether the block has a segment to do.
  DEVICE bool start(const Parameters& parameters) {
    // Neighbouring sequences go to different warps: lanes of one warp would read the parameters one at a time.
    int sequence = warp_index() + WARPS * lane_index();
    if (sequence < parameters.step.count) measure(parameters, sequence);
    __syncthreads();
    if (warp_index() == 0) {
      long long total = 0;
      for (int i = lane_index(); i < parameters.step.count; i += 32) total += entries[i].span;
      UNROLL for (int distance = 16; distance; distance /= 2) total += from_lane_xor(total, distance);
      if (lane_index() == 0) {
        stretch = (total + gridDim.x - 1) / gridDim.x;
        next = stretch * blockIdx.x, end = min(next + stretch, total);
      }
    }
    return advance(parameters);
  }

  DEVICE const Shard& shard(int sequence) const { return entries[sequence].shard; }
  DEVICE const Segment& segment(const Parameters&) const { return current; }

  DEVICE bool advance(const Parameters& parameters) {
    if (!__syncthreads_or(threadIdx.x == 0 && next < end)) return false;
    if (threadIdx.x == 0) locate(parameters);
    __syncthreads();
    return true;
  }

 private:
  DEVICE void measure(const Parameters& parameters, int sequence) {
    Shard shard = read_shard(parameters.works[sequence]);
    int tiles = tiles_of(shard, parameters.works[sequence].new_tokens), unit_span = tiles + UNIT_COST_TILES;
    int row_groups = divide_up(head_rows(parameters, sequence), ROWS);
    entries[sequence] = {shard, tiles, unit_span, row_groups, (long long)unit_span * row_groups * parameters.step.kv_heads};
  }

  DEVICE void locate(const Parameters& parameters) {
    int sequence = 0;
    long long offset = next;
    while (offset >= entries[sequence].span) offset -= entries[sequence++].span;
    const Entry& entry = entries[sequence];
    int unit = offset / entry.unit_span, first_tile = offset - (long long)unit * entry.unit_span;
    long long unit_begin = next - first_tile, unit_end = unit_begin + entry.unit_span;
    int first_row = unit % entry.row_groups * ROWS;
    int first_block = unit_begin / stretch, last_block = (unit_end - 1) / stretch;
    next = min(unit_end, end);
    current = {sequence, unit / entry.row_groups,
               first_row, min(ROWS, head_rows(parameters, sequence) - first_row),
               first_tile, min((int)(next - unit_begin), entry.tiles), 1,
               first_block, (int)blockIdx.x - first_block, last_block - first_block + 1};
  }
};
