// The attention loop for any CPU, on the compiler's generic vectors.
#include <string.h>

#include "../formats.h"
#include "tiles.h"

#define LANES 4
#define ENTRY td_tiles_portable
#define TARGET
#define INLINE static inline __attribute__((always_inline))

typedef float Floats __attribute__((vector_size(16), may_alias));
typedef int Ints __attribute__((vector_size(16)));

INLINE Floats splat(float x) { return (Floats){x, x, x, x}; }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats maximum(Floats a, Floats b) { return (Floats)(((Ints)a & (a > b)) | ((Ints)b & ~(a > b))); }

INLINE float widen_one(const char* items, int index, int dtype) {
  signed char code = items[index];
  if (dtype == INT8) return code;
  if (dtype == FLOAT8_E4M3) return from_float16(code * 128 & 0xbf80);
  return load_number(items + index * (dtype == FLOAT32 ? 4 : 2), dtype);
}

INLINE Floats widen(const char* items, int dtype) {
  Floats x;
  for (int lane = 0; lane < LANES; lane++) x[lane] = widen_one(items, lane, dtype);
  return x;
}

// Lane i of the result is the sum of x[i].
INLINE Floats sum_each(const Floats* x) {
  Floats sums;
  for (int lane = 0; lane < LANES; lane++) sums[lane] = (x[lane][0] + x[lane][1]) + (x[lane][2] + x[lane][3]);
  return sums;
}

#include "tiles_body.h"
