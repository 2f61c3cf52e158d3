// Softmax weights on tensor cores, written into the caller's array of zeros; keys that a block cannot see are skipped.
// Here `output.lse` is an input, and `output.value_dim` is the number of keys.
#include "key_stage.cuh"

// Weights pass through shared memory, so that a warp writes a row's neighbours together.
struct Memory {
  KeyStage stages[2];
  alignas(8) float weights[WARPS][16][KEYS_PER_STEP + 8];
  long long row_starts[WARPS][16];  // It is -1 beyond the last row.
};

extern __shared__ Memory memory[];  // The array has a single element.

DEVICE void write_weights(const Output& output, int warp, int first_column) {
  constexpr int PAIRS = KEYS_PER_STEP / 2;
  const int key = lane_index() % PAIRS * 2, column = first_column + key, columns = output.value_dim;
  const bool packs = columns % 2 == 0 && (output.dtype == BFLOAT16 || output.dtype == FLOAT16);
  if (column >= columns) return;
  _Pragma("unroll 4") for (int row = lane_index() / PAIRS; row < 16; row += 32 / PAIRS) {
    const long long start = memory->row_starts[warp][row], index = start + column;
    const float2 pair = *(const float2*)&memory->weights[warp][row][key];
    if (start < 0) continue;
    if (packs) {
      ((unsigned*)output.data)[index / 2] =
          output.dtype == FLOAT16 ? round_pair<true>(pair.x, pair.y) : round_pair<false>(pair.x, pair.y);
    } else {
      store_number(output.data, index, pair.x, output.dtype);
      if (column + 1 < columns) store_number(output.data, index + 1, pair.y, output.dtype);
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2) weights(const __grid_constant__ Parameters parameters) {
  wait_for_previous_kernel();
  if (threadIdx.x == 0) Task::start(parameters);
  __syncthreads();
  const Task task(parameters, blockIdx.x);
  KeyWalk<KEYS_PER_STEP> walk(task);
  bool more = walk.next();
  if (!more) return;
  memory->stages[0].fetch({task, walk});
  const int warp = warp_index(), line = lane_index() / 4;
  ThreadQueries queries(task, warp);
  unsigned operands[KEY_DIM / 16][4];
  queries.load_operands(operands);
  float log_sums[2];
  UNROLL for (int r = 0; r < 2; r++) {
    const long long row = task.result_row(min(queries.first_row + 8 * r, task.stop_row - 1));
    log_sums[r] = parameters.output.lse[row] * LOG2_E;
    long long start = row * parameters.output.value_dim;
    if (queries.t == 0) memory->row_starts[warp][line + 8 * r] = queries.has_row(r) ? start : -1;
  }

  for (int turn = 0; more; turn ^= 1) {
    const KeyStage& stage = memory->stages[turn];
    const Stretch stretch{walk.position, stage.scales};
    const bool unmasked = walk.unmasked;
    await_fetches();
    if ((more = walk.next())) memory->stages[turn ^ 1].fetch({task, walk});
    if (task.first_row + 16 * warp >= task.stop_row) continue;

    float scores[KEYS_PER_STEP / 8][4] = {};
    stage.multiply(operands, scores);
    queries.score(scores, stretch, unmasked);
    UNROLL for (int r = 0; r < 2; r++) {
      auto weight = [&](float score) {
        float exponent = score * queries.to_exponent(r) - log_sums[r];
        return score == minus_infinity() ? 0 : two_to(exponent > 0 ? 0 : exponent);  // fminf would hide a NaN
      };
      UNROLL for (int j = 0; j < KEYS_PER_STEP / 8; j++)
        *(float2*)&memory->weights[warp][line + 8 * r][8 * j + 2 * queries.t] = {weight(scores[j][2 * r]),
                                                                                 weight(scores[j][2 * r + 1])};
    }
    __syncwarp();
    write_weights(parameters.output, warp, parameters.work.shard.length + stretch.first_position);
  }
}
