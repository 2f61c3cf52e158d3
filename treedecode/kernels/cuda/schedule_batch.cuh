// The schedule of a ragged batch, worked out on the GPU because in a graph only the GPU knows the lengths.
// The tiles of all units are laid end to end, and each block takes an equal stretch.
#pragma once
#include "runs.cuh"
#include "segment.cuh"

// Starting and merging a segment takes as long as this many tiles, so each unit is counted as that much longer.
constexpr int UNIT_COST_TILES = divide_up(104 << 10, TILE_BYTES);

struct Schedule {
  struct Entry {
    Shard shard;
    TileRange tiles;
    int unit_span, row_groups;
    long long span;
  } entries[MAX_BATCH];
  long long stretch, next, end;
  Segment segments[2];  // The current segment and the next one alternate here.
  bool planned[2];

  DEVICE void prefetch_first_tiles(const Parameters&) const {}  // The first tiles are unknown until planning ends.

  // The whole block calls this.
  DEVICE void start(const Parameters& parameters) {
    // Neighbouring sequences go to different warps: lanes of one warp would read the parameters one at a time.
    int sequence = warp_index() + WARPS * lane_index();
    if (sequence < parameters.step.count) measure(parameters, sequence);
    __syncthreads();
    if (warp_index() == WARPS - 1) {
      long long total = 0;
      for (int i = lane_index(); i < parameters.step.count; i += 32) total += entries[i].span;
      UNROLL for (int distance = 16; distance; distance /= 2) total += from_lane_xor(total, distance);
      if (is_planner()) {
        stretch = (total + gridDim.x - 1) / gridDim.x;
        next = stretch * blockIdx.x, end = min(next + stretch, total);
      }
      plan_segment(parameters, 0);
    }
    __syncthreads();
  }

  DEVICE const Shard& shard(int sequence) const { return entries[sequence].shard; }
  DEVICE const Segment& segment(const Parameters&, int turn) const { return segments[turn % 2]; }
  DEVICE bool has_segment(int turn) const { return planned[turn % 2]; }

  // The segment is ready after the next barrier.
  DEVICE void plan_segment(const Parameters& parameters, int turn) {
    if (!is_planner()) return;
    planned[turn % 2] = next < end;
    if (next < end) segments[turn % 2] = take_segment(parameters);
  }

 private:
  DEVICE void measure(const Parameters& parameters, int sequence) {
    Shard shard = read_shard(parameters.step, parameters.works[sequence]);
    TileRange tiles = tiles_for(parameters, sequence, shard, 0, head_rows(parameters, sequence));
    if (AFTER_RUNS) {
      int covered = PAGE_TILES * ((const RunPlan*)parameters.targets.runs)->covers[sequence].pages;
      tiles.first = min(max(tiles.first, covered), tiles.stop);
    }
    int unit_span = tiles.stop - tiles.first + UNIT_COST_TILES;
    int row_groups = divide_up(head_rows(parameters, sequence), ROWS);
    long long span = (long long)unit_span * row_groups * parameters.step.kv_heads;
    entries[sequence] = {shard, tiles, unit_span, row_groups, span};
  }

  DEVICE Segment take_segment(const Parameters& parameters) {
    int sequence = 0;
    long long offset = next;
    while (offset >= entries[sequence].span) offset -= entries[sequence++].span;
    const Entry& entry = entries[sequence];
    int unit = offset / entry.unit_span, first_tile = offset - (long long)unit * entry.unit_span;
    long long unit_begin = next - first_tile, unit_end = unit_begin + entry.unit_span;
    int first_row = unit % entry.row_groups * ROWS;
    int first_block = unit_begin / stretch, last_block = (unit_end - 1) / stretch;
    next = min(unit_end, end);
    return {sequence, unit / entry.row_groups,
            first_row, min(ROWS, head_rows(parameters, sequence) - first_row),
            entry.tiles.first + first_tile, min(entry.tiles.first + (int)(next - unit_begin), entry.tiles.stop), 1,
            first_block, (int)blockIdx.x - first_block, last_block - first_block + 1};
  }
};
