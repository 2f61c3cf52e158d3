// Hopper's matrix product for a group of four warps: 64 rows times a matrix in shared memory, over 16 terms.
#pragma once
#include "cache.cuh"

// A matrix in shared memory lies in lines of 128 bytes, with their chunks swizzled as the copy engine does it.
constexpr int LINE_BYTES = 128, LINE_DIMS = 64;

template <int DIMS, int ROWS>
struct alignas(1024) Matrix {
  uint4 lines[divide_up(DIMS, LINE_DIMS)][ROWS][LINE_BYTES / 16];

  // Returns the chunk that holds the dims from 8 * `index` on.
  DEVICE uint4& chunk(unsigned row, unsigned index) { return lines[index / 8][row][(index ^ row) % 8]; }

  // `first_dim` is a multiple of 64, and `first_row` of 8.
  DEVICE unsigned long long describe(int first_row = 0, int first_dim = 0) const {
    constexpr unsigned long long SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = 8ull * LINE_BYTES / 16 << 32;
    constexpr unsigned NEXT_LINE = ROWS * LINE_BYTES / 16 << 16;
    unsigned address = shared_address(lines[first_dim / LINE_DIMS][first_row]);
    return SWIZZLE_128 | EIGHT_ROWS | (NEXT_LINE | address % (1 << 18) / 16);
  }

  // Adding this to a description moves its start.
  static DEVICE constexpr int shift(int row, int dim) {
    return (dim / LINE_DIMS * ROWS + row) * LINE_BYTES / 16 + dim % LINE_DIMS / 8;
  }
};

static_assert(FLOAT16 == 1 && BFLOAT16 == 2);
#if DTYPE == 2
#define SCORE_TYPES ".f32.bf16.bf16"
#else
#define SCORE_TYPES ".f32.f16.f16"
#endif
#if DTYPE == 1
#define VALUE_TYPES ".f32.f16.f16"
#else
#define VALUE_TYPES ".f32.bf16.bf16"
#endif

#define FRAGMENT(j) "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3])
#define SUMS_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define SUMS_32 SUMS_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SUMS_48 SUMS_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define SUMS_64 SUMS_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_80 SUMS_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define SUMS_96 SUMS_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define SUMS_112 SUMS_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define SUMS_128 SUMS_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define OUTPUTS_16 FRAGMENT(0), FRAGMENT(1)
#define OUTPUTS_32 OUTPUTS_16, FRAGMENT(2), FRAGMENT(3)
#define OUTPUTS_48 OUTPUTS_32, FRAGMENT(4), FRAGMENT(5)
#define OUTPUTS_64 OUTPUTS_48, FRAGMENT(6), FRAGMENT(7)
#define OUTPUTS_80 OUTPUTS_64, FRAGMENT(8), FRAGMENT(9)
#define OUTPUTS_96 OUTPUTS_80, FRAGMENT(10), FRAGMENT(11)
#define OUTPUTS_112 OUTPUTS_96, FRAGMENT(12), FRAGMENT(13)
#define OUTPUTS_128 OUTPUTS_112, FRAGMENT(14), FRAGMENT(15)
#define WGMMA(N, TYPES, add, operands)                                                                       \
  "{ .reg .pred add; setp.ne.b32 add, %" #add ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k16" TYPES " {" \
  SUMS_##N "}, " operands "; }"
#define REGISTERS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])

// Queues d = a b, or d += a b with `add`, for N columns. `a` is in registers or is described like `b`. The rows of
// keys are columns of the result, and the rows of values are terms.
template <int N>
struct Wgmma;

// The numbers are those of the inputs, which follow the N / 2 outputs.
#define DEFINE_WGMMA(N, i0, i1, i2, i3, i4, i5)                                                                      \
  template <>                                                                                                        \
  struct Wgmma<N> {                                                                                                  \
    static DEVICE void times_keys(float (*d)[4], const unsigned (&a)[4], unsigned long long b, int add) {            \
      asm volatile(WGMMA(N, SCORE_TYPES, i5, "{%" #i0 ",%" #i1 ",%" #i2 ",%" #i3 "}, %" #i4 ", add, 1, 1, 0")        \
                   : OUTPUTS_##N : REGISTERS, "l"(b), "r"(add));                                                     \
    }                                                                                                                \
    static DEVICE void times_keys(float (*d)[4], unsigned long long a, unsigned long long b, int add) {              \
      asm volatile(WGMMA(N, SCORE_TYPES, i2, "%" #i0 ", %" #i1 ", add, 1, 1, 0, 0")                                  \
                   : OUTPUTS_##N : "l"(a), "l"(b), "r"(add));                                                        \
    }                                                                                                                \
    static DEVICE void times_values(float (*d)[4], const unsigned (&a)[4], unsigned long long b) {                   \
      asm volatile(WGMMA(N, VALUE_TYPES, i5, "{%" #i0 ",%" #i1 ",%" #i2 ",%" #i3 "}, %" #i4 ", add, 1, 1, 1")        \
                   : OUTPUTS_##N : REGISTERS, "l"(b), "r"(1));                                                       \
    }                                                                                                                \
  };
DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13)
DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21)
DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29)
DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37)
DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45)
DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53)
DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61)
DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69)

// Keeps the compiler from moving any use of these registers across this point.
template <int COUNT>
DEVICE void pin(float (&d)[COUNT][4]) {
  UNROLL for (int j = 0; j < COUNT; j++) asm volatile("" : FRAGMENT(j) :: "memory");
}

template <int COUNT>
DEVICE void pin(unsigned (&operands)[COUNT][4]) {
  UNROLL for (auto& a : operands) asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]));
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
