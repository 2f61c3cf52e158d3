#include "state.h"

#include <string.h>

#include "../formats.h"

void td_clear(float* states, int rows, int width, unsigned signature) {
  memset(states, 0, sizeof(float) * rows * width);
  for (int row = 0; row < rows; row++) {
    float* trailer = states + (row + 1L) * width - STATE_TRAILER;
    trailer[STATE_MAX] = LOWEST;
    trailer[STATE_SIGNATURE] = float_from(signature);
  }
}

// The exponential is computed in double and then rounded, so that C libraries whose last bit differs still agree.
static float weight(float max, float merged_max) { return max == merged_max ? 1 : exp((double)max - merged_max); }

int td_merge(float* out, const float* a, const float* b, int rows, int width) {
  int dims = width - STATE_TRAILER;
  for (int row = 0; row < rows; row++, out += width, a += width, b += width) {
    if (bits_of(a[dims + STATE_SIGNATURE]) != bits_of(b[dims + STATE_SIGNATURE])) return COMBINE_MISMATCH;
    float max = fmaxf(a[dims + STATE_MAX], b[dims + STATE_MAX]);
    float a_weight = weight(a[dims + STATE_MAX], max), b_weight = weight(b[dims + STATE_MAX], max);
#pragma omp simd
    for (int dim = 0; dim < dims; dim++) out[dim] = a[dim] * a_weight + b[dim] * b_weight;
    out[dims + STATE_DENOMINATOR] = a[dims + STATE_DENOMINATOR] * a_weight + b[dims + STATE_DENOMINATOR] * b_weight;
    out[dims + STATE_MAX] = max;
    out[dims + STATE_SIGNATURE] = a[dims + STATE_SIGNATURE];
  }
  return COMBINE_OK;
}

void td_add_sink(float* state, int width, float logit) {
  float* trailer = state + width - STATE_TRAILER;
  float max = fmaxf(trailer[STATE_MAX], logit), decay = weight(trailer[STATE_MAX], max);
  for (int dim = 0; dim < width - STATE_TRAILER; dim++) state[dim] *= decay;
  trailer[STATE_MAX] = max, trailer[STATE_DENOMINATOR] = trailer[STATE_DENOMINATOR] * decay + weight(logit, max);
}

void td_finish(const float* states, int rows, int width, const Output* output, int threads) {
#pragma omp parallel for num_threads(threads) if (rows > 512)
  for (long row = 0; row < rows; row++) {
    const float *state = states + row * width, *trailer = state + width - STATE_TRAILER;
    float *out = (float*)output->data + row * output->value_dim, denominator = trailer[STATE_DENOMINATOR];
    if (denominator == 0) memset(out, 0, sizeof(float) * output->value_dim);
    else for (int dim = 0; dim < output->value_dim; dim++) out[dim] = state[dim] / denominator;
    if (output->lse) output->lse[row] = trailer[STATE_MAX] + log(denominator);
  }
}
