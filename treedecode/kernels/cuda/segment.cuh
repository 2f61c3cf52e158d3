// Defines the work that a schedule of attend.cu gives to a thread block.
//
// A unit is up to ROWS query rows of one KV head of one sequence. A segment is one block's share of a unit's tiles.
#pragma once
#include "entries.cuh"

struct Parameters {
  Step step;
  Targets targets;
  Work works[MAX_BATCH];
  Masking maskings[MASK || DEPTHS || BLOCKS ? MAX_BATCH : 1];
};

struct Segment {
  int sequence, head;
  int first_row, rows;  // Rows count this head's queries, by token and then by query head.
  int first_tile, stop_tile, tile_stride;
  int first_block, split, splits;  // the thread blocks that share this unit, and which of them this is
};

// The last thread plans, since the first warps are busy with the queries.
DEVICE bool is_planner() { return threadIdx.x == 32 * WARPS - 1; }

DEVICE int head_rows(const Parameters& parameters, int sequence) {
  return parameters.works[sequence].query_tokens * parameters.targets.group;
}

// Multiplying by the reciprocal is exact for any row that a step can have.
DEVICE int token_of_row(const Parameters& parameters, int row) {
  return (row + 0.5f) * parameters.targets.inverse_group;
}

// `old_length` is the shard's length without the new tokens.
DEVICE Scene scene_of(const Parameters& parameters, int sequence, int old_length) {
  const Work& work = parameters.works[sequence];
  const Masking& masking = parameters.maskings[MASK || DEPTHS || BLOCKS ? sequence : 0];
  return {&parameters.step, &work, &masking, old_length + work.new_tokens};
}

struct TileRange {
  int first, stop;
};

// Returns the tiles that rows [first_row, stop_row) of a head must visit, to read them or to store new tokens.
DEVICE TileRange tiles_for(const Parameters& parameters, int sequence, const Shard& shard, int first_row,
                           int stop_row) {
  if (shard.failed) return {};
  Scene scene = scene_of(parameters, sequence, shard.length);
  unsigned slots = slots_after_store(shard, scene.work->new_tokens), pages = (slots + PAGE_TOKENS - 1) / PAGE_TOKENS;
  Reach reach = reach_of(scene, token_of_row(parameters, first_row), token_of_row(parameters, stop_row - 1));
  int first = PAGE_TILES * first_page_within(scene, &reach, shard.positions, pages);
  int stop = (slots + TILE_TOKENS - 1) / TILE_TOKENS;
  if (scene.work->new_tokens) first = min(first, shard.local_tokens / TILE_TOKENS);
  if (reach.below < -PAGE_TOKENS)  // The blocks of the last rows store the new tokens that these rows skip.
    stop = min(stop, PAGE_TILES * pages_before(shard.positions, pages, scene.length + reach.below));
  return {min(first, stop), stop};
}

// The base of the single-sequence schedules, in which each block has one segment, of the row group `blockIdx.y`.
struct OneUnit {
  Shard only_shard;
  TileRange tiles;

  // The whole block calls this. `shard` and the segment's tiles are ready after the next barrier.
  DEVICE void start(const Parameters& parameters) {
    if (is_planner()) {
      Shard found = read_shard(parameters.step, parameters.works[0]);
      int first_row = blockIdx.y * ROWS, stop_row = min(first_row + ROWS, head_rows(parameters, 0));
      only_shard = found, tiles = tiles_for(parameters, 0, found, first_row, stop_row);
    }
  }

  DEVICE const Shard& shard(int) const { return only_shard; }
  DEVICE bool has_segment(int turn) const { return turn == 0; }
  DEVICE void plan_segment(const Parameters&, int) {}
};
