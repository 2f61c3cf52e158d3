// Softmax weights from decode_body.h's scores, given each row's log-sum-exp over all ranks.

// Turns a tile's scores into weights. Rounding may have put a score just above the log-sum-exp.
INLINE void normalise(Floats* scores, Floats lse) {
  UNROLL for (int i = 0; i < SCORE_VECTORS; i++) {
    Floats weights = exponential(either(scores[i] > lse, splat(0), scores[i] - lse));
    scores[i] = either(scores[i] == -INFINITY, splat(HIDDEN_WEIGHT), weights);
  }
}

static inline long result_row(const Task* task, const Row* row) {
  return (long)row->token * task->scene.step->q_heads + row->head;
}

INLINE void weigh_tiles(const Task* task, int first, int stop, int rows, int dtype, const Running* running,
                        const Weights* target) {
  const int columns = target->stop - target->start;
  Floats lse, vectors[SCORE_VECTORS];
  for (int lane = 0; lane < LANES; lane++) lse[lane] = target->lse[result_row(task, &running->rows[lane % ROW_GROUP])];
  for (int index = first; index < stop; index++) {
    int position = tile_position(task, index), column = task->scene.length + position - target->start;
    int first_token = larger(-column, 0), stop_token = smaller(columns - column, TILE_TOKENS);
    if (first_token >= stop_token) continue;
    int seen = how_seen(task->scene, &running->reach, position, TILE_TOKENS);
    if (seen == HIDDEN) {
      UNROLL for (int i = 0; i < SCORE_VECTORS; i++) vectors[i] = splat(HIDDEN_WEIGHT);
    } else {
      const char *tile = task_tile(task, index), *next = tile;
      shaped_scores(task, tile, position, seen, &next, dtype, running, vectors);
      normalise(vectors, lse);
    }
    for (int row = 0; row < rows; row++) {
      float* weights = target->data + result_row(task, &running->rows[row]) * columns;
      for (int token = first_token; token < stop_token; token++)
        weights[column + token] = ((const float*)vectors)[token * ROW_GROUP + row];
    }
  }
}

TARGET void NAMED(td_weigh)(const Task* task, int first, int stop, const Weights* target) {
  Floats memory[2 * ROW_GROUP * MAX_DIM / LANES];
  Running running;
  for (int row = 0; row < task->rows; row += ROW_GROUP) {
    int rows = smaller(task->rows - row, ROW_GROUP);
    start_group(task, row, (float*)memory, &running);
    FOR_DTYPE(task->layout->dtype, weigh_tiles(task, first, stop, rows, DTYPE, &running, target));
  }
}
