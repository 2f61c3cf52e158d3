// The fused attention loop for many query rows, which is compute-bound like a matrix product.
//
// Rows lie along the vector lanes, a panel of them at a time. Keys and values are broadcast against those, so neither
// product nor the softmax ever adds across lanes.

#define PANEL_VECTORS (LANES == 16 ? 4 : 2)
#define BROADCASTS (LANES == 16 ? 6 : 4)  // Times PANEL_VECTORS, this many accumulators fill the registers.
#define PANEL_ROWS (PANEL_VECTORS * LANES)
#define MOST_PANELS (PREFILL_ROWS / PANEL_ROWS)

typedef Floats Line[PANEL_VECTORS];  // A line holds one number for each row of a panel.

typedef struct {
  Line max, denominator;
  Line *queries, *numerator;  // by dim
  Reach reach;
  Row rows[PANEL_ROWS];
} Panel;

// out[i] = keep * out[i] + the sum over j of a[i * i_stride + j * j_stride] * lines[j], for `width` values of i.
// If `visible` is not null, a row leaves out each j for which its lane of visible[j] has no bits set.
INLINE void multiply_some(int width, const float* a, int i_stride, int j_stride, const Line* lines, int count,
                          const Line* visible, const Floats* keep, Line* out) {
  Line sums[BROADCASTS];
  UNROLL for (int i = 0; i < width; i++)
    UNROLL for (int n = 0; n < PANEL_VECTORS; n++) {
      if (keep) sums[i][n] = keep[n] * out[i][n];
      else sums[i][n] = splat(0);
    }
  _Pragma("GCC unroll 2") for (int j = 0; j < count; j++)
    UNROLL for (int i = 0; i < width; i++) {
      Floats factor = splat(a[i * i_stride + j * j_stride]);
      UNROLL for (int n = 0; n < PANEL_VECTORS; n++) {
        Floats used = visible ? either((Ints)visible[j][n], factor, splat(0)) : factor;
        sums[i][n] = multiply_add(used, lines[j][n], sums[i][n]);
      }
    }
  UNROLL for (int i = 0; i < width; i++)
    UNROLL for (int n = 0; n < PANEL_VECTORS; n++) out[i][n] = sums[i][n];
}

// Runs `multiply_some` for LANES values of i.
INLINE void multiply(const float* a, int i_stride, int j_stride, const Line* lines, int count, const Line* visible,
                     const Floats* keep, Line* out) {
  int i = 0;
  for (; i + BROADCASTS <= LANES; i += BROADCASTS)
    multiply_some(BROADCASTS, a + i * i_stride, i_stride, j_stride, lines, count, visible, keep, out + i);
  if (i < LANES)
    multiply_some(LANES % BROADCASTS, a + i * i_stride, i_stride, j_stride, lines, count, visible, keep, out + i);
}

// A page's keys become float32 [token][dim], and its values [dim / LANES][token][LANES], so that the value product
// walks through adjacent lines of the cache. `values` may be null.
INLINE void widen_page(const Task* task, int first_tile, int tokens, int dtype, float* keys, float* values) {
  const Layout* layout = task->layout;
  const int item_bytes = layout->item_bytes, key_dim = layout->key_dim, value_dim = layout->value_dim;
  for (int token = 0; token < tokens; token++) {
    const char* tile = task_tile(task, first_tile + token / TILE_TOKENS);
    int within = token % TILE_TOKENS;
    const char *key = tile + within * key_dim * item_bytes;
    const char* value = tile + layout->values_offset + within * layout->value_stride;
    const float* scales = item_bytes == 1 ? (const float*)(tile + layout->scales_offset) + 2 * within : (float[]){1, 1};
    float key_scale = scales[0] * widening_factor(dtype), value_scale = scales[1] * widening_factor(dtype);
    for (int dim = 0; dim < key_dim; dim += LANES)
      *(Floats*)(keys + token * key_dim + dim) = widen(key + dim * item_bytes, dtype) * key_scale;
    for (int dim = 0; values && dim < value_dim; dim += LANES)
      *(Floats*)(values + dim * PAGE_TOKENS + token * LANES) = widen(value + dim * item_bytes, dtype) * value_scale;
  }
}

static TARGET void shape_scores(const Task* task, const Panel* panel, int position, int tokens, int seen,
                                Line* scores) {
  const Step* step = task->scene.step;
  for (int token = 0; token < tokens; token++) {
    if (step->softcap)
      for (int n = 0; n < PANEL_VECTORS; n++) scores[token][n] = capped(scores[token][n], step->softcap);
    if (seen == PLAINLY_SEEN && !step->alibi.data) continue;
    float* line = (float*)scores[token];
    if (seen == PLAINLY_SEEN)
      for (int row = 0; row < PANEL_ROWS; row++) line[row] += alibi_bias(&panel->rows[row], position + token);
    else
      for (int row = 0; row < PANEL_ROWS; row++)
        line[row] = biased(task->scene, &panel->rows[row], position + token, line[row]);
  }
}

