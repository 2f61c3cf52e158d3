// The interface between product.c and the multiplying loop of each instruction set.
#pragma once

#define PRODUCT_ROWS 4  // So many rows of weights share each load of an activation.
#define PADDED_COLUMNS(columns) (((columns) + 15) / 16 * 16)

typedef struct {
  const char* weights;
  int rows, columns, dtype;
} Matrix;

// `x` is [tokens][PADDED_COLUMNS], aligned and padded with zeros. Writes `sums` as [tokens][rows].
typedef void Multiply(const Matrix* matrix, const float* x, int tokens, float* sums, int sums_stride);
Multiply td_multiply_portable, td_multiply_avx2, td_multiply_avx512;
