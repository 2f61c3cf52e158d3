// The query rows of a prefill kernel's thread, and their scores.
// A warp has 16 rows on the M side of the tensor cores, and a thread two.
#pragma once
#include "key_walk.cuh"
#include "queries.cuh"
#include "tensor_cores.cuh"

class ThreadQueries {
  static constexpr bool RESHAPES = SOFTCAP || ALIBI || MASK;  // Otherwise `to_exponent` applies the scale.
  float scale[2];

  template <int PAIRS>
  struct alignas(4 * PAIRS) Pairs {
    unsigned words[PAIRS];
  };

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
  // `emit(r, i, words)` gets this thread's ith chunk. Padding rows repeat the last real row.
  template <int PAIRS, class Emit>
  DEVICE void load(Emit emit) {
    constexpr int DIMS = 2 * PAIRS, CHUNKS = divide_up(KEY_DIM, 4 * DIMS);
    const Step& step = task.parameters.step;
    const unsigned sign = step.scale < 0 ? 0x80008000u : 0;  // The maximum needs a positive scale.
    auto first_dim = [&](int i) { return (4 * i + t) * DIMS; };
    const Query queries[] = {query(0), query(1)};
    const char* firsts[2];
    bool are_operands = step.head_dim == KEY_DIM;
    UNROLL for (int r = 0; r < 2; r++) {
      const Array& q = *queries[r].q;
      rows[r] = queries[r].row, firsts[r] = row_of(&q, rows[r].token, rows[r].head);
      are_operands &= q.dtype == (HALF_QUERIES ? FLOAT16 : BFLOAT16) && q.dim_stride == 2;
      are_operands &= (long long)firsts[r] % (2 * DIMS) == 0;
    }
    auto scale_for = [&](int exponent) {
      return fmaxf(fabsf(step.scale) * power_of_two(exponent), 1e-37f);  // -inf times 0 would be NaN.
    };
    if (__all_sync(ALL_LANES, are_operands)) {
      Pairs<PAIRS> chunks[2][CHUNKS] = {};
      UNROLL for (int r = 0; r < 2; r++)
        UNROLL for (int i = 0; i < CHUNKS; i++)
          if (first_dim(i) < KEY_DIM) chunks[r][i] = *(const Pairs<PAIRS>*)(firsts[r] + 2 * first_dim(i));
      UNROLL for (int r = 0; r < 2; r++)
        UNROLL for (int i = 0; i < CHUNKS; i++) {
          UNROLL for (unsigned& pair : chunks[r][i].words) pair ^= sign;
          emit(r, i, chunks[r][i].words);
        }
      scale[0] = scale[1] = scale_for(0);
      return;
    }
    UNROLL for (int r = 0; r < 2; r++) {
      float x[CHUNKS * DIMS];
      load_numbers(*queries[r].q, firsts[r], step.head_dim, [&](int i) { return first_dim(i / DIMS) + i % DIMS; }, x);
      unsigned largest = 0, words[PAIRS];
      UNROLL for (float number : x) largest = ::max(largest, magnitude_bits(number));
      UNROLL for (int distance = 1; distance < 4; distance *= 2)
        largest = ::max(largest, from_lane_xor(largest, distance));
      const int exponent = query_exponent(largest);
      const float factor = power_of_two(-exponent);
      UNROLL for (int i = 0; i < CHUNKS; i++) {
        UNROLL for (int j = 0; j < PAIRS; j++)
          words[j] = sign ^ round_pair<HALF_QUERIES>(x[i * DIMS + 2 * j] * factor, x[i * DIMS + 2 * j + 1] * factor);
        emit(r, i, words);
      }
      scale[r] = scale_for(exponent);
    }
  }

  DEVICE void load_operands(unsigned (&operands)[KEY_DIM / 16][4]) {
    load<1>([&](int r, int i, const unsigned (&words)[1]) { operands[i / 2][i % 2 * 2 + r] = words[0]; });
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
