// Softmax weights from the scores of decode_body.h and prefill_body.h, given each row's log-sum-exp over all ranks.

// Rounding may have put a score just above the log-sum-exp.
INLINE Floats normalised(Floats scores, Floats lse, float hidden) {
  Floats weights = exponential(either(scores > lse, splat(0), scores - lse));
  return either(scores == -INFINITY, splat(hidden), weights);
}

static inline long result_row(const Task* task, const Row* row) {
  return (long)row->token * task->scene.step->q_heads + row->head;
}

// Holds the weights of `keys` keys from `position` on. Those from `shown` on are masked, and not in `values`.
typedef struct {
  const float* values;  // [key][stride]
  int stride, position, keys, shown;
} WeightRun;

INLINE void write_weights(const Task* task, const Row* rows, int count, WeightRun run, const Weights* target,
                          float hidden) {
  const int columns = target->stop - target->start, column = task->scene.length + run.position - target->start;
  const int first = larger(-column, 0), stop = smaller(columns - column, run.keys);
  for (int row = 0; row < count; row++) {
    float* weights = target->data + result_row(task, &rows[row]) * columns;
    int key = first;
    for (; key < smaller(run.shown, stop); key++) weights[column + key] = run.values[key * run.stride + row];
    for (; hidden && key < stop; key++) weights[column + key] = hidden;
  }
}

INLINE void weigh_tiles(const Task* task, int first, int stop, int rows, int dtype, const Running* running,
                        const Weights* target, float hidden) {
  Floats lse, scores[SCORE_VECTORS];
  for (int lane = 0; lane < LANES; lane++) lse[lane] = target->lse[result_row(task, &running->rows[lane % ROW_GROUP])];
  for (int index = first; index < stop; index++) {
    WeightRun run = {(const float*)scores, ROW_GROUP, tile_position(task, index), TILE_TOKENS};
    int seen = how_seen(task->scene, &running->reach, run.position, TILE_TOKENS);
    if (seen != HIDDEN) {
      shaped_scores(task, task_tile(task, index), run.position, seen, NULL, dtype, running, scores);
      UNROLL for (int i = 0; i < SCORE_VECTORS; i++) scores[i] = normalised(scores[i], lse, hidden);
      run.shown = TILE_TOKENS;
    }
    write_weights(task, running->rows, rows, run, target, hidden);
  }
}

TARGET void NAMED(td_weigh)(const Task* task, int first, int stop, float* workspace, const Weights* target,
                            float hidden) {
  Running running;
  for (int row = 0; row < task->rows; row += ROW_GROUP) {
    int rows = smaller(task->rows - row, ROW_GROUP);
    start_group(task, row, workspace, &running);
    FOR_DTYPE(task->layout->dtype, weigh_tiles(task, first, stop, rows, DTYPE, &running, target, hidden));
  }
}

TARGET void NAMED(td_weigh_panels)(const Task* task, int first, int stop, float* workspace, const Weights* target,
                                   float hidden) {
  Panel panels[MOST_PANELS];
  Line lse[MOST_PANELS], scores[PAGE_TOKENS];
  const int count = start_panels(task, workspace, panels);
  for (int row = 0; row < count * PANEL_ROWS; row++)
    ((float*)lse)[row] = target->lse[result_row(task, &panels[row / PANEL_ROWS].rows[row % PANEL_ROWS])];

  for (int tile = first; tile < stop; tile += PAGE_TILES) {
    int position = tile_position(task, tile), tokens = smaller(-position, PAGE_TOKENS), widened = 0;
    for (int i = 0; i < count; i++) {
      WeightRun run = {(const float*)scores, PANEL_ROWS, position, tokens};
      int seen = how_seen(task->scene, &panels[i].reach, position, tokens);
      if (seen != HIDDEN) {
        if (!widened++) FOR_DTYPE(task->layout->dtype, widen_page(task, tile, tokens, DTYPE, workspace, NULL));
        run.shown = smaller(tokens, panels[i].reach.below - position);
        score_page(task, &panels[i], position, run.shown, seen, workspace, NULL, 0, scores);
        for (int key = 0; key < run.shown; key++)
          UNROLL for (int n = 0; n < PANEL_VECTORS; n++) scores[key][n] = normalised(scores[key][n], lse[i][n], hidden);
      }
      write_weights(task, panels[i].rows, smaller(task->rows - i * PANEL_ROWS, PANEL_ROWS), run, target, hidden);
    }
  }
}
