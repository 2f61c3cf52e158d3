// Reads a buffer and does nothing with it: the floor for any kernel that needs those bytes.

struct Parameters {
  const uint4* data;
  long long count;
  unsigned* sink;
};

extern "C" __global__ void read_only(const Parameters parameters) {
  constexpr int IN_FLIGHT = 4;
  long long threads = (long long)gridDim.x * blockDim.x;
  unsigned digest = 0;
  long long first = blockIdx.x * blockDim.x + threadIdx.x;
  for (; first < parameters.count; first += IN_FLIGHT * threads) {
    uint4 chunks[IN_FLIGHT] = {};
    for (int i = 0; i < IN_FLIGHT; i++)
      if (first + i * threads < parameters.count) chunks[i] = __ldcs(parameters.data + first + i * threads);
    for (const uint4& chunk : chunks) digest += chunk.x ^ chunk.y ^ chunk.z ^ chunk.w;
  }
  if (digest == 1) *parameters.sink = digest;  // or the compiler would drop the loads
}
