// Finds the keys that a task of a prefill kernel must read.
#pragma once
#include "prefill_task.cuh"

// Yields each stretch of KEYS local tokens that is not fully masked for the task's rows. A warp tests 32 at once.
template <int KEYS>
class KeyWalk {
  static constexpr int PER_PAGE = PAGE_TOKENS / KEYS;
  const Scene scene;
  const int* const positions;
  const Reach reach;
  int first, stop, lane_position, lane_seen;
  unsigned pending = 0;

 public:
  int tile, position;  // where the stretch begins
  bool unmasked;

  DEVICE KeyWalk(const Task& task)
      : scene(task.scene()), positions(task.shard().positions),
        reach(reach_of(scene, task.token_of(task.first_row), task.token_of(task.stop_row - 1))) {
    const int pages = task.stop_page();
    int begin = max(first_page_within(scene, &reach, positions, pages), task.first_page());
    int count = max(pages_before(positions, pages, scene.length + reach.below) - begin, 0);
    int share = round_up(divide_up(count, task.splits()), divide_up(KEYS_PER_STEP, PAGE_TOKENS));
    stop = uniform(begin + min(share * (task.split + 1), count)) * PER_PAGE;
    first = uniform(begin + share * task.split) * PER_PAGE - 32;
  }

  DEVICE bool next() {
    while (!pending) {
      if ((first += 32) >= stop) return false;
      lane_seen = HIDDEN;
      if (first + lane_index() < stop) {
        lane_position = slot_position(positions, (first + lane_index()) * KEYS) - scene.length;
        lane_seen = how_seen(scene, &reach, lane_position, KEYS);
      }
      pending = __ballot_sync(ALL_LANES, lane_seen != HIDDEN);
    }
    int lane = __ffs(pending) - 1;
    pending &= pending - 1;
    tile = (first + lane) * (KEYS / TILE_TOKENS), position = __shfl_sync(ALL_LANES, lane_position, lane);
    unmasked = __shfl_sync(ALL_LANES, lane_seen, lane) == PLAINLY_SEEN;
    return true;
  }
};
