// Finds the largest logit of a row, and the first token that has it. A thread block has one row.
#include "model.cuh"

struct Parameters {
  const char* logits;
  long long* tokens;  // A row whose largest logit is infinite or NaN gets -1.
  float* largest;
  int vocabulary, stride;
};

constexpr int THREADS = 1024, AT_ONCE = 32;

// Returns an integer that has the order of the float. NaN is the largest.
DEVICE unsigned rank_of(float x) {
  unsigned bits = bits_of(x + 0.0f);  // This turns -0 into 0.
  return x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE void keep_best_of_warp(unsigned& rank, unsigned& token) {
  unsigned best = warp_max(rank);
  token = ~warp_max(rank == best ? ~token : 0), rank = best;
}

extern "C" __global__ void __launch_bounds__(THREADS) greedy(const __grid_constant__ Parameters parameters) {
  __shared__ unsigned ranks[THREADS / 32], tokens[THREADS / 32];
  const char* row = parameters.logits + (long long)blockIdx.x * parameters.stride * ITEM_BYTES;
  unsigned rank = 0, token = 0;
  for (int first = threadIdx.x; first < parameters.vocabulary; first += AT_ONCE * THREADS) {
    auto place = [&](int i) { return min(first + i * THREADS, parameters.vocabulary - 1); };
    float logits[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++) logits[i] = number(row, place(i));
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      if (rank_of(logits[i]) > rank) rank = rank_of(logits[i]), token = place(i);
  }
  keep_best_of_warp(rank, token);
  if (lane_index() == 0) ranks[threadIdx.x / 32] = rank, tokens[threadIdx.x / 32] = token;
  __syncthreads();
  rank = ranks[lane_index()], token = tokens[lane_index()];
  keep_best_of_warp(rank, token);
  if (threadIdx.x) return;
  float largest = parameters.largest[blockIdx.x] = number(row, token);
  parameters.tokens[blockIdx.x] = magnitude_bits(largest) < 0x7f800000u ? token : -1LL;
}
