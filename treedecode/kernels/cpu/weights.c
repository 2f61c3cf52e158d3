// Softmax weights, cut into jobs for OpenMP threads. Scores are never stored.
#include "tiles.h"

void td_weights(const Step* step, const Layout* layout, const Work* work, const Sight* sight, const Weights* target,
                int instruction_set, int threads) {
  WeighTiles* weigh_tiles = FOR_INSTRUCTION_SET(instruction_set, td_weigh);
  const Shard* shard = &work->shard;
  const int rows = work->query_tokens * (step->q_heads / step->kv_heads), run = 4 * PAGE_TILES;
  const int first = PAGE_TILES * pages_before(shard->positions, shard->pages, target->start - PAGE_TOKENS + 1);
  const int stop = PAGE_TILES * pages_before(shard->positions, shard->pages, target->stop);
#pragma omp parallel for collapse(3) schedule(dynamic) num_threads(threads)
  for (int head = 0; head < step->kv_heads; head++)
    for (int row = 0; row < rows; row += DECODE_ROWS)
      for (int tile = first; tile < stop; tile += run) {
        Task task = {{step, work, sight, shard->length}, layout, head, row, smaller(rows - row, DECODE_ROWS)};
        weigh_tiles(&task, tile, smaller(tile + run, stop), target);
      }
}
