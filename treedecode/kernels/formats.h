// Number formats, in code that compiles as C and as CUDA, so that both devices store the same bits.
#pragma once
#include "abi.h"

#ifdef __CUDACC__
#define SHARED_CODE static __device__ __forceinline__
SHARED_CODE unsigned bits_of(float x) { return __float_as_uint(x); }
SHARED_CODE float float_from(unsigned bits) { return __uint_as_float(bits); }
SHARED_CODE float from_float16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
#else
#include <math.h>
#define SHARED_CODE static inline
SHARED_CODE unsigned bits_of(float x) { return ((union { float x; unsigned bits; }){.x = x}).bits; }
SHARED_CODE float float_from(unsigned bits) { return ((union { unsigned bits; float x; }){.bits = bits}).x; }
SHARED_CODE float from_float16(unsigned short bits) {
  unsigned magnitude = bits & 0x7fffu, sign = (bits & 0x8000u) << 16;
  unsigned finite = bits_of(float_from(magnitude << 13) * 0x1p112f);
  return float_from(sign | finite | (magnitude >= 0x7c00u ? 0x7f800000u : 0));
}
#endif

SHARED_CODE float not_a_number(void) { return float_from(0x7fc00000u); }
SHARED_CODE float minus_infinity(void) { return float_from(0xff800000u); }
SHARED_CODE float from_bfloat16(unsigned short bits) { return float_from((unsigned)bits << 16); }

SHARED_CODE const char* row_of(const Array* array, int token, int head) {
  return array->data + token * array->token_stride + head * array->head_stride;
}

SHARED_CODE float load_number(const char* address, int dtype) {
  if (dtype == BFLOAT16) return from_bfloat16(*(const unsigned short*)address);
  if (dtype == FLOAT16) return from_float16(*(const unsigned short*)address);
  return dtype == FLOAT32 ? *(const float*)address : (float)*(const double*)address;
}

SHARED_CODE float from_code(signed char code, int dtype) {
  return dtype == INT8 ? code : from_float16(code * 128 & 0xbf80) * 256;
}

// Loads one element of a cached row, without applying the row's scale.
SHARED_CODE float load_item(const char* row, int index, int dtype) {
  if (dtype == INT8 || dtype == FLOAT8_E4M3) return from_code(row[index], dtype);
  return load_number(row + index * (dtype == FLOAT32 ? 4 : 2), dtype);
}

// As integers, magnitudes have the same order as floats, and NaN is the largest.
SHARED_CODE unsigned magnitude_bits(float x) { return bits_of(x) & 0x7fffffffu; }

// Returns the factor that dequantizes an 8-bit row. A row with an inf or NaN becomes all NaN.
SHARED_CODE float row_scale(unsigned largest_magnitude, int dtype) {
  if (largest_magnitude >= 0x7f800000u) return not_a_number();
  return float_from(largest_magnitude) / (dtype == INT8 ? 127.0f : 448.0f);
}

// Rounds x / scale to the nearest code, ties to even.
SHARED_CODE unsigned char quantize(float x, float scale, int dtype) {
  if (!(scale > 0)) return 0;
  float magnitude = fminf(fabsf(x) / scale, dtype == INT8 ? 127.0f : 448.0f);
  if (dtype == INT8) return (unsigned char)(int)copysignf(rintf(magnitude), x);
  unsigned bits = bits_of(magnitude), sign = bits_of(x) >> 31 << 7;
  if (magnitude < 0.015625f) return sign | (unsigned)rintf(magnitude * 512.0f);  // subnormal codes
  return sign | (((bits + 0x7ffffu + (bits >> 20 & 1)) >> 20) - (120u << 3));
}
