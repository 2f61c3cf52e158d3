// The fused attention loop, written once over vectors of LANES floats. Before including this, an instruction
// set defines LANES, INLINE, TARGET, ENTRY, Floats, Ints, splat, multiply_add, maximum, widen and sum_each.
//
// Scores are laid out [token][row], so that every step of the softmax is elementwise.

#define SCORE_TOKENS (LANES / ROW_GROUP)  // tokens in one vector of scores
#define SCORE_VECTORS (TILE_TOKENS / SCORE_TOKENS)
#define VALUE_VECTORS (LANES == 16 ? 4 : 2)  // per row in the value product: half of the registers in all
#define UNROLL _Pragma("GCC unroll 16")

typedef struct {
  Floats max;          // lane i belongs to row i % ROW_GROUP
  Floats denominator;  // likewise, still to be summed over a row's lanes
  _Alignas(64) float numerator[ROW_GROUP][MAX_DIM];
} Running;

// exp(x) for x <= 0 or NaN; relative error about 2e-7.
INLINE Floats exponential(Floats x) {
  const float round_to_integer = 12582912.0f;
  Floats shifted = multiply_add(x, splat(1.44269504f), splat(round_to_integer)), n = shifted - round_to_integer;
  Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  Floats series = splat(1.0f / 720);
  const float coefficients[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  UNROLL for (int i = 0; i < 6; i++) series = multiply_add(series, r, splat(coefficients[i]));
  Floats power_of_two = (Floats)((((Ints)shifted + 127) & 0xff) << 23);
  return (Floats)((Ints)(series * power_of_two) & ~(x < -87.0f));
}

// One core cannot keep memory busy on the hardware prefetcher alone, which stops at every 4 KiB boundary.
// Requests for the next tile are spread evenly through the arithmetic on this one.
INLINE void prefetch(const char** next, int bytes) {
  UNROLL for (int offset = 0; offset < bytes; offset += 64) __builtin_prefetch(*next + offset, 0, 2);
  *next += bytes;
}

INLINE void score_tile(const char* keys, const float* queries, int dims, int dtype, int item_bytes,
                       const char** next, Floats* scores) {
  for (int vector = 0; vector < SCORE_VECTORS; vector++, keys += SCORE_TOKENS * dims * item_bytes) {
    Floats sums[LANES];
    UNROLL for (int i = 0; i < LANES; i++) sums[i] = splat(0);
    for (int dim = 0; dim < dims; dim += LANES) {
      prefetch(next, SCORE_TOKENS * LANES * item_bytes);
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
    for (int dim = 0; dim < dims; dim++) running->numerator[row][dim] *= decay;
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

// Adds the weighted values of `vectors` vectors of dims, from `dim` on.
INLINE void weigh_values(const char* values, const float* weights, int tokens, int dim, int vectors, int dims,
                         int dtype, int item_bytes, const char** next, Running* running) {
  Floats sums[ROW_GROUP][VALUE_VECTORS] = {0};
  for (int token = 0; token < tokens; token++) {
    prefetch(next, vectors * LANES * item_bytes);
    UNROLL for (int i = 0; i < vectors; i++) {
      Floats value = widen(values + (token * dims + dim + i * LANES) * item_bytes, dtype);
      UNROLL for (int row = 0; row < ROW_GROUP; row++)
        sums[row][i] = multiply_add(value, splat(weights[token * ROW_GROUP + row]), sums[row][i]);
    }
  }
  UNROLL for (int row = 0; row < ROW_GROUP; row++)
    UNROLL for (int i = 0; i < vectors; i++) *(Floats*)&running->numerator[row][dim + i * LANES] += sums[row][i];
}

// `scales` has a key's and a value's factor for each token, in turn.
INLINE void apply_scales(float* scores, const float* scales, int dtype) {
  float widened = dtype == FLOAT8_E4M3 ? 256 : 1;  // widen() reads an fp8 code as float16 bits
  UNROLL for (int token = 0; token < TILE_TOKENS; token++)
    UNROLL for (int row = 0; row < ROW_GROUP; row++) scores[token * ROW_GROUP + row] *= scales[2 * token] * widened;
}

INLINE void attend_tile(const Task* task, int first_row, const char* tile, int position, const char* next,
                        int dtype, int item_bytes, Running* running) {
  const Layout* layout = task->layout;
  const int* visible = task->visible + first_row;
  const float* scales = (const float*)(tile + layout->scales_offset);
  int dims = layout->value_dim;
  Floats vectors[SCORE_VECTORS];
  float* scores = (float*)vectors;

  score_tile(tile, task->queries + first_row * layout->key_dim, layout->key_dim, dtype, item_bytes, &next, vectors);
  if (item_bytes == 1) apply_scales(scores, scales, dtype);
  UNROLL for (int i = 0; i < SCORE_VECTORS; i++) vectors[i] *= task->step->scale;
  if (position + TILE_TOKENS > visible[0])
    for (int i = 0; i < TILE_TOKENS * ROW_GROUP; i++)
      if (position + i / ROW_GROUP >= visible[i % ROW_GROUP]) scores[i] = -INFINITY;
  soften(vectors, running, dims);
  if (item_bytes == 1) apply_scales(scores, scales + 1, dtype);

  const char* values = tile + layout->values_offset;
  int tokens = task->length - position < TILE_TOKENS ? task->length - position : TILE_TOKENS, dim = 0;
  for (; dim + VALUE_VECTORS * LANES <= dims; dim += VALUE_VECTORS * LANES)
    weigh_values(values, scores, tokens, dim, VALUE_VECTORS, dims, dtype, item_bytes, &next, running);
  for (; dim < dims; dim += LANES)
    weigh_values(values, scores, tokens, dim, 1, dims, dtype, item_bytes, &next, running);
  if (item_bytes == 1) prefetch(&next, 2 * TILE_TOKENS * sizeof(float));
}

INLINE void attend_tiles(const Task* task, int first, int stop, int dtype, int item_bytes, Running* running) {
  const char* next = tile_address(task->step, task->layout, task->shard, task->head, first);
  for (int index = first; index < stop; index++) {
    const char* tile = next;
    if (index + 1 < stop) next = tile_address(task->step, task->layout, task->shard, task->head, index + 1);
    int position = slot_position(task->shard, index * TILE_TOKENS);
    for (int row = 0; row < task->rows; row += ROW_GROUP)
      if (position < task->visible[row + ROW_GROUP - 1])
        attend_tile(task, row, tile, position, row ? tile : next, dtype, item_bytes, &running[row / ROW_GROUP]);
  }
}

TARGET void ENTRY(const Task* task, int first, int stop, float* states) {
  Running running[TASK_ROWS / ROW_GROUP];
  for (int group = 0; group * ROW_GROUP < task->rows; group++) running[group] = (Running){.max = splat(LOWEST)};

  switch (task->layout->dtype) {
    case FLOAT32: attend_tiles(task, first, stop, FLOAT32, 4, running); break;
    case FLOAT16: attend_tiles(task, first, stop, FLOAT16, 2, running); break;
    case BFLOAT16: attend_tiles(task, first, stop, BFLOAT16, 2, running); break;
    case INT8: attend_tiles(task, first, stop, INT8, 1, running); break;
    case FLOAT8_E4M3: attend_tiles(task, first, stop, FLOAT8_E4M3, 1, running); break;
  }

  int dims = task->layout->value_dim;
  for (int row = 0; row < task->rows; row++, states += state_width(task->layout)) {
    const Running* group = &running[row / ROW_GROUP];
    memcpy(states, group->numerator[row % ROW_GROUP], dims * sizeof(float));
    states[dims + STATE_MAX] = group->max[row % ROW_GROUP];
    for (int lane = row % ROW_GROUP; lane < LANES; lane += ROW_GROUP)
      states[dims + STATE_DENOMINATOR] += group->denominator[lane];
  }
}
