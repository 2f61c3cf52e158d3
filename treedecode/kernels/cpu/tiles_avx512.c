// The inner loops for AVX-512.
#ifdef __x86_64__
#include <immintrin.h>
#include <string.h>

#include "product.h"
#include "tiles.h"

#define LANES 16
#define NAMED(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")))
#define INLINE static inline __attribute__((always_inline)) TARGET

typedef __m512 Floats;
typedef int Ints __attribute__((vector_size(64)));

INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats to_floats(Ints x) { return _mm512_cvtepi32_ps((__m512i)x); }

INLINE Floats widen(const char* items, int dtype) {
  if (dtype == FLOAT32) return _mm512_loadu_ps(items);
  if (dtype == INT8) return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)items)));
  if (dtype == FLOAT8_E4M3) {
    __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)items)), 7);
    return _mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16((short)0xbf80)));
  }
  __m256i halves = _mm256_loadu_si256((const __m256i*)items);
  return dtype == FLOAT16 ? _mm512_cvtph_ps(halves) : (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16);
}

INLINE Floats sum_pairs(Floats a, Floats b) { return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xdd); }
INLINE Floats sum_quarters(Floats a, Floats b) {
  return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xdd);
}
INLINE Floats sum_fours(const Floats* x) { return sum_pairs(sum_pairs(x[0], x[1]), sum_pairs(x[2], x[3])); }

// Lane i of the result is the sum of x[i].
INLINE Floats sum_each(const Floats* x) {
  return sum_quarters(sum_quarters(sum_fours(x), sum_fours(x + 4)), sum_quarters(sum_fours(x + 8), sum_fours(x + 12)));
}

#include "vector_math.h"

#include "decode_body.h"
#include "prefill_body.h"
#include "product_body.h"
#include "weights_body.h"
#endif
