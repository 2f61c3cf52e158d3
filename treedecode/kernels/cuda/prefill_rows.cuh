// The query rows of a prefill kernel's thread, and their scores.
// A warp has 16 rows on the M side of the tensor cores, and a thread two.
#pragma once
#include "key_walk.cuh"
#include "queries.cuh"
#include "tensor_cores.cuh"

class ThreadQueries {
  static constexpr bool RESHAPES = SOFTCAP || ALIBI || MASK;  // Otherwise `to_exponent` applies the scale.
  float scale[2];

  // Converts a row for `load`, and returns the power of two that it was divided by. A long row is read twice.
  template <int PAIRS, class Emit>
  DEVICE int convert(const Array& q, const char* row, Emit emit) const {
    constexpr int DIMS = 2 * PAIRS, CHUNKS = divide_up(KEY_DIM, 4 * DIMS);
    constexpr int AT_ONCE = PAIRS == 1 || CHUNKS < 4 ? CHUNKS : 4;
    const Step& step = task.parameters.step;
    float x[AT_ONCE * DIMS];
    auto load_from = [&](int first) {
      load_numbers(q, row, step.head_dim, [&](int i) { return (4 * (first + i / DIMS) + t) * DIMS + i % DIMS; }, x);
    };
    unsigned largest = 0;
#pragma unroll 1
    for (int first = 0; first < CHUNKS; first += AT_ONCE) {
      if (HALF_QUERIES || CHUNKS == AT_ONCE) load_from(first);
      if (HALF_QUERIES) UNROLL for (float number : x) largest = ::max(largest, magnitude_bits(number));
    }
    UNROLL for (int distance = 1; distance < 4; distance *= 2)
      largest = ::max(largest, from_lane_xor(largest, distance));
    const int exponent = query_exponent(largest);
    const float factor = power_of_two(-exponent) * (step.scale < 0 ? -1 : 1);  // The maximum needs a positive scale.
#pragma unroll 1
    for (int first = 0; first < CHUNKS; first += AT_ONCE) {
      if (CHUNKS > AT_ONCE) load_from(first);
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        unsigned words[PAIRS];
        UNROLL for (int j = 0; j < PAIRS; j++)
          words[j] = round_pair<HALF_QUERIES>(x[i * DIMS + 2 * j] * factor, x[i * DIMS + 2 * j + 1] * factor);
        if (first + i < CHUNKS) emit(CHUNKS > AT_ONCE ? first + i : i, words);
      }
    }
    return exponent;
  }

  template <bool UNMASKED, class Keys, int FRAGMENTS>
  DEVICE void shape(float (&scores)[FRAGMENTS][4], const Keys& keys) const {
    const Scene scene = task.scene();
    UNROLL for (int j = 0; j < FRAGMENTS; j++) {
      const KeyTile tile{nullptr, scene, keys.position(j / 2)};
      const float2 key_scales = QUANTIZED ? *(const float2*)(keys.scales + 8 * j + 2 * t) : float2{1, 1};
      UNROLL for (int i = 0; i < 4; i++) {
        float score = scores[j][i] * (i % 2 ? key_scales.y : key_scales.x) * (RESHAPES ? scale[i / 2] : 1);
        scores[j][i] = tile.score<UNMASKED>(rows[i / 2], 8 * (j % 2) + 2 * t + i % 2, score) * (RESHAPES ? LOG2_E : 1);
      }
    }
  }

 public:
  const Task task;
  const int first_row, t = lane_index() % 4;
  Row rows[2];

  DEVICE ThreadQueries(const Task& task, int warp)
      : task(task), first_row(task.first_row + 16 * warp + lane_index() / 4) {}

  DEVICE bool has_row(int r) const { return first_row + 8 * r < task.stop_row; }
  DEVICE Query query(int r) const { return task.query(min(first_row + 8 * r, task.stop_row - 1)); }

  // Loads the two queries as 16-bit operands, in chunks of PAIRS pairs that the four threads of a row take in turn.
  // `copy(r, i, address)` takes this thread's ith chunk if it needs no conversion, and else `emit(r, i, words)` does.
  // Padding rows repeat the last real row.
  template <int PAIRS, class Copy, class Emit>
  DEVICE void load(Copy copy, Emit emit) {
    constexpr int DIMS = 2 * PAIRS, CHUNKS = divide_up(KEY_DIM, 4 * DIMS);
    const Step& step = task.parameters.step;
    const Query queries[] = {query(0), query(1)};
    const char* firsts[2];
    bool are_operands = step.head_dim == KEY_DIM && step.scale >= 0;
    UNROLL for (int r = 0; r < 2; r++) {
      const Array& q = *queries[r].q;
      rows[r] = queries[r].row, firsts[r] = row_of(&q, rows[r].token, rows[r].head);
      are_operands &= q.dtype == (HALF_QUERIES ? FLOAT16 : BFLOAT16) && q.dim_stride == 2;
      are_operands &= (long long)firsts[r] % (2 * DIMS) == 0;
    }
    are_operands = __all_sync(ALL_LANES, are_operands);
    UNROLL for (int r = 0; r < 2; r++) {
      int exponent = 0;
      if (are_operands) {
        UNROLL for (int i = 0; i < CHUNKS; i++)
          if (KEY_DIM % (4 * DIMS) == 0 || (4 * i + t) * DIMS < KEY_DIM) copy(r, i, firsts[r] + 2 * (4 * i + t) * DIMS);
      } else {
        exponent = convert<PAIRS>(*queries[r].q, firsts[r], [&](int i, auto& words) { emit(r, i, words); });
      }
      scale[r] = fmaxf(fabsf(step.scale) * power_of_two(exponent), 1e-37f);  // -inf times 0 would be NaN.
    }
  }

  DEVICE void load_operands(unsigned (&operands)[KEY_DIM / 16][4]) {
    auto put = [&](int r, int i, unsigned pair) { operands[i / 2][i % 2 * 2 + r] = pair; };
    load<1>([&](int r, int i, const char* address) { put(r, i, *(const unsigned*)address); },
            [&](int r, int i, const unsigned (&words)[1]) { put(r, i, words[0]); });
  }

  // Turns dot products into scores, in place. `keys` has the `position` of each tile, and the keys' `scales`.
  template <class Keys, int FRAGMENTS>
  DEVICE void score(float (&scores)[FRAGMENTS][4], const Keys& keys, bool unmasked) const {
    if (!unmasked) shape<false>(scores, keys);
    else if (RESHAPES || QUANTIZED) shape<true>(scores, keys);
  }

  // Returns the factor that converts such a score to a base-2 exponent.
  DEVICE float to_exponent(int r) const { return RESHAPES ? 1 : scale[r] * LOG2_E; }
};
