// What a segment's query rows may see, and what becomes of their scores.
#pragma once
#include "cache.cuh"

// In shared memory.
template <int PADDED_ROWS>
struct QueryRows {
  Row rows[PADDED_ROWS];
  float scale[PADDED_ROWS];  // turns a dot product into a score
  float sink[PADDED_ROWS];
  int target[PADDED_ROWS];  // its row of the result
};

// cap * tanh(score / cap). The hardware's tanh is too coarse. Near zero, where the quotient would cancel, a series
// takes over.
DEVICE float capped(const Step& step, float score) {
  if (!SOFTCAP) return score;
  float x = score * __fdividef(1, step.softcap), square = x * x;
  float near = score * (1 + square * (-1.0f / 3 + square * (2.0f / 15)));
  return square < 0.01f ? near : step.softcap - __fdividef(2 * step.softcap, two_to(x * (2 * LOG2_E)) + 1);
}

// A tile on its way through a warp.
struct KeyTile {
  const char* address;
  Scene scene;
  int position;  // of its first token, from the sequence's end
  bool unmasked;

  DEVICE bool is_stale(int token) const { return position + token >= 0; }
  DEVICE float stored_scale(int token, bool of_value) const {
    return QUANTIZED ? ((const float*)(address + SCALES_OFFSET))[2 * token + of_value] : 1;
  }

  // For a scaled dot product. Callers branch on `unmasked` once, outside their loops.
  template <bool UNMASKED>
  DEVICE float score(const Row& row, int token, float product) const {
    float score = capped(*scene.step, product);
    if (!UNMASKED) return biased(scene, &row, position + token, score);
    return ALIBI ? score + alibi_bias(&row, position + token) : score;
  }
};
