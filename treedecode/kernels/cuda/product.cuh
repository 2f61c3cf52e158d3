// What product.cu and product_batch.cu share. Both multiply a weight matrix by the activations of a few tokens, with
// the steps around that fused in: the RMS norm before it, and RoPE, the gate or the residual after it.
//
// A thread block computes ROWS outputs, in pairs. It loads weights before it waits for the previous kernel, so that
// memory stays busy from one kernel to the next. product_variants.py lists the compile-time constants.
#pragma once
#include "mma.cuh"
#include "model.cuh"

enum { PLAIN, QKV, GATED, RESIDUAL };

struct Parameters {
  const char *weights[3], *biases[3];  // QKV has three matrices, GATED has two, and the others one.
  const char *x, *gain, *residual;
  const float2* rotations;
  const Route* routes;
  char* y;
  int rows[3], x_stride, y_stride, y_dtype;
  int as_states;  // If set, `y` takes the state rows of a sum. Exactly one rank passes a residual.
  float epsilon;
};

constexpr int VECTORS = COLUMNS / ITEMS, WARPS = THREADS / 32;

// Each warp leaves its part of every sum here. A token's last sum is that of the squares of `x`.
__shared__ float sums_by_warp[WARPS][BATCH][ROWS + 1];

struct Place {
  int matrix, row, output;
};

// Finds one of the block's rows. A pair of them is RoPE's two dims, or a gate and its value, or else neighbours.
DEVICE Place place_of(const Parameters& parameters, int row) {
  const int* rows = parameters.rows;
  int index = blockIdx.x * ROWS + row, pair = index / 2, second = index % 2;
  if (KIND == GATED) return {second, min(pair, rows[0] - 1), pair};
  if (KIND != QKV) return {0, min(index, rows[0] - 1), index};
  int output = pair / HALF_HEAD * HEAD_DIM + pair % HALF_HEAD + second * HALF_HEAD;
  int matrix = (output >= rows[0]) + (output >= rows[0] + rows[1]);
  return {matrix, min(output - (matrix > 0) * rows[0] - (matrix > 1) * rows[1], rows[matrix] - 1), output};
}

// This is no `ld.global.nc`, which the assembler would move behind the wait for the previous kernel.
DEVICE uint4 load_weights(const uint4* address) {
  uint4 x;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(address));
  return x;
}

// The load is volatile, so that it stays on its side of that wait.
DEVICE uint4 load_vector(const char* row, int vector) {
  uint4 x;
  asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"((const uint4*)row + vector));
  return x;
}

DEVICE const char* x_of(const Parameters& parameters, int token) {
  return parameters.x + (long long)token * parameters.x_stride * ITEM_BYTES;
}

#if TENSOR_CORES
// Only bfloat16 takes this way. In float16, `x` could overflow if it gets its gain before it is normalised.
static_assert(DTYPE == BFLOAT16);

DEVICE uint4 with_gain(uint4 x, const uint4& gain) {
  auto times = [](unsigned a, unsigned b) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000u));
    return a;
  };
  return NORM ? uint4{times(x.x, gain.x), times(x.y, gain.y), times(x.z, gain.z), times(x.w, gain.w)} : x;
}

// Each four lanes are a group. Row g of the fragment takes the dot products of group g's `upper` vectors with each
// group's `x` vectors, and row g + 8 those of its `lower` ones.
DEVICE void add_dots(float (&fragment)[4], const uint4& upper, const uint4& lower, const uint4& x) {
  mma<false>(fragment, upper.x, lower.x, upper.y, lower.y, x.x, x.y);
  mma<false>(fragment, upper.z, lower.z, upper.w, lower.w, x.z, x.w);
}

// Returns a group's product with its own `x`. Only lane 4 * g + g / 2 holds it.
DEVICE float diagonal(const float (&fragment)[4], int lower) {
  return lane_index() & 4 ? fragment[2 * lower + 1] : fragment[2 * lower];
}
#endif

// One thread finishes a pair of outputs for one token. It loads what it needs as it is constructed.
class OutputPair {
  const Parameters& parameters;
  const int slot, row, token;  // With experts, `token` also counts a token's routes.
  const Place places[2];
  float2 rotation, addends = {};

  DEVICE bool rotates() const { return KIND == QKV && parameters.rotations && places[0].matrix < 2; }

  DEVICE float total(int row) const {
    float sum = 0;
    UNROLL for (int warp = 0; warp < WARPS; warp++) sum += sums_by_warp[warp][slot][row];
    return sum;
  }

 public:
  static constexpr int COUNT = BATCH * ROWS / 2;

  DEVICE OutputPair(const Parameters& parameters, int index)
      : parameters(parameters), slot(index / (ROWS / 2)), row(index % (ROWS / 2) * 2), token(blockIdx.y + slot),
        places{place_of(parameters, row), place_of(parameters, row + 1)} {
    if (index >= COUNT) return;
    if (rotates()) rotation = parameters.rotations[token * HALF_HEAD + places[0].row % HEAD_DIM];
    auto addend = [&](const Place& place) {
      const char *bias = parameters.biases[place.matrix], *residual = KIND == RESIDUAL ? parameters.residual : nullptr;
      const int index = token * parameters.rows[0] + place.row;
      return (bias ? number(bias, place.row) : 0) + (residual ? number(residual, index) : 0);
    };
    addends = {addend(places[0]), addend(places[1])};
  }

  DEVICE void store() const {
    float scale = NORM ? rsqrtf(total(ROWS) / (COLUMNS ? COLUMNS : 1) + parameters.epsilon) : 1;
    float2 pair = {total(row) * scale + addends.x, total(row + 1) * scale + addends.y};
    if (rotates()) pair = rotate(pair, rotation);
    if (KIND == GATED) pair.x *= pair.y / (1 + __expf(-pair.x));
    if (KIND == GATED && TOP_K) pair.x *= __ldcg(&parameters.routes[token].weight);
    const int outputs = parameters.rows[0] + (KIND == QKV) * (parameters.rows[1] + parameters.rows[2]);
    UNROLL for (int i = 0; i < (KIND == GATED ? 1 : 2); i++) {
      const long long index = (long long)token * parameters.y_stride + places[i].output;
      if (places[i].output < outputs) store_number(parameters.y, index, i ? pair.y : pair.x, parameters.y_dtype);
    }
    if (KIND == RESIDUAL && parameters.as_states && places[0].output == 0) {
      float* trailer = (float*)parameters.y + token * parameters.y_stride + outputs;
      *(float4*)trailer = {0, parameters.residual ? 1.f : 0.f, 0, 0};
    }
  }
};
