// The ladder's first rung: attention as its formula reads, on one thread and with no vector instructions.
#include <math.h>
#include <stdint.h>
#include <string.h>

static float from_bfloat16(uint16_t bits) {
  uint32_t wide = (uint32_t)bits << 16;
  float value;
  memcpy(&value, &wide, sizeof value);
  return value;
}

// q and out are [q_heads, dim], and k and v [kv_heads, tokens, dim]. `scores` has room for `tokens`.
void sequential_attention(const float* restrict q, const uint16_t* k, const uint16_t* v, float* restrict scores,
                          float* restrict out, int tokens, int q_heads, int kv_heads, int dim) {
  for (int head = 0; head < q_heads; head++, q += dim, out += dim) {
    size_t first = (size_t)(head / (q_heads / kv_heads)) * tokens;
    float largest = -INFINITY, denominator = 0, scale = 1 / sqrtf(dim);
    for (int token = 0; token < tokens; token++) {
      float product = 0;
      for (int i = 0; i < dim; i++) product += q[i] * from_bfloat16(k[(first + token) * dim + i]);
      scores[token] = product * scale;
      if (scores[token] > largest) largest = scores[token];
    }
    memset(out, 0, dim * sizeof *out);
    for (int token = 0; token < tokens; token++) {
      float weight = expf(scores[token] - largest);
      denominator += weight;
      for (int i = 0; i < dim; i++) out[i] += weight * from_bfloat16(v[(first + token) * dim + i]);
    }
    for (int i = 0; i < dim; i++) out[i] /= denominator;
  }
}
