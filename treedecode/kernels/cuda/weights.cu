// Scores, scale and softmax in one kernel, given each row's log-sum-exp over all ranks. A thread has one key and
// ROWS query rows; the grid is (local page, row group, KV head).
#include "queries.cuh"

constexpr int ROWS = 4;

struct Parameters {
  Step step;
  Work work;
  Masking masking;
  Weights target;
  int first_page, unused;
};

__shared__ float queries[ROWS][round_up(KEY_DIM, 32)];

// The log-sum-exp must match these exact scores, so the queries are rounded as the attention kernel rounded them.
DEVICE void load_query(const Parameters& parameters, const Row& row, float* target) {
  WarpRow<KEY_DIM> query(parameters.work.q, row.token, row.head, parameters.step.head_dim);
  if (TENSOR_CORES) query.round_as_operand();
  UNROLL for (int i = 0; i < query.COUNT; i++) target[query.dim(i)] = query.x[i];
}

extern "C" __global__ void __launch_bounds__(PAGE_TOKENS) weights(const __grid_constant__ Parameters parameters) {
  const Step& step = parameters.step;
  const Shard& shard = parameters.work.shard;
  const Weights& target = parameters.target;
  const Scene scene{&step, &parameters.work, &parameters.masking, shard.length};
  const int group = step.q_heads / step.kv_heads, count = parameters.work.query_tokens * group - blockIdx.y * ROWS;
  auto row_at = [&](int i) {
    int index = blockIdx.y * ROWS + min(i, count - 1);
    return row_for(scene, index / group, blockIdx.z * group + index % group);
  };
  for (int i = warp_index(); i < ROWS; i += PAGE_TOKENS / 32) load_query(parameters, row_at(i), queries[i]);
  __syncthreads();

  int slot = (parameters.first_page + blockIdx.x) * PAGE_TOKENS + threadIdx.x, within = slot % TILE_TOKENS;
  int column = slot_position(shard.positions, slot) - target.start, position = target.start + column - shard.length;
  if (column < 0 || column >= target.stop - target.start) return;
  Reach reach = reach_of(scene, row_at(0).token, row_at(ROWS - 1).token);
  float products[ROWS] = {}, scale = step.scale;
  if (how_seen(scene, &reach, position, 1) != HIDDEN) {
    const char* tile = tile_address(step, shard.blocks, blockIdx.z, slot / TILE_TOKENS);
    if (QUANTIZED) scale *= ((const float*)(tile + SCALES_OFFSET))[2 * within];
    for (int chunk = 0; chunk < KEY_BYTES / 16; chunk++) {
      uint4 items = ((const uint4*)(tile + within * KEY_BYTES))[chunk];
      UNROLL for (int dim = 0; dim < CHUNK_DIMS; dim++)
        UNROLL for (int i = 0; i < ROWS; i++)
          products[i] += item_of((unsigned*)&items, dim) * queries[i][chunk * CHUNK_DIMS + dim];
    }
  }
  UNROLL for (int i = 0; i < ROWS; i++) {
    if (i >= count) break;
    Row row = row_at(i);
    long long index = (long long)row.token * step.q_heads + row.head;
    float score = biased(scene, &row, position, capped(step, products[i] * scale));
    target.data[index * (target.stop - target.start) + column] =
        score == minus_infinity() ? HIDDEN_WEIGHT : expf(score - target.lse[index]);
  }
}
