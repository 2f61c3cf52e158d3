// Single instructions, spelled in PTX so that compiling needs no CUDA headers.
#pragma once
#include "formats.h"

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.44269504089f, LN_2 = 0.69314718056f, LN_2_REST = -1.9046543e-9f;

__host__ __device__ constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int round_up(int a, int b) { return divide_up(a, b) * b; }
__host__ __device__ constexpr int clamp(int x, int low, int high) { return x < low ? low : x > high ? high : x; }
__host__ __device__ constexpr int power_of_two_above(int x) { return x <= 1 ? 1 : 2 * power_of_two_above((x + 1) / 2); }

DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
DEVICE float power_of_two(int exponent) { return float_from((127 + exponent) << 23); }

DEVICE long long nanoseconds() {
  long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

DEVICE int lane_index() { return threadIdx.x % 32; }
// Tells the compiler that all lanes have this value, so that branches on it need no divergence handling.
DEVICE int uniform(int x) { return __shfl_sync(ALL_LANES, x, 0); }
DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

template <class T>
DEVICE T from_lane_xor(T x, int distance) { return __shfl_xor_sync(ALL_LANES, x, distance); }

DEVICE float warp_sum(float x) {
  UNROLL for (int distance = 16; distance; distance /= 2) x += from_lane_xor(x, distance);
  return x;
}

DEVICE unsigned warp_max(unsigned x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(ALL_LANES, x);
#else
  UNROLL for (int distance = 16; distance; distance /= 2) x = max(x, from_lane_xor(x, distance));
  return x;
#endif
}

DEVICE float two_to(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float exponential(float x) { return two_to(x * LOG2_E); }

DEVICE unsigned short to_float16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

DEVICE unsigned short to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  return x != x ? 0x7fff : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
#endif
}

DEVICE void store_number(char* data, long long index, float x, int dtype) {
  if (dtype == BFLOAT16) ((unsigned short*)data)[index] = to_bfloat16(x);
  else if (dtype == FLOAT16) ((unsigned short*)data)[index] = to_float16(x);
  else if (dtype == FLOAT32) ((float*)data)[index] = x;
  else ((double*)data)[index] = x;
}

// Prefetches BYTES bytes into L2 with one request, on Hopper and later.
template <int BYTES>
DEVICE void prefetch(const char* address) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "n"(BYTES));
#endif
}

// From Hopper on, a kernel may start while the one before it still runs. Until it has waited, it must write
// nothing, and whatever it reads may be out of date.
constexpr bool STARTS_EARLY = __CUDA_ARCH__ >= 900;

DEVICE void wait_for_previous_kernel() {
  if constexpr (STARTS_EARLY) asm volatile("griddepcontrol.wait;" ::: "memory");
}

DEVICE void let_next_kernel_start() {
  if constexpr (STARTS_EARLY) asm volatile("griddepcontrol.launch_dependents;");
}

// Counts an arrival, and returns true for the last of `expected`, which also resets the counter. Whatever the caller's
// block wrote before its last barrier is visible to that last arrival.
DEVICE bool arrive_last(unsigned* counter, unsigned expected) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before) : "l"(counter), "r"(expected - 1) : "memory");
  return before == expected - 1;
}
