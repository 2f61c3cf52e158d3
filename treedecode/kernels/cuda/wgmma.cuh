// Hopper's matrix product for a group of four warps: 64 rows from registers times a matrix in shared memory.
#pragma once
#include "cache.cuh"

// The matrix lies in lines of 128 bytes, swizzled as the copy engine does it. `next_line_bytes` leads to a row's
// next 64 items.
DEVICE unsigned long long describe_matrix(unsigned address, unsigned next_line_bytes) {
  constexpr unsigned long long SWIZZLE_128 = 1ull << 62, EIGHT_LINES = 1024ull / 16 << 32;
  return SWIZZLE_128 | EIGHT_LINES | (next_line_bytes / 16 << 16 | address % (1 << 18) / 16);
}

#if DTYPE == 1
#define OPERAND_TYPES ".f32.f16.f16"
#else
#define OPERAND_TYPES ".f32.bf16.bf16"
#endif
static_assert(FLOAT16 == 1);
#define FRAGMENT(j) "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3])
#define FRAGMENTS(j) \
  FRAGMENT(j), FRAGMENT(j + 1), FRAGMENT(j + 2), FRAGMENT(j + 3), \
  FRAGMENT(j + 4), FRAGMENT(j + 5), FRAGMENT(j + 6), FRAGMENT(j + 7)
#define INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)add), "n"((int)TRANSPOSED)
#define FIRST_32 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NEXT_32                                                      \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// Queues d = a b, or d += a b with `add`, over 16 terms. Unless TRANSPOSED, b's lines run along the terms.
template <bool TRANSPOSED>
DEVICE void wgmma(float (&d)[16][4], const unsigned (&a)[4], unsigned long long b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %69, 0; wgmma.mma_async.sync.aligned.m64n128k16" OPERAND_TYPES
               " {" FIRST_32 "," NEXT_32 "}, {%64,%65,%66,%67}, %68, add, 1, 1, %70; }"
               : FRAGMENTS(0), FRAGMENTS(8) : INPUTS);
}

template <bool TRANSPOSED>
DEVICE void wgmma(float (&d)[8][4], const unsigned (&a)[4], unsigned long long b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16" OPERAND_TYPES
               " {" FIRST_32 "}, {%32,%33,%34,%35}, %36, add, 1, 1, %38; }"
               : FRAGMENTS(0) : INPUTS);
}

// Keeps the compiler from moving any use of these registers across this point.
template <int COUNT>
DEVICE void pin(float (&d)[COUNT][4]) {
  UNROLL for (int j = 0; j < COUNT; j++) asm volatile("" : FRAGMENT(j) :: "memory");
}

template <int COUNT>
DEVICE void begin_products(float (&d)[COUNT][4]) {
  pin(d);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most STILL_RUNNING groups of products are pending, after which `d` is ready.
template <int STILL_RUNNING, int COUNT>
DEVICE void await_products(float (&d)[COUNT][4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
  pin(d);
}
