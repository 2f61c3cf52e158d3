// What both prefill kernels share: a thread block's rows, the keys that it must visit, and the softmax on fragments.
//
// The grid is (row tile, split, KV head). A warp has 16 rows on the M side of the tensor cores, and a thread two.
#pragma once
#include "queries.cuh"
#include "state.cuh"
#include "tensor_cores.cuh"

constexpr int BLOCK_ROWS = 128;
constexpr bool HALF_WEIGHTS = DTYPE == FLOAT16;  // 8-bit values are scaled on the way in, which needs bfloat16's range
constexpr float WEIGHT_EXPONENT = HALF_WEIGHTS ? 13 : 0;  // lifts small weights clear of float16's underflow

struct Parameters {
  alignas(64) char tensor_map[128];
  Step step;
  Work work;  // its new tokens have been stored
  Sight sight;
  Output output;  // used when `states` is null
  float* states;  // [split][row]
  int group, unused;
};

DEVICE Scene scene_of(const Parameters& parameters) {
  return {&parameters.step, &parameters.work, &parameters.sight, parameters.work.shard.length};
}

// The last rows see the most keys, so they go first.
DEVICE int first_block_row() { return (gridDim.x - 1 - blockIdx.x) * BLOCK_ROWS; }
DEVICE int head_rows(const Parameters& parameters) { return parameters.work.query_tokens * parameters.group; }

// Yields the stretches of KEYS local tokens that the block's rows see any of. A warp looks at 32 at once.
template <int KEYS>
class KeyWalk {
  static constexpr int PER_PAGE = PAGE_TOKENS / KEYS;
  const Scene scene;
  Reach reach;
  int first, stop, lane_position, lane_seen;
  unsigned pending = 0;

 public:
  int tile, position;  // where the stretch begins
  bool plain;

  DEVICE KeyWalk(const Parameters& parameters) : scene(scene_of(parameters)) {
    const Shard& shard = parameters.work.shard;
    int last_row = min(first_block_row() + BLOCK_ROWS, head_rows(parameters)) - 1;
    reach = reach_of(scene, first_block_row() / parameters.group, last_row / parameters.group);
    int pages = divide_up(shard.local_tokens, PAGE_TOKENS);
    int begin = first_page_within(scene, &reach, shard.positions, pages);
    int count = max(pages_before(shard.positions, pages, scene.length + reach.below) - begin, 0);
    int share = round_up(divide_up(count, gridDim.y), 2);
    stop = (begin + min(share * ((int)blockIdx.y + 1), count)) * PER_PAGE;
    first = (begin + share * blockIdx.y) * PER_PAGE - 32;
  }

  DEVICE bool next() {
    while (!pending) {
      if ((first += 32) >= stop) return false;
      lane_seen = HIDDEN;
      if (first + lane_index() < stop) {
        lane_position = slot_position(scene.work->shard.positions, (first + lane_index()) * KEYS) - scene.length;
        lane_seen = how_seen(scene, &reach, lane_position, KEYS);
      }
      pending = __ballot_sync(ALL_LANES, lane_seen != HIDDEN);
    }
    int lane = __ffs(pending) - 1;
    pending &= pending - 1;
    tile = (first + lane) * (KEYS / TILE_TOKENS), position = __shfl_sync(ALL_LANES, lane_position, lane);
    plain = __shfl_sync(ALL_LANES, lane_seen, lane) == PLAINLY_SEEN;
    return true;
  }
};

// A thread's two rows. Their maximum is kept as a power of two's exponent, which makes a weight one FMA and one ex2.
template <int KEYS>
class ThreadRows {
  static constexpr bool RESHAPES = SOFTCAP || ALIBI || MASK || QUANTIZED;  // else scores are scaled only in that FMA
  const Parameters& parameters;
  const int first_row, t = lane_index() % 4;
  float scale[2], max[2] = {LOWEST, LOWEST}, denominator[2] = {};
  Row rows[2];

