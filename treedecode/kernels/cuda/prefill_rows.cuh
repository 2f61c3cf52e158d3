// Code that the prefill kernels share: a thread block's query rows, the keys that it must visit, and their scores.
//
// The grid is (row tile, split, KV head). A warp has 16 rows on the M side of the tensor cores, and a thread two.
#pragma once
#include "queries.cuh"
#include "tensor_cores.cuh"

constexpr int BLOCK_ROWS = 128;

struct Parameters {
  alignas(64) char tensor_map[128];
  Step step;
  Work work;  // Its new tokens have already been stored.
  Masking masking;
  Output output;  // It is used when `states` is null.
  float* states;  // [split][row]
  int group, unused;
};

DEVICE Scene scene_of(const Parameters& parameters) {
  return {&parameters.step, &parameters.work, &parameters.masking, parameters.work.shard.length};
}

// The last rows see the most keys, so they go first.
DEVICE int first_block_row() { return (gridDim.x - 1 - blockIdx.x) * BLOCK_ROWS; }
DEVICE int head_rows(const Parameters& parameters) { return parameters.work.query_tokens * parameters.group; }

// Yields each stretch of KEYS local tokens that is not fully masked for the block's rows. A warp tests 32 at once.
template <int KEYS>
class KeyWalk {
  static constexpr int PER_PAGE = PAGE_TOKENS / KEYS;
  const Scene scene;
  Reach reach;
  int first, stop, lane_position, lane_seen;
  unsigned pending = 0;

 public:
  int tile, position;  // where the stretch begins
  bool unmasked;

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
    unmasked = __shfl_sync(ALL_LANES, lane_seen, lane) == PLAINLY_SEEN;
    return true;
  }
};

// A thread's two rows, and its share of their queries as operands.
class ThreadQueries {
  static constexpr bool RESHAPES = SOFTCAP || ALIBI || MASK || QUANTIZED;  // Otherwise `to_exponent` does all scaling.
  float scale[2];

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

  template <bool UNMASKED, int FRAGMENTS>
  DEVICE void shape(float (&scores)[FRAGMENTS][4], const int (&positions)[2], const float* key_scales) const {
    UNROLL for (int j = 0; j < FRAGMENTS; j++)
      UNROLL for (int i = 0; i < 4; i++) {
        int key = 8 * j + 2 * t + i % 2;
        KeyTile page{nullptr, scene_of(parameters), positions[8 * j / PAGE_TOKENS]};
        float score = RESHAPES ? scores[j][i] * (QUANTIZED ? key_scales[key] : 1) * scale[i / 2] : scores[j][i];
        scores[j][i] =
            page.score<UNMASKED>(rows[i / 2], key - 8 * j / PAGE_TOKENS * PAGE_TOKENS, score) * (RESHAPES ? LOG2_E : 1);
      }
  }

 public:
  const Parameters& parameters;
  const int first_row, t = lane_index() % 4;
  Row rows[2];
  unsigned queries[KEY_DIM / 16][4];

  // Padding rows repeat the last real row.
  DEVICE ThreadQueries(const Parameters& parameters, int warp)
      : parameters(parameters), first_row(first_block_row() + 16 * warp + lane_index() / 4) {
    UNROLL for (int r = 0; r < 2; r++) {
      rows[r] = row_at(min(first_row + 8 * r, head_rows(parameters) - 1));
      load_query(r);
    }
  }

  DEVICE Row row_at(unsigned index) const {
    const unsigned group = parameters.group;
    return row_for(scene_of(parameters), index / group, blockIdx.z * group + index % group);
  }

  DEVICE bool has_row(int r) const { return first_row + 8 * r < head_rows(parameters); }
  DEVICE long long result_row(const Row& row) const {
    return (long long)row.token * parameters.step.q_heads + row.head;
  }

  // Turns dot products into scores, in place. `positions` are those of the keys' one or two pages.
  template <int FRAGMENTS>
  DEVICE void score(float (&scores)[FRAGMENTS][4], const int (&positions)[2], bool unmasked,
                    const float* key_scales) const {
    if (!unmasked) shape<false>(scores, positions, key_scales);
    else if (RESHAPES) shape<true>(scores, positions, key_scales);
  }

  // Returns the factor that converts such a score to a base-2 exponent.
  DEVICE float to_exponent(int r) const { return RESHAPES ? 1 : scale[r] * LOG2_E; }
};
