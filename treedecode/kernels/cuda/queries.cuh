// Applies the masks, the soft cap and the biases to the scores of a segment's query rows.
#pragma once
#include "cache.cuh"

// This lives in shared memory.
template <int PADDED_ROWS>
struct QueryRows {
  Row rows[PADDED_ROWS];
  float scale[PADDED_ROWS];  // It turns a dot product into a score.
  float sink[PADDED_ROWS];
  int target[PADDED_ROWS];  // This is the row's index in the result.
};

// Returns cap * tanh(score / cap). The hardware's tanh is too coarse. Near zero it uses a series, because the quotient
// would suffer cancellation.
DEVICE float capped(const Step& step, float score) {
  if (!SOFTCAP) return score;
  float x = score * __fdividef(1, step.softcap), square = x * x;
  float near = score * (1 + square * (-1.0f / 3 + square * (2.0f / 15)));
  return square < 0.01f ? near : step.softcap - __fdividef(2 * step.softcap, two_to(x * (2 * LOG2_E)) + 1);
}

// Describes the tile that a warp is processing.
struct KeyTile {
  const char* address;
  Scene scene;
  int position;  // This is its first token's position, relative to the sequence's end.
  bool unmasked;

  DEVICE bool is_stale(int token) const { return position + token >= 0; }
  DEVICE float stored_scale(int token, bool of_value) const {
    return QUANTIZED ? ((const float*)(address + SCALES_OFFSET))[2 * token + of_value] : 1;
  }

  // Turns a scaled dot product into a score. Callers branch on `unmasked` once, outside their loops.
  template <bool UNMASKED>
  DEVICE float score(const Row& row, int token, float product) const {
    float score = capped(*scene.step, product);
    if (!UNMASKED) return biased(scene, &row, position + token, score);
    return ALIBI ? score + alibi_bias(&row, position + token) : score;
  }
};
