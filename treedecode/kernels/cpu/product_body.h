// A weight matrix times the activations of a few tokens. Reading the weights takes the time.
//
// A token's sums do not depend on the other tokens of its batch.

#define TOKEN_GROUP (LANES / PRODUCT_ROWS)  // So many tokens share each load of a weight.
#define PREFETCH_BYTES 1024

INLINE void add_products(const char* const* rows, long offset, const float* x, long x_stride, int tokens, int dtype,
                         Floats* sums) {
  UNROLL for (int row = 0; row < PRODUCT_ROWS; row++) {
    __builtin_prefetch(rows[row] + offset + PREFETCH_BYTES, 0, 3);
    Floats weight = widen(rows[row] + offset, dtype);
    UNROLL for (int token = 0; token < tokens; token++) {
      Floats* sum = &sums[token * PRODUCT_ROWS + row];
      *sum = multiply_add(weight, *(const Floats*)(x + token * x_stride), *sum);
    }
  }
}

// Returns the sums as [token][row], for rows that lie `apart`.
INLINE Floats multiply_group(const Matrix* matrix, int first_row, int apart, const float* x, int tokens, int dtype) {
  const int item_bytes = bytes_of(dtype), columns = matrix->columns, x_stride = PADDED_COLUMNS(columns);
  const long row_bytes = (long)columns * item_bytes;
  const char* rows[PRODUCT_ROWS];
  UNROLL for (int row = 0; row < PRODUCT_ROWS; row++)
    rows[row] = matrix->weights + smaller(first_row + row * apart, matrix->rows - 1) * row_bytes;
  Floats sums[LANES];
  UNROLL for (int i = 0; i < LANES; i++) sums[i] = splat(0);
  int column = 0;
  for (; column + LANES <= columns; column += LANES)
    add_products(rows, column * item_bytes, x + column, x_stride, tokens, dtype, sums);
  if (column < columns) {  // A load past the row's end could fault, or bring in a NaN.
    char tails[PRODUCT_ROWS][sizeof(Floats)] = {0};
    UNROLL for (int row = 0; row < PRODUCT_ROWS; row++)
      rows[row] = memcpy(tails[row], rows[row] + column * item_bytes, (columns - column) * item_bytes);
    add_products(rows, 0, x + column, x_stride, tokens, dtype, sums);
  }
  return sum_each(sums);
}

// A core reads several streams faster than one, so a group takes a row from each quarter of the matrix.
INLINE void multiply_rows(const Matrix* matrix, const float* x, int tokens, float* sums, int sums_stride, int dtype) {
  const int apart = (matrix->rows + PRODUCT_ROWS - 1) / PRODUCT_ROWS;
  for (int row = 0; row < apart; row++)
    for (int first = 0, count; first < tokens; first += count) {
      const float* own = x + (long)first * PADDED_COLUMNS(matrix->columns);
      count = tokens - first >= TOKEN_GROUP ? TOKEN_GROUP : tokens - first >= 2 ? 2 : 1;
      // Each call is compiled for its constant.
      Floats found = count == 1   ? multiply_group(matrix, row, apart, own, 1, dtype)
                     : count == 2 ? multiply_group(matrix, row, apart, own, smaller(2, TOKEN_GROUP), dtype)
                                  : multiply_group(matrix, row, apart, own, TOKEN_GROUP, dtype);
      for (int token = 0; token < count; token++)
        for (int i = 0; i < PRODUCT_ROWS && row + i * apart < matrix->rows; i++)
          sums[(long)(first + token) * sums_stride + row + i * apart] = found[token * PRODUCT_ROWS + i];
    }
}

TARGET void NAMED(td_multiply)(const Matrix* matrix, const float* x, int tokens, float* sums, int sums_stride) {
  if (matrix->dtype == BFLOAT16) multiply_rows(matrix, x, tokens, sums, sums_stride, BFLOAT16);
  else if (matrix->dtype == FLOAT16) multiply_rows(matrix, x, tokens, sums, sums_stride, FLOAT16);
  else multiply_rows(matrix, x, tokens, sums, sums_stride, FLOAT32);
}
