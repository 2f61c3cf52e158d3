// Adds factor times a matrix's fingerprint to *total, as cpu/fingerprint.c does. A warp reads one row at a time.
using u64 = unsigned long long;
#if ELEMENT_BYTES == 1
using Element = unsigned char;
#elif ELEMENT_BYTES == 2
using Element = unsigned short;
#else
using Element = unsigned;
#endif
constexpr int PACK = 16 / ELEMENT_BYTES;

template <typename T>
struct alignas(16) Pack {
  T at[PACK];
};

struct Parameters {
  const Element* matrix;
  const u64* row_keys;
  const unsigned* column_keys;
  u64* total;
  u64 factor;
  long long rows, columns;
};

extern "C" __global__ void fingerprint(const Parameters p) {
  int lane = threadIdx.x % 32, warps = blockDim.x / 32;
  // Loads of 16 bytes reach the memory's speed, but need every row to be aligned.
  bool aligned = ((u64)p.matrix | (u64)p.column_keys | p.columns * ELEMENT_BYTES) % 16 == 0;
  u64 sum = 0;
  for (long long row = blockIdx.x * warps + threadIdx.x / 32; row < p.rows; row += gridDim.x * warps) {
    const Element* elements = p.matrix + row * p.columns;
    u64 row_sum = 0;
    if (aligned) {
#pragma unroll 4
      for (long long i = lane; i < p.columns / PACK; i += 32) {
        Pack<Element> values = ((const Pack<Element>*)elements)[i];
        Pack<unsigned> keys = ((const Pack<unsigned>*)p.column_keys)[i];
#pragma unroll
        for (int j = 0; j < PACK; j++) row_sum += (u64)keys.at[j] * values.at[j];
      }
    } else {
      for (long long i = lane; i < p.columns; i += 32) row_sum += (u64)p.column_keys[i] * elements[i];
    }
    sum += row_sum * p.row_keys[row];
  }
  for (int distance = 16; distance; distance /= 2) sum += __shfl_down_sync(~0u, sum, distance);
  if (lane == 0) atomicAdd(p.total, p.factor * sum);
}
