// The fused attention loop for a few query rows, which is bound by memory bandwidth.
//
// Scores are laid out [token][row], so that every step of the softmax is elementwise.

#define SCORE_TOKENS (LANES / ROW_GROUP)  // tokens in one vector of scores
#define SCORE_VECTORS (TILE_TOKENS / SCORE_TOKENS)
#define VALUE_VECTORS (LANES == 16 ? 4 : 2)  // This many accumulators per row take half of the registers.

typedef struct {
  Floats max;          // Lane i belongs to row i % ROW_GROUP.
  Floats denominator;  // It has the same lanes, which must still be summed for each row.
  Floats slope;
  Ints distance;  // This is each lane's query-to-key distance if the vector's first token is at position 0.
  float *queries, *numerator;  // [row][dim]
  Reach reach;
  Row rows[ROW_GROUP];
} Running;

INLINE int bytes_of(int dtype) { return dtype == FLOAT32 ? 4 : dtype == FLOAT16 || dtype == BFLOAT16 ? 2 : 1; }

// The tiles of the next page.
typedef struct {
  const char* tiles[PAGE_TILES];
  long requested;  // This counts the bytes of each tile.
  int owed;        // So many more bytes of this page have been read than were requested of that one.
} Ahead;

// One core cannot keep memory busy with one stream of reads, so it requests a line from each tile of the next page.
// The requests are spread evenly through the arithmetic on this page, which has just read `bytes`.
INLINE void prefetch(Ahead* ahead, int bytes) {
  if (!ahead || (ahead->owed += bytes) < 64 * PAGE_TILES) return;
  UNROLL for (int i = 0; i < PAGE_TILES; i++) __builtin_prefetch(ahead->tiles[i] + ahead->requested, 0, 2);
  ahead->requested += 64, ahead->owed -= 64 * PAGE_TILES;
}

INLINE void score_tile(const char* keys, const float* queries, int dims, int dtype, int item_bytes,
                       Ahead* ahead, Floats* scores) {
  for (int vector = 0; vector < SCORE_VECTORS; vector++, keys += SCORE_TOKENS * dims * item_bytes) {
    Floats sums[LANES];
    UNROLL for (int i = 0; i < LANES; i++) sums[i] = splat(0);
    for (int dim = 0; dim < dims; dim += LANES) {
      prefetch(ahead, SCORE_TOKENS * LANES * item_bytes);
      UNROLL for (int token = 0; token < SCORE_TOKENS; token++) {
        Floats key = widen(keys + (token * dims + dim) * item_bytes, dtype);
        UNROLL for (int row = 0; row < ROW_GROUP; row++) {
          Floats* sum = &sums[token * ROW_GROUP + row];
          *sum = multiply_add(key, *(const Floats*)(queries + row * dims + dim), *sum);
        }
      }
    }
    scores[vector] = sum_each(sums);
  }
}

static TARGET void raise_max(Running* running, Floats tile_max, int dims) {
  for (int row = 0; row < ROW_GROUP; row++) {
    float max = running->max[row];
    for (int lane = row; lane < LANES; lane += ROW_GROUP) max = fmaxf(max, tile_max[lane]);
    if (max == running->max[row]) continue;
    float decay = expf(running->max[row] - max);
    for (int lane = row; lane < LANES; lane += ROW_GROUP) {
      running->max[lane] = max;
      running->denominator[lane] *= decay;
    }
    for (int dim = 0; dim < dims; dim++) running->numerator[row * dims + dim] *= decay;
  }
}

// Turns scores into weights relative to the running maximum.
INLINE void soften(Floats* scores, Running* running, int dims) {
  Floats tile_max = running->max, sum = splat(0);
  UNROLL for (int i = 0; i < SCORE_VECTORS; i++) tile_max = maximum(scores[i], tile_max);
  if (memcmp(&tile_max, &running->max, sizeof tile_max)) raise_max(running, tile_max, dims);
  UNROLL for (int i = 0; i < SCORE_VECTORS; i++) sum += scores[i] = exponential(scores[i] - running->max);
  running->denominator += sum;
}

