// The kernels of a model's fused step. They compute what product.cu, head_norm.cu and route.cu do on a GPU.
#include "product.h"

#include <string.h>

#include "tiles.h"

#define JOBS_PER_THREAD 4  // Each job starts without prefetched weights, so they are few.

enum { PLAIN, QKV, GATED, RESIDUAL };

typedef struct {
  int expert;
  float weight;
} Route;

typedef struct {
  const char *weights[3], *biases[3];  // QKV has three matrices, GATED has two, and the others one.
  const char *x, *gain, *residual;
  const float* rotations;  // [token][half of a head][cosine, sine]
  const Route* routes;
  char* y;
  int rows[3], x_stride, y_stride, y_dtype, as_states;
  float epsilon;
} Operands;

typedef struct {
  int kind, dtype, columns, batch, norm, head_dim, top_k;
} ProductShape;

static unsigned short to_bfloat16(float x) {
  return x != x ? 0x7fc0 : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
}

static unsigned short to_float16(float x) {
  unsigned sign = bits_of(x) >> 16 & 0x8000, magnitude = magnitude_bits(x);
  if (magnitude >= bits_of(65520)) return sign | (x != x ? 0x7e00 : 0x7c00);
  if (magnitude < bits_of(0x1p-14f)) return sign | (unsigned)rintf(fabsf(x) * 0x1p24f);  // subnormal
  return sign | (((magnitude + 0xfff + (magnitude >> 13 & 1)) >> 13) - (112u << 10));
}

static void store_numbers(char* target, long first, const float* numbers, int count, int dtype) {
  if (dtype == FLOAT32) memcpy((float*)target + first, numbers, count * sizeof(float));
  for (int i = 0; dtype == BFLOAT16 && i < count; i++) ((unsigned short*)target)[first + i] = to_bfloat16(numbers[i]);
  for (int i = 0; dtype == FLOAT16 && i < count; i++) ((unsigned short*)target)[first + i] = to_float16(numbers[i]);
}

static void add_numbers(float* numbers, const char* source, long first, int count, int dtype) {
  for (int i = 0; i < count; i++) numbers[i] += load_item(source, first + i, dtype);
}

static void normalize(float* x, int count, const char* gain, int dtype, float epsilon) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int i = 0; i < count; i++) squares += x[i] * x[i];
  float scale = 1 / sqrtf(squares / count + epsilon);
  for (int i = 0; i < count; i++) x[i] *= scale * load_item(gain, i, dtype);
}

static void rotate(float* head, int head_dim, const float* rotations) {
  for (int dim = 0, half = head_dim / 2; dim < half; dim++) {
    float first = head[dim], second = head[dim + half], cosine = rotations[2 * dim], sine = rotations[2 * dim + 1];
    head[dim] = first * cosine - second * sine, head[dim + half] = second * cosine + first * sine;
  }
}

// Applies the steps after the product to the sums of one token, or for the experts' GATED to those of one route.
static void finish(const ProductShape* shape, const Operands* given, int token, float* sums) {
  const int *rows = given->rows, width = rows[0] + rows[1] + rows[2], dtype = shape->dtype;
  for (int matrix = 0, first = 0; matrix < 3; first += rows[matrix++])
    if (given->biases[matrix]) add_numbers(sums + first, given->biases[matrix], 0, rows[matrix], dtype);
  for (int first = 0; given->rotations && first < rows[0] + rows[1]; first += shape->head_dim)
    rotate(sums + first, shape->head_dim, given->rotations + token * shape->head_dim);
  for (int i = 0; shape->kind == GATED && i < rows[0]; i++)
    sums[i] *= sums[rows[0] + i] / (1 + expf(-sums[i])) * (shape->top_k ? given->routes[token].weight : 1);
  for (int route = 1; shape->kind == RESIDUAL && route < shape->top_k; route++)
    add_numbers(sums, (const char*)sums, (long)route * width, width, FLOAT32);
  if (given->residual) add_numbers(sums, given->residual, (long)token * width, width, dtype);
  store_numbers(given->y, (long)token * given->y_stride, sums, shape->kind == GATED ? rows[0] : width, given->y_dtype);
}

