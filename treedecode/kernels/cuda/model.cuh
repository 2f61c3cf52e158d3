// What the kernels of a model's fused step share. They are compiled for the model's DTYPE and HEAD_DIM.
#pragma once
#include "device.cuh"

constexpr int ITEM_BYTES = DTYPE == FLOAT32 ? 4 : 2, ITEMS = 16 / ITEM_BYTES, HALF_HEAD = HEAD_DIM / 2;

// One of the experts that a token is sent to.
struct Route {
  int expert;
  float weight;
};

DEVICE float item(const uint4& vector, int i) {
  unsigned word = ((const unsigned*)&vector)[i * ITEM_BYTES / 4];
  if (DTYPE == FLOAT32) return float_from(word);
  if (DTYPE == BFLOAT16) return float_from(i % 2 ? word & 0xffff0000 : word << 16);
  return from_float16(word >> i % 2 * 16);
}

DEVICE float number(const char* array, long long index) { return load_number(array + index * ITEM_BYTES, DTYPE); }

// `rotation` holds the cosine and the sine.
DEVICE float2 rotate(float2 pair, float2 rotation) {
  return {pair.x * rotation.x - pair.y * rotation.y, pair.y * rotation.x + pair.x * rotation.y};
}