// Accumulates the weighted values for `vectors` vectors of dims, starting at `dim`. If `visible` is not null, it has
// the layout of the weights, and selects which of them to use.
INLINE void weigh_values(const char* values, const float* weights, const char* visible, int tokens, int dim,
                         int vectors, int dims, int stride, int dtype, Ahead* ahead, Running* running) {
  const int item_bytes = bytes_of(dtype);
  Floats sums[ROW_GROUP][VALUE_VECTORS] = {0};
  for (int token = 0; token < tokens; token++) {
    prefetch(ahead, vectors * LANES * item_bytes);
    UNROLL for (int i = 0; i < vectors; i++) {
      Floats value = widen(values + token * stride + (dim + i * LANES) * item_bytes, dtype);
      UNROLL for (int row = 0; row < ROW_GROUP; row++)
        if (!visible || visible[token * ROW_GROUP + row])
          sums[row][i] = multiply_add(value, splat(weights[token * ROW_GROUP + row]), sums[row][i]);
    }
  }
  UNROLL for (int row = 0; row < ROW_GROUP; row++)
    UNROLL for (int i = 0; i < vectors; i++)
      *(Floats*)&running->numerator[row * dims + dim + i * LANES] += sums[row][i];
}

// `scales` interleaves each token's key scale and value scale.
INLINE void apply_scales(float* scores, const float* scales, int dtype) {
  float widened = widening_factor(dtype);
  UNROLL for (int token = 0; token < TILE_TOKENS; token++)
    UNROLL for (int row = 0; row < ROW_GROUP; row++) scores[token * ROW_GROUP + row] *= scales[2 * token] * widened;
}

INLINE void shape_tile(const Task* task, const Running* running, int position, int seen, Floats* vectors) {
  const Step* step = task->scene.step;
  float* scores = (float*)vectors;
  UNROLL for (int i = 0; i < SCORE_VECTORS; i++) vectors[i] *= step->scale;
  if (step->softcap)
    UNROLL for (int i = 0; i < SCORE_VECTORS; i++) vectors[i] = capped(vectors[i], step->softcap);
  if (seen == PARTLY_SEEN) {
    for (int i = 0; i < TILE_TOKENS * ROW_GROUP; i++)
      scores[i] = biased(task->scene, &running->rows[i % ROW_GROUP], position + i / ROW_GROUP, scores[i]);
  } else if (step->alibi.data) {
    UNROLL for (int i = 0; i < SCORE_VECTORS; i++) {
      Ints distance = running->distance - (position + i * SCORE_TOKENS);
      vectors[i] -= running->slope * magnitude(to_floats(distance));
    }
  }
}

// Computes a tile's scaled scores, with every attention variant applied.
INLINE void shaped_scores(const Task* task, const char* tile, int position, int seen, Ahead* ahead, int dtype,
                          const Running* running, Floats* vectors) {
  score_tile(tile, running->queries, task->layout->key_dim, dtype, bytes_of(dtype), ahead, vectors);
  if (bytes_of(dtype) == 1) apply_scales((float*)vectors, (const float*)(tile + task->layout->scales_offset), dtype);
  shape_tile(task, running, position, seen, vectors);
}

INLINE void attend_tile(const Task* task, const char* tile, int position, int seen, Ahead* ahead, int dtype,
                        Running* running) {
  const Layout* layout = task->layout;
  const float* scales = (const float*)(tile + layout->scales_offset);
  const int item_bytes = bytes_of(dtype), dims = layout->value_dim, stride = layout->value_stride;
  Floats vectors[SCORE_VECTORS];
  float* scores = (float*)vectors;

  shaped_scores(task, tile, position, seen, ahead, dtype, running, vectors);
  char flags[TILE_TOKENS * ROW_GROUP];
  const char* visible = seen == PARTLY_SEEN ? flags : NULL;
  for (int i = 0; visible && i < TILE_TOKENS * ROW_GROUP; i++)
    flags[i] =
        scores[i] != -INFINITY || is_visible(task->scene, &running->rows[i % ROW_GROUP], position + i / ROW_GROUP);
  soften(vectors, running, dims);
  if (item_bytes == 1) apply_scales(scores, scales + 1, dtype);

  const char* values = tile + layout->values_offset;
  int tokens = smaller(-position, TILE_TOKENS), dim = 0;
  if (values == tile) ahead->owed = INT_MIN;  // The keys have prefetched a whole tile's worth.
  for (; dim + VALUE_VECTORS * LANES <= dims; dim += VALUE_VECTORS * LANES)
    weigh_values(values, scores, visible, tokens, dim, VALUE_VECTORS, dims, stride, dtype, ahead, running);
  for (; dim < dims; dim += LANES)
    weigh_values(values, scores, visible, tokens, dim, 1, dims, stride, dtype, ahead, running);
  if (item_bytes == 1) prefetch(ahead, 64 * PAGE_TILES);  // This covers the scales.
}