// Computes a panel's scores for one page, and meanwhile prefetches `bytes` bytes from `coming`.
INLINE void score_page(const Task* task, const Panel* panel, int position, int tokens, int seen, const float* keys,
                       const char* coming, int bytes, Line* scores) {
  const int key_dim = task->layout->key_dim, share = bytes / (PAGE_TOKENS / LANES);
  for (int token = 0; token < tokens; token += LANES) {
    for (int offset = 0; offset < share; offset += 64, coming += 64) __builtin_prefetch(coming, 0, 2);
    multiply(keys + token * key_dim, key_dim, 1, panel->queries, key_dim, NULL, NULL, scores + token);
  }
  if (seen != PLAINLY_SEEN || task->scene.step->softcap || task->scene.step->alibi.data)
    shape_scores(task, panel, position, tokens, seen, scores);
}

static TARGET void attend_page(const Task* task, Panel* panel, int position, int tokens, int seen, const float* keys,
                               const float* values, const char* coming, int bytes) {
  Line scores[PAGE_TOKENS], visible[PAGE_TOKENS], decay;
  score_page(task, panel, position, tokens, seen, keys, coming, bytes, scores);
  for (int token = 0; seen == PARTLY_SEEN && token < tokens; token++)
    for (int row = 0; row < PANEL_ROWS; row++) {
      int sees =
          ((float*)scores[token])[row] != -INFINITY || is_visible(task->scene, &panel->rows[row], position + token);
      ((float*)visible[token])[row] = float_from(-sees);
    }
  UNROLL for (int n = 0; n < PANEL_VECTORS; n++) {
    Floats max = panel->max[n], sum = splat(0);
    for (int token = 0; token < tokens; token++) max = maximum(scores[token][n], max);
    for (int token = 0; token < tokens; token++) sum += scores[token][n] = exponential(scores[token][n] - max);
    decay[n] = exponential(panel->max[n] - max);
    panel->max[n] = max, panel->denominator[n] = multiply_add(panel->denominator[n], decay[n], sum);
  }
  for (int dim = 0; dim < task->layout->value_dim; dim += LANES) {
    const float* columns = values + dim * PAGE_TOKENS;
    if (seen == PARTLY_SEEN) multiply(columns, 1, LANES, scores, tokens, visible, decay, panel->numerator + dim);
    else multiply(columns, 1, LANES, scores, tokens, NULL, decay, panel->numerator + dim);
  }
}

static TARGET void start_panel(const Task* task, int first_row, Line* memory, Panel* panel) {
  const Layout* layout = task->layout;
  panel->queries = memory, panel->numerator = memory + layout->key_dim;
  panel->reach = task_reach(task, first_row, PANEL_ROWS);
  for (int row = 0; row < PANEL_ROWS; row++) {
    panel->rows[row] = task_row(task, first_row + row);
    load_query(task, &panel->rows[row], (float*)panel->queries + row, PANEL_ROWS);
  }
  for (int n = 0; n < PANEL_VECTORS; n++) {
    panel->max[n] = splat(LOWEST), panel->denominator[n] = splat(0);
    for (int dim = 0; dim < layout->key_dim; dim++) panel->queries[dim][n] *= task->scene.step->scale;
  }
  memset(panel->numerator, 0, sizeof(Line) * layout->value_dim);
}

// Sets up the task's panels, and returns their number. The workspace begins with room for a page's keys and values.
static TARGET int start_panels(const Task* task, float* workspace, Panel* panels) {
  const int count = (task->rows + PANEL_ROWS - 1) / PANEL_ROWS, dims = task->layout->key_dim + task->layout->value_dim;
  Line* memory = (Line*)(workspace + PAGE_TOKENS * dims);
  for (int i = 0; i < count; i++) start_panel(task, i * PANEL_ROWS, memory + i * dims, &panels[i]);
  return count;
}

TARGET void NAMED(td_prefill)(const Task* task, int first, int stop, float* workspace, float* states) {
  const Layout* layout = task->layout;
  float *keys = workspace, *values = keys + PAGE_TOKENS * layout->key_dim;
  Panel panels[MOST_PANELS];
  const int count = start_panels(task, workspace, panels), dims = layout->value_dim;

  for (int tile = first; tile < stop; tile += task->page_step * PAGE_TILES) {
    int position = tile_position(task, tile), tokens = smaller(-position, PAGE_TOKENS), widened = 0;
    for (int i = 0; i < count; i++) {
      int seen = how_seen(task->scene, &panels[i].reach, position, tokens);
      if (seen == HIDDEN) continue;
      if (!widened++) FOR_DTYPE(layout->dtype, widen_page(task, tile, tokens, DTYPE, keys, values));
      int coming = tile + task->page_step * PAGE_TILES + i;  // Panel i prefetches tile i of the next page.
      int bytes = i < PAGE_TILES && coming < stop && !task->scene.masking->blocks.data ? layout->tile_bytes : 0;
      attend_page(task, &panels[i], position, smaller(tokens, panels[i].reach.below - position), seen, keys, values,
                  bytes ? task_tile(task, coming) : NULL, bytes);
    }
  }

  for (int row = 0; row < task->rows; row++, states += state_width(layout)) {
    const Panel* panel = &panels[row / PANEL_ROWS];
    for (int dim = 0; dim < dims; dim++) states[dim] = ((float*)panel->numerator[dim])[row % PANEL_ROWS];
    states[dims + STATE_MAX] = ((float*)panel->max)[row % PANEL_ROWS];
    states[dims + STATE_DENOMINATOR] = ((float*)panel->denominator)[row % PANEL_ROWS];
  }
}
