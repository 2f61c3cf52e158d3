// The inner loops for any CPU, on the compiler's generic vectors.
#include <string.h>

#include "product.h"
#include "tiles.h"

#define LANES 4
#define NAMED(name) name##_portable
#define TARGET
#define INLINE static inline __attribute__((always_inline))

typedef float Floats __attribute__((vector_size(16), may_alias));
typedef int Ints __attribute__((vector_size(16)));

INLINE Floats splat(float x) { return (Floats){x, x, x, x}; }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats maximum(Floats a, Floats b) { return (Floats)(((Ints)a & (a > b)) | ((Ints)b & ~(a > b))); }
INLINE Floats to_floats(Ints x) { return (Floats){x[0], x[1], x[2], x[3]}; }

INLINE Floats widen(const char* items, int dtype) {
  Floats x;
  for (int lane = 0; lane < LANES; lane++) x[lane] = load_item(items, lane, dtype) / (dtype == FLOAT8_E4M3 ? 256 : 1);
  return x;
}

// Lane i of the result is the sum of x[i].
INLINE Floats sum_each(const Floats* x) {
  Floats sums;
  for (int lane = 0; lane < LANES; lane++) sums[lane] = (x[lane][0] + x[lane][1]) + (x[lane][2] + x[lane][3]);
  return sums;
}

#include "vector_math.h"

#include "decode_body.h"
#include "prefill_body.h"
#include "product_body.h"
#include "weights_body.h"
