// Implements the masks and score biases of every attention variant. It compiles as C and as CUDA.
//
// Positions here count back from the sequence's end. Its last token is at -1, and slots from 0 on hold stale bytes.
#pragma once
#include "formats.h"

// A CUDA kernel is compiled for the variants that it needs. The C kernels branch at run time.
#ifdef __CUDACC__
#define USES(variant, given) (variant && (given))
#else
#define USES(variant, given) (given)
#endif

#define FAR_BACK (-0x7fffffff)

// Holds everything that the attention variants need to know about one sequence.
typedef struct {
  const Step* step;
  const Work* work;
  const Masking* masking;
  int length;  // It includes the step's new tokens.
} Scene;

// One query token of one head.
typedef struct {
  int below;  // The query sees the positions below this.
  int place;  // The sliding window and ALiBi use this as the query's position.
  float slope;
  int token, head;
} Row;

// Bounds the keys that a range of consecutive query tokens can see.
typedef struct {
  int from, below;              // No key outside this range is visible.
  int plain_from, plain_below;  // Inside this range, only `blocks` can hide a key.
  int first_token, last_token;
} Reach;

enum { HIDDEN = 0, PARTLY_SEEN, PLAINLY_SEEN };

SHARED_CODE int smaller(int a, int b) { return a < b ? a : b; }
SHARED_CODE int larger(int a, int b) { return a > b ? a : b; }
SHARED_CODE float vector_number(const Vector* vector, int index) {
  return load_number(vector->data + (long long)index * vector->stride, vector->dtype);
}

SHARED_CODE int call_tokens(Scene scene) {
  return scene.masking->earlier_tokens + scene.work->query_tokens + scene.work->later_tokens;
}

SHARED_CODE int token_position(Scene scene, int token) {
  return token - scene.work->query_tokens - scene.work->later_tokens;
}

// A draft token's position follows from its depth. Depths on a GPU are unchecked, so they are clamped.
SHARED_CODE int place_of(Scene scene, int position) {
  const Vector* depths = &scene.masking->depths;
  if (!USES(DEPTHS, depths->data && position >= -call_tokens(scene) && position < 0)) return position;
  int tokens = call_tokens(scene);
  int depth = *(const int*)(depths->data + (long long)(tokens + position) * depths->stride);
  return larger(smaller(depth, tokens - 1), 0) - tokens;
}

SHARED_CODE Row row_for(Scene scene, int token, int head) {
  int position = token_position(scene, token);
  float slope = USES(ALIBI, scene.step->alibi.data) ? vector_number(&scene.step->alibi, head) : 0;
  Row row = {scene.step->causal ? position + 1 : 0, place_of(scene, position), slope, token, head};
  return row;
}

SHARED_CODE Reach reach_of(Scene scene, int first_token, int last_token) {
  int first = token_position(scene, first_token), last = token_position(scene, last_token);
  int causal = scene.step->causal, window = scene.step->window;
  Reach reach = {FAR_BACK, causal ? last + 1 : 0, FAR_BACK, causal ? first + 1 : 0, first_token, last_token};
  if (USES(DEPTHS, scene.masking->depths.data)) {
    first = -call_tokens(scene), last = -1;
    reach.plain_below = smaller(reach.plain_below, first);
  }
  if (USES(WINDOW, window)) reach.from = first - window + 1, reach.plain_from = last - window + 1;
  if (USES(MASK, scene.masking->mask.data)) reach.plain_below = smaller(reach.plain_below, -scene.masking->mask_keys);
  return reach;
}

SHARED_CODE int query_block(Scene scene, int token) {
  int size = scene.masking->block_size;
  return (unsigned)(scene.masking->earlier_tokens % size + token) / size;
}

SHARED_CODE int key_block(Scene scene, int position) {
  return (unsigned)(scene.length + position) / scene.masking->block_size;
}

SHARED_CODE int block_is_seen(Scene scene, int row, int column) {
  return row_of(&scene.masking->blocks, row, 0)[column * scene.masking->blocks.dim_stride];
}

// Returns whether the `count` keys from `position` on are HIDDEN, PARTLY_SEEN or PLAINLY_SEEN (need no mask).
SHARED_CODE int how_seen(Scene scene, const Reach* reach, int position, int count) {
  if (position >= reach->below || position + count <= reach->from) return HIDDEN;
  int plain = position >= reach->plain_from && position + count <= reach->plain_below, seen = 1;
  if (USES(BLOCKS, scene.masking->blocks.data)) {
    int first_column = key_block(scene, position), last_column = key_block(scene, smaller(position + count, 0) - 1);
    seen = 0;
    for (int row = query_block(scene, reach->first_token); row <= query_block(scene, reach->last_token); row++)
      for (int column = first_column; column <= last_column; column++) {
        if (block_is_seen(scene, row, column)) seen = 1;
        else plain = 0;
      }
  }
  return !seen ? HIDDEN : plain ? PLAINLY_SEEN : PARTLY_SEEN;
}

SHARED_CODE float alibi_bias(const Row* row, int place) { return -row->slope * fabsf((float)(row->place - place)); }

// Adds the biases to a soft-capped score, or returns -inf if the key is masked. A PLAINLY_SEEN key gets only ALiBi.
SHARED_CODE float biased(Scene scene, const Row* row, int position, float score) {
  const Masking* masking = scene.masking;
  if (position >= row->below) return minus_infinity();
  int place = place_of(scene, position);
  if (USES(WINDOW, scene.step->window) && place <= row->place - scene.step->window) return minus_infinity();
  if (USES(BLOCKS, masking->blocks.data) &&
      !block_is_seen(scene, query_block(scene, row->token), key_block(scene, position)))
    return minus_infinity();
  if (USES(ALIBI, scene.step->alibi.data)) score += alibi_bias(row, place);
  if (!USES(MASK, masking->mask.data && position >= -masking->mask_keys)) return score;
  const char* entry =
      row_of(&masking->mask, row->token, row->head) + (masking->mask_keys + position) * masking->mask.dim_stride;
  if (masking->mask.dtype == BOOL) return *entry ? score : minus_infinity();
  float bias = load_number(entry, masking->mask.dtype);
  return bias == minus_infinity() ? bias : score + bias;  // Adding -inf would not hide a score of NaN or +inf.
}

// A hidden key has weight zero, but zero times an infinite or NaN value is NaN. So in a masked tile, every kernel asks
// this before it lets such a value reach a row.
SHARED_CODE int is_visible(Scene scene, const Row* row, int position) {
  return biased(scene, row, position, 0) != minus_infinity();
}

// Counts how many of the first `pages` local pages begin before `position`, which counts from the sequence's start.
SHARED_CODE int pages_before(const int* positions, int pages, int position) {
  if (!pages || position <= 0) return 0;
  // Pages are at least PAGE_TOKENS apart, which often makes the binary search unnecessary.
  int last = positions[pages - 1], high = pages - 1;
  if (last < position) return pages;
  int low = larger(high - (last - position) / PAGE_TOKENS, 0);
  if (positions[low] >= position) return low;
  while (low < high) {
    int middle = (low + high) / 2;
    if (positions[middle] < position) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Returns the first local page that holds a key inside the window. Earlier pages may have been dropped.
SHARED_CODE int first_page_within(Scene scene, const Reach* reach, const int* positions, int pages) {
  if (!USES(WINDOW, scene.step->window) || reach->from <= -scene.length) return 0;
  return pages_before(positions, pages, scene.length + reach->from - PAGE_TOKENS + 1);
}
