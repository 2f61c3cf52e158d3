// The mma instruction, which adds the product of a 16 x 16 and a 16 x 8 matrix of float16 or bfloat16 numbers.
// In a fragment of results, lane 4 * g + t holds columns 2t and 2t + 1 of row g (entries 0, 1) and of row g + 8 (2, 3).
#pragma once
#include "device.cuh"

template <bool HALF>
DEVICE void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
#define MMA(type)                                                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                       \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (HALF) MMA("f16");
  else MMA("bf16");
#undef MMA
}