  DEVICE void load_query(int r) {
    const Array& q = parameters.work.q;
    const char* first = row_of(&q, rows[r].token, rows[r].head);
    unsigned sign = parameters.step.scale < 0 ? 0x80008000u : 0;  // the maximum needs a positive scale
    auto dim = [&](int i) { return 8 * (i / 2) + 2 * t + i % 2; };
    int exponent = 0;
    bool as_operand =
        q.dtype == (HALF_QUERIES ? FLOAT16 : BFLOAT16) && q.dim_stride == 2 && parameters.step.head_dim == KEY_DIM;
    if (__all_sync(ALL_LANES, as_operand && (long long)first % 4 == 0)) {
      UNROLL for (int i = 0; i < KEY_DIM / 8; i++)
        queries[i / 2][i % 2 * 2 + r] = sign ^ *(const unsigned*)(first + 2 * dim(2 * i));
    } else {
      float x[KEY_DIM / 4];
      load_numbers(q, first, parameters.step.head_dim, dim, x);
      unsigned largest = 0;
      UNROLL for (float number : x) largest = ::max(largest, magnitude_bits(number));
      UNROLL for (int distance = 1; distance < 4; distance *= 2)
        largest = ::max(largest, from_lane_xor(largest, distance));
      exponent = query_exponent(largest);
      float factor = power_of_two(-exponent);
      UNROLL for (int i = 0; i < KEY_DIM / 8; i++)
        queries[i / 2][i % 2 * 2 + r] = sign ^ round_pair<HALF_QUERIES>(x[2 * i] * factor, x[2 * i + 1] * factor);
    }
    scale[r] = fmaxf(fabsf(parameters.step.scale) * power_of_two(exponent), 1e-37f);  // -inf times 0 would be NaN
  }

  template <bool PLAIN>
  DEVICE void shape(float (&scores)[KEYS / 8][4], const int (&positions)[2], const float* key_scales) const {
    UNROLL for (int j = 0; j < KEYS / 8; j++)
      UNROLL for (int i = 0; i < 4; i++) {
        int key = 8 * j + 2 * t + i % 2;
        SeenTile page{nullptr, scene_of(parameters), positions[8 * j / PAGE_TOKENS]};
        float score = RESHAPES ? scores[j][i] * (QUANTIZED ? key_scales[key] : 1) * scale[i / 2] : scores[j][i];
        scores[j][i] =
            page.score<PLAIN>(rows[i / 2], key - 8 * j / PAGE_TOKENS * PAGE_TOKENS, score) * (RESHAPES ? LOG2_E : 1);
      }
  }

  DEVICE void write_row(long long target, const State& state, float factor, int r) const {
    const Output& output = parameters.output;
    auto each_pair = [&](auto write) {
      UNROLL for (int j = 0; j < VALUE_DIM / 8; j++)
        write(8 * j + 2 * t, numerator[j][2 * r] * factor, numerator[j][2 * r + 1] * factor);
    };
    if (parameters.states) {
      long long rows_in_all = (long long)parameters.work.query_tokens * parameters.step.q_heads;
      float* row = parameters.states + (blockIdx.y * rows_in_all + target) * STATE_WIDTH;
      each_pair([&](int dim, float a, float b) { *(float2*)(row + dim) = {a, b}; });
      if (t == 0)
        *(float4*)(row + VALUE_DIM) = {state.max, state.denominator, float_from(parameters.step.signature), 0};
      return;
    }
    factor *= state.denominator == 0 ? 0 : __fdividef(1, state.denominator);
    if (t == 0 && output.lse) output.lse[target] = state.max + logf(state.denominator);
    long long first = target * output.value_dim;
    unsigned* pairs = (unsigned*)output.data + first / 2;
    if (output.value_dim == VALUE_DIM && output.dtype == BFLOAT16)
      each_pair([&](int dim, float a, float b) { pairs[dim / 2] = round_pair<false>(a, b); });
    else if (output.value_dim == VALUE_DIM && output.dtype == FLOAT16)
      each_pair([&](int dim, float a, float b) { pairs[dim / 2] = round_pair<true>(a, b); });
    else
      each_pair([&](int dim, float a, float b) {
        if (dim < output.value_dim) store_number(output.data, first + dim, a, output.dtype);
        if (dim + 1 < output.value_dim) store_number(output.data, first + dim + 1, b, output.dtype);
      });
  }

