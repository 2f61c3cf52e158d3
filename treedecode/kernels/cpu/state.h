// Attention states on the host: (max, denominator, numerator) per row of `width` floats. See docs/algorithm.md.
#pragma once
#include "../abi.h"

void td_clear(float* states, int rows, int width, unsigned signature);

// Merges `a` and `b` into `out`, which may alias either. Returns COMBINE_MISMATCH if their signatures differ.
int td_merge(float* out, const float* a, const float* b, int rows, int width);

// Merges an attention sink, which is a key whose value is zero, into one row.
void td_add_sink(float* state, int width, float logit);

// Writes float32 rows of numerator / denominator, and their log-sum-exp.
void td_finish(const float* states, int rows, int width, const Output* output, int threads);
