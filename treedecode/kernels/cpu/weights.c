// Softmax weights, cut into jobs for OpenMP threads. Scores are never stored.
#include <omp.h>

#include "tiles.h"

// `target` must hold zeros. Masked keys get the weight `hidden`. Returns 0, or -1 when out of memory.
int td_weights(const Step* step, const Layout* layout, const Work* work, const Masking* masking, const Weights* target,
               float hidden, int instruction_set, int threads) {
  const Shard* shard = &work->shard;
  const int rows = head_rows(step, work), many = rows > DECODE_ROWS;
  const int run = (many ? 64 : 16) * PAGE_TILES;  // Runs are long enough to amortize loading the queries.
  const int first = PAGE_TILES * pages_before(shard->positions, shard->pages, target->start - PAGE_TOKENS + 1);
  const int stop = PAGE_TILES * pages_before(shard->positions, shard->pages, target->stop);
  WeighTiles* weigh_tiles =
      many ? FOR_INSTRUCTION_SET(instruction_set, td_weigh_panels) : FOR_INSTRUCTION_SET(instruction_set, td_weigh);
  float* workspaces = td_scratch(threads * WORKSPACE_FLOATS(layout));
  if (!workspaces) return -1;
#pragma omp parallel for collapse(3) schedule(dynamic) num_threads(threads)
  for (int head = 0; head < step->kv_heads; head++)
    for (int row = 0; row < rows; row += PREFILL_ROWS)
      for (int tile = first; tile < stop; tile += run) {
        Task task = {{step, work, masking, shard->length}, layout, head, row, smaller(rows - row, PREFILL_ROWS)};
        float* workspace = workspaces + omp_get_thread_num() * WORKSPACE_FLOATS(layout);
        weigh_tiles(&task, tile, smaller(tile + run, stop), workspace, target, hidden);
      }
  return 0;
}