INLINE int next_seen(const Task* task, const Reach* reach, int tile, int stop) {
  while (tile < stop && how_seen(task->scene, reach, tile_position(task, tile), TILE_TOKENS) == HIDDEN)
    tile = tile_after(task, tile);
  return tile;
}

// Aims at the next page that has a visible tile. Without one it aims at this page, which costs nothing.
INLINE void look_ahead(const Task* task, const Reach* reach, int tile, int stop, Ahead* ahead) {
  int following = next_seen(task, reach, tile_after(task, tile | (PAGE_TILES - 1)), stop);
  int first = (following < stop ? following : tile) / PAGE_TILES * PAGE_TILES;
  ahead->requested = 0;
  for (int i = 0; i < PAGE_TILES; i++) ahead->tiles[i] = task_tile(task, first + i);
}

INLINE void attend_tiles(const Task* task, int first, int stop, int dtype, Running* running) {
  const Reach reach = task_reach(task, 0, task->rows);
  Ahead ahead = {0};
  for (int index = next_seen(task, &reach, first, stop), page = -1; index < stop;
       index = next_seen(task, &reach, tile_after(task, index), stop)) {
    if (page != index / PAGE_TILES) page = index / PAGE_TILES, look_ahead(task, &reach, index, stop, &ahead);
    const char* tile = task_tile(task, index);
    int position = tile_position(task, index);
    ahead.owed = 0;
    for (int group = 0; group * ROW_GROUP < task->rows; group++) {
      int seen = how_seen(task->scene, &running[group].reach, position, TILE_TOKENS);
      if (group) ahead.owed = INT_MIN;  // Only the first group prefetches.
      // Each call is compiled for its constant, so unmasked tiles pay nothing for masking.
      if (seen == PLAINLY_SEEN) attend_tile(task, tile, position, PLAINLY_SEEN, &ahead, dtype, &running[group]);
      else if (seen == PARTLY_SEEN) attend_tile(task, tile, position, PARTLY_SEEN, &ahead, dtype, &running[group]);
    }
  }
}

static TARGET void start_group(const Task* task, int first_row, float* memory, Running* running) {
  const Layout* layout = task->layout;
  *running = (Running){.max = splat(LOWEST), .queries = memory, .numerator = memory + ROW_GROUP * layout->key_dim,
                       .reach = task_reach(task, first_row, ROW_GROUP)};
  memset(running->numerator, 0, sizeof(float) * ROW_GROUP * layout->value_dim);
  for (int row = 0; row < ROW_GROUP; row++) {
    running->rows[row] = task_row(task, first_row + row);
    load_query(task, &running->rows[row], running->queries + row * layout->key_dim, 1);
  }
  for (int lane = 0; lane < LANES; lane++) {
    const Row* row = &running->rows[lane % ROW_GROUP];
    running->slope[lane] = row->slope, running->distance[lane] = row->place - lane / ROW_GROUP;
  }
}

TARGET void NAMED(td_decode)(const Task* task, int first, int stop, float* workspace, float* states) {
  const int dims = task->layout->value_dim;
  Running running[DECODE_ROWS / ROW_GROUP];
  for (int row = 0; row < task->rows; row += ROW_GROUP)
    start_group(task, row, workspace + row * (task->layout->key_dim + dims), &running[row / ROW_GROUP]);
  FOR_DTYPE(task->layout->dtype, attend_tiles(task, first, stop, DTYPE, running));

  for (int row = 0; row < task->rows; row++, states += state_width(task->layout)) {
    const Running* group = &running[row / ROW_GROUP];
    memcpy(states, group->numerator + row % ROW_GROUP * dims, dims * sizeof(float));
    states[dims + STATE_MAX] = group->max[row % ROW_GROUP];
    for (int lane = row % ROW_GROUP; lane < LANES; lane += ROW_GROUP)
      states[dims + STATE_DENOMINATOR] += group->denominator[lane];
  }
}
