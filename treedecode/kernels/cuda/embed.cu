// Begins a step with a token's embedding and the rotations of its RoPE. A thread block has one token.
#include "model.cuh"

struct Parameters {
  const long long *tokens, *positions;
  const uint4* embeddings;  // They are those of the tokens [first_token, stop_token). Other tokens get zeros.
  const float* frequencies;
  uint4* hidden;
  float2* rotations;
  int first_token, stop_token, vocabulary, vectors;
  float scaling;
};

extern "C" __global__ void embed(const __grid_constant__ Parameters parameters) {
  let_next_kernel_start();
  const long long token = parameters.tokens[blockIdx.x];
  const bool is_own = parameters.first_token <= token && token < parameters.stop_token;
  const unsigned other = 0 <= token && token < parameters.vocabulary ? 0 : ~0u;  // An unknown token gets NaNs.
  for (int vector = threadIdx.x; vector < parameters.vectors; vector += blockDim.x)
    parameters.hidden[blockIdx.x * parameters.vectors + vector] =
        is_own ? parameters.embeddings[(token - parameters.first_token) * parameters.vectors + vector]
               : uint4{other, other, other, other};
  for (int dim = threadIdx.x; dim < HALF_HEAD; dim += blockDim.x) {
    float sine, cosine;
    sincosf(parameters.positions[blockIdx.x] * parameters.frequencies[dim], &sine, &cosine);
    parameters.rotations[blockIdx.x * HALF_HEAD + dim] = {parameters.scaling * cosine, parameters.scaling * sine};
  }
}
