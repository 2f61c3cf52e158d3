// The inner loops for AVX2.
#ifdef __x86_64__
#include <immintrin.h>
#include <string.h>

#include "product.h"
#include "tiles.h"

#define LANES 8
#define NAMED(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define INLINE static inline __attribute__((always_inline)) TARGET

typedef __m256 Floats;
typedef int Ints __attribute__((vector_size(32)));

INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats to_floats(Ints x) { return _mm256_cvtepi32_ps((__m256i)x); }

INLINE Floats widen(const char* items, int dtype) {
  if (dtype == FLOAT32) return _mm256_loadu_ps((const float*)items);
  if (dtype == INT8) return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)items)));
  if (dtype == FLOAT8_E4M3) {
    __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)items)), 7);
    return _mm256_cvtph_ps(_mm_and_si128(shifted, _mm_set1_epi16((short)0xbf80)));
  }
  __m128i halves = _mm_loadu_si128((const __m128i*)items);
  return dtype == FLOAT16 ? _mm256_cvtph_ps(halves) : (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
}

INLINE Floats sum_fours(const Floats* x) {
  return _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
}

// Lane i of the result is the sum of x[i].
INLINE Floats sum_each(const Floats* x) {
  Floats low = sum_fours(x), high = sum_fours(x + 4);
  return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
}

#include "vector_math.h"

#include "decode_body.h"
#include "prefill_body.h"
#include "product_body.h"
#include "weights_body.h"
#endif
