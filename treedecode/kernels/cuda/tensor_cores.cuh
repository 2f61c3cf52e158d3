// Conversions to the 16-bit operands of the attention kernels on tensor cores.
#pragma once
#include "cache.cuh"
#include "mma.cuh"

template <bool HALF>
DEVICE unsigned round_pair(float low, float high) {
  unsigned pair;
  if constexpr (HALF) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Converts codes 2 * half and 2 * half + 1, out of four packed ones, to two float16 numbers.
DEVICE unsigned widen_codes(unsigned codes, int half) {
  unsigned pair;
  if constexpr (DTYPE == INT8) {
    // The float16 with bits 0x6400 + n is 1024 + n.
    pair = __byte_perm(codes ^ 0x80808080u, 0x64646464u, half ? 0x4342 : 0x4140);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480u));
  } else if constexpr (__CUDA_ARCH__ >= 890) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)(codes >> 16 * half)));
  } else {
    // Moved into place, a code's bits are the float16 of 1/256 of its value.
    pair = __byte_perm(codes, 0, half ? 0x3424 : 0x1404);
    pair = (pair & 0x80008000u) | (pair >> 1 & 0x3f803f80u);
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00u));
  }
  return pair;
}

// Converts eight codes to the operands of a prefill kernel. Keys stay exact in float16, since their scale is applied
// to the scores. Values are scaled, and rounded to bfloat16.
template <bool IS_VALUE>
DEVICE uint4 code_operands(unsigned first_codes, unsigned next_codes, float scale) {
  auto pair = [&](unsigned codes, int half) {
    unsigned exact = widen_codes(codes, half);
    return IS_VALUE ? round_pair<false>(from_float16(exact) * scale, from_float16(exact >> 16) * scale) : exact;
  };
  return {pair(first_codes, 0), pair(first_codes, 1), pair(next_codes, 0), pair(next_codes, 1)};
}

DEVICE unsigned word(const uint4& chunk, int i) {
  return i == 0 ? chunk.x : i == 1 ? chunk.y : i == 2 ? chunk.z : chunk.w;
}
