// The fingerprint of a matrix is the sum of element * row key * column key, modulo 2^64.
// Elements count as unsigned integers of 1, 2 or 4 bytes.
#include <stdint.h>

#if defined(__x86_64__) && defined(__GLIBC__)
__attribute__((target_clones("avx2", "default")))
#endif
uint64_t td_fingerprint_row(const void* row, int element_bytes, const uint32_t* keys, int64_t columns) {
  uint64_t sum = 0;
  if (element_bytes == 1)
    for (int64_t i = 0; i < columns; i++) sum += (uint64_t)keys[i] * ((const uint8_t*)row)[i];
  else if (element_bytes == 2)
    for (int64_t i = 0; i < columns; i++) sum += (uint64_t)keys[i] * ((const uint16_t*)row)[i];
  else
    for (int64_t i = 0; i < columns; i++) sum += (uint64_t)keys[i] * ((const uint32_t*)row)[i];
  return sum;
}

// Adds factor times the fingerprint to *total.
void td_fingerprint(const char* matrix, const uint64_t* row_keys, const uint32_t* column_keys, uint64_t* total,
                    uint64_t factor, int64_t rows, int64_t columns, int element_bytes, int threads) {
  uint64_t sum = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : sum) if (rows * columns > 1 << 18)
  for (int64_t row = 0; row < rows; row++)
    sum += row_keys[row] *
           td_fingerprint_row(matrix + row * columns * element_bytes, element_bytes, column_keys, columns);
  *total += factor * sum;
}