// With experts, each of a token's routes is a product of its own. Returns 0, or -1 when out of memory.
int td_product(const ProductShape* shape, const Operands* given, int instruction_set, int threads) {
  const int *rows = given->rows, width = rows[0] + rows[1] + rows[2], dtype = shape->dtype;
  const int routes = shape->top_k ?: 1, joined = shape->kind == RESIDUAL ? routes : 1;  // So many make one output.
  const int columns = shape->columns / joined, padded = PADDED_COLUMNS(columns), inputs = shape->batch * joined;
  const long row_bytes = (long)columns * (dtype == FLOAT32 ? 4 : 2);
  float* x = td_scratch((long)inputs * padded + (long)shape->batch * routes * width + 1);
  if (!x) return -1;
  float* sums = x + (long)inputs * padded;
  memset(x, 0, sizeof(float) * inputs * padded);
  for (int input = 0; input < inputs; input++) {
    float* own = x + (long)input * padded;
    add_numbers(own, given->x, (long)(input / joined) * given->x_stride + input % joined * columns, columns, dtype);
    if (shape->norm) normalize(own, columns, given->gain, dtype, given->epsilon);
  }

  Multiply* multiply = FOR_INSTRUCTION_SET(instruction_set, td_multiply);
  const int products = shape->top_k ? shape->batch * routes : 1, tokens = shape->top_k ? 1 : shape->batch;
  const int jobs = (JOBS_PER_THREAD * threads + products - 1) / products;
  const int job_rows = (width / jobs / PRODUCT_ROWS + 1) * PRODUCT_ROWS;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads) if (products * width * row_bytes > 1 << 16)
  for (int product = 0; product < products; product++)
    for (int job = 0; job < jobs; job++)
      for (int matrix = 0, before = 0; matrix < 3; before += rows[matrix++]) {
        int first = larger(job * job_rows - before, 0), stop = smaller((job + 1) * job_rows - before, rows[matrix]);
        if (first >= stop) continue;
        long earlier_rows = shape->top_k ? (long)given->routes[product].expert * width : 0;
        Matrix part = {given->weights[matrix] + (earlier_rows + first) * row_bytes, stop - first, columns, dtype};
        const float* own = x + (long)(product * joined / routes) * padded;
        multiply(&part, own, tokens, sums + (long)product * width + before + first, width);
      }
  for (int output = 0; output < shape->batch * routes / joined; output++)
    finish(shape, given, output, sums + (long)output * joined * width);
  return 0;
}

// Normalises each query and key head, and applies RoPE in place.
void td_head_norm(int dtype, int head_dim, int heads, int tokens, char* qkv, const char* q_gain, const char* k_gain,
                  const float* rotations, int q_heads, int stride, float epsilon) {
  float numbers[head_dim];
  for (int token = 0; token < tokens; token++)
    for (int head = 0; head < heads; head++) {
      long first = (long)token * stride + head * head_dim;
      memset(numbers, 0, sizeof numbers);
      add_numbers(numbers, qkv, first, head_dim, dtype);
      normalize(numbers, head_dim, head < q_heads ? q_gain : k_gain, dtype, epsilon);
      rotate(numbers, head_dim, rotations + token * head_dim);
      store_numbers(qkv, first, numbers, head_dim, dtype);
    }
}

// Chooses each token's experts, and weighs them by the softmax of the router's logits, which it overwrites.
void td_route(int tokens, int experts, int top_k, float* logits, Route* routes, int among_chosen) {
  for (int token = 0; token < tokens; token++, logits += experts, routes += top_k) {
    float largest = minus_infinity(), all = 0, chosen = 0;
    for (int expert = 0; expert < experts; expert++) largest = fmaxf(largest, logits[expert]);
    for (int expert = 0; expert < experts; expert++) all += expf(logits[expert] - largest);
    for (int place = 0; place < top_k; place++) {
      int best = 0;
      for (int expert = 1; expert < experts; expert++)
        if (logits[expert] > logits[best]) best = expert;
      routes[place] = (Route){best, expf(logits[best] - largest)};
      chosen += routes[place].weight, logits[best] = minus_infinity();
    }
    // A NaN among the logits must show.
    for (int place = 0; place < top_k; place++) routes[place].weight /= among_chosen && all == all ? chosen : all;
  }
}
