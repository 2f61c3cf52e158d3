// Softmax weights, given each row's log-sum-exp over all ranks. Scores are never stored.
#include "tiles.h"

static void widen_key(const Layout* layout, const char* tile, int token, float* key) {
  const char* items = tile + token * layout->key_dim * layout->item_bytes;
  float scale = layout->item_bytes == 1 ? ((const float*)(tile + layout->scales_offset))[2 * token] : 1;
  FOR_DTYPE(layout->dtype,
            for (int dim = 0; dim < layout->key_dim; dim++) key[dim] = scale * load_item(items, dim, DTYPE));
}

static float weight_of(const Task* task, const Row* row, int position, const float* query, const float* key,
                       float lse) {
  const Step* step = task->scene.step;
  float score = 0;
#pragma omp simd reduction(+ : score)
  for (int dim = 0; dim < task->layout->key_dim; dim++) score += query[dim] * key[dim];
  score *= step->scale;
  if (step->softcap) score = step->softcap * tanhf(score / step->softcap);
  score = biased(task->scene, row, position, score);
  return score == -INFINITY ? HIDDEN_WEIGHT : expf(score - lse);
}

static void weigh_tiles(const Task* task, int first, int stop, const Weights* target) {
  float queries[DECODE_ROWS][MAX_DIM], key[MAX_DIM];
  Row rows[DECODE_ROWS];
  Reach reach = task_reach(task, 0, task->rows);
  for (int row = 0; row < task->rows; row++) {
    rows[row] = task_row(task, row);
    td_load_query(task, &rows[row], queries[row], 1);
  }
  for (int slot = first * TILE_TOKENS; slot < stop * TILE_TOKENS; slot++) {
    int column = slot_position(&task->scene.work->shard, slot) - target->start;
    if (column < 0 || column >= target->stop - target->start) continue;
    int position = target->start + column - task->scene.length;
    int hidden = how_seen(task->scene, &reach, position, 1) == HIDDEN;
    if (!hidden) widen_key(task->layout, task_tile(task, slot / TILE_TOKENS), slot % TILE_TOKENS, key);
    for (int row = 0; row < task->rows; row++) {
      long index = rows[row].token * task->scene.step->q_heads + rows[row].head;
      target->data[index * (target->stop - target->start) + column] =
          hidden ? HIDDEN_WEIGHT : weight_of(task, &rows[row], position, queries[row], key, target->lse[index]);
    }
  }
}

void td_weights(const Step* step, const Layout* layout, const Work* work, const Sight* sight, const Weights* target,
                int threads) {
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