 public:
  unsigned queries[KEY_DIM / 16][4];
  float numerator[VALUE_DIM / 8][4], decay[2];

  // Rows beyond the last stand for that one.
  DEVICE ThreadRows(const Parameters& parameters, int warp)
      : parameters(parameters), first_row(first_block_row() + 16 * warp + lane_index() / 4) {
    UNROLL for (int r = 0; r < 2; r++) {
      unsigned index = min(first_row + 8 * r, head_rows(parameters) - 1), group = parameters.group;
      rows[r] = row_for(scene_of(parameters), index / group, blockIdx.z * group + index % group);
      load_query(r);
    }
    UNROLL for (auto& fragment : numerator) UNROLL for (float& sum : fragment) sum = 0;
  }

  // Turns dot products into weights, in place. `positions` are those of the keys' one or two pages.
  DEVICE void soften(float (&scores)[KEYS / 8][4], const int (&positions)[2], bool plain, const float* key_scales) {
    if (!plain) shape<false>(scores, positions, key_scales);
    else if (RESHAPES) shape<true>(scores, positions, key_scales);
    UNROLL for (int r = 0; r < 2; r++) {
      float factor = RESHAPES ? 1 : scale[r] * LOG2_E, largest = minus_infinity(), sum = 0;
      UNROLL for (auto& fragment : scores) largest = fmaxf(largest, fmaxf(fragment[2 * r], fragment[2 * r + 1]));
      UNROLL for (int distance = 1; distance < 4; distance *= 2)
        largest = fmaxf(largest, from_lane_xor(largest, distance));
      float raised = fmaxf(max[r], largest * factor - WEIGHT_EXPONENT);
      decay[r] = two_to(max[r] - raised), max[r] = raised;
      UNROLL for (auto& fragment : scores)
        UNROLL for (int i = 2 * r; i < 2 * r + 2; i++) sum += fragment[i] = two_to(fragment[i] * factor - raised);
      denominator[r] = denominator[r] * decay[r] + sum;
    }
  }

  // Catches the numerator up with the last `soften`, and makes its weights operands.
  DEVICE void prepare(const float (&scores)[KEYS / 8][4], unsigned (&weights)[KEYS / 16][4]) {
    UNROLL for (auto& fragment : numerator) UNROLL for (int i = 0; i < 4; i++) fragment[i] *= decay[i / 2];
    UNROLL for (int j = 0; j < KEYS / 8; j++)
      UNROLL for (int r = 0; r < 2; r++)
        weights[j / 2][j % 2 * 2 + r] = round_pair<HALF_WEIGHTS>(scores[j][2 * r], scores[j][2 * r + 1]);
  }

  DEVICE void deliver() const {
    UNROLL for (int r = 0; r < 2; r++) {
      float sum = denominator[r];
      UNROLL for (int distance = 1; distance < 4; distance *= 2) sum += from_lane_xor(sum, distance);
      // What the maximum loses in its change of base goes into the sums.
      float natural = sum == 0 ? LOWEST : __fmul_rn(max[r], LN_2);
      float factor = sum == 0 ? 0 : exponential(fminf(fmaf(max[r], LN_2, -natural) + max[r] * LN_2_REST, 8));
      State state{natural, sum * factor, {factor}};
      const Vector& sinks = parameters.step.sinks;
      if (sinks.data && blockIdx.y == 0) state = merge(state, {vector_number(&sinks, rows[r].head), 1});
      if (first_row + 8 * r < head_rows(parameters))
        write_row((long long)rows[r].token * parameters.step.q_heads + rows[r].head, state, state.numerator.x, r);
    }
  }
};
