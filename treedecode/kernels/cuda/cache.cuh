// The cache's layout for the DTYPE, KEY_DIM and VALUE_DIM being compiled, and the storing of new tokens.
// Those dims are the stored ones: multiples of 16, padded with zeros. layout.py describes the same layout.
#pragma once
#include "device.cuh"
#include "masking.h"

constexpr int ITEM_BYTES = DTYPE == FLOAT32 ? 4 : DTYPE == FLOAT16 || DTYPE == BFLOAT16 ? 2 : 1;
constexpr bool QUANTIZED = ITEM_BYTES == 1;
constexpr int KEY_BYTES = KEY_DIM * ITEM_BYTES, VALUE_BYTES = VALUE_DIM * ITEM_BYTES;
constexpr int VALUES_OFFSET = VALUES_IN_KEYS ? 0 : TILE_TOKENS * KEY_BYTES;
constexpr int VALUE_STRIDE = VALUES_IN_KEYS ? KEY_BYTES : VALUE_BYTES;
constexpr int SCALES_OFFSET = VALUES_OFFSET + TILE_TOKENS * VALUE_STRIDE;  // per token: the key's, the value's
constexpr int TILE_BYTES = SCALES_OFFSET + (QUANTIZED ? TILE_TOKENS * 8 : 0);
constexpr int BLOCK_TILES = BLOCK_BYTES / TILE_BYTES;
constexpr int STATE_WIDTH = VALUE_DIM + STATE_TRAILER;
constexpr int SPLIT_WIDTH = round_up(STATE_WIDTH, 8);  // A prefill kernel's states fill whole sectors of L2.
constexpr int CHUNK_DIMS = 16 / ITEM_BYTES;  // The widest load covers this many dims.
constexpr bool WIDE = KEY_DIM > 256 || VALUE_DIM > 256;  // A whole tile does not fit a warp's registers.
constexpr bool HALF_QUERIES = DTYPE != BFLOAT16;  // Tensor cores get float16, in which 8-bit codes are exact.
static_assert(KEY_DIM % 16 == 0 && VALUE_DIM % 16 == 0 && BLOCK_TILES > 0);

struct TilePlace {
  int block;
  unsigned offset;

  DEVICE char* address(const Step& step) const { return step.pool + (long long)block * BLOCK_BYTES + offset; }
};

// `tile` counts a head's tiles within the shard.
DEVICE TilePlace tile_place(const Step& step, const int* blocks, int head, unsigned tile) {
  unsigned index = (tile / PAGE_TILES * step.kv_heads + head) * PAGE_TILES + tile % PAGE_TILES;
  return {__ldg(blocks + index / BLOCK_TILES), index % BLOCK_TILES * TILE_BYTES};
}

DEVICE char* tile_address(const Step& step, const int* blocks, int head, unsigned tile) {
  return tile_place(step, blocks, head, tile).address(step);
}

DEVICE int slot_position(const int* positions, unsigned slot) {
  return __ldg(positions + slot / PAGE_TOKENS) + slot % PAGE_TOKENS;
}

// Returns a bound on the slots in use after the store. Their positions tell which of them hold new tokens.
DEVICE int slots_after_store(const Shard& shard, int new_tokens) {
  return min(shard.local_tokens + new_tokens, shard.pages * PAGE_TOKENS);
}

// Returns element `i` of a row's packed words, without applying the row's scale.
DEVICE float item_of(const unsigned* words, int i) {
  unsigned bits = words[i * ITEM_BYTES / 4] >> i * ITEM_BYTES % 4 * 8;
  if (DTYPE == FLOAT32) return float_from(bits);
  if (DTYPE == FLOAT16) return from_float16(bits);
  if (DTYPE == BFLOAT16) return from_bfloat16(bits);
  return from_code(bits, DTYPE);
}

// Dividing a query by two to this power brings its largest entry near 2^10, so that any magnitude fits float16.
DEVICE int query_exponent(unsigned largest_magnitude) {
  return HALF_QUERIES ? clamp((int)(largest_magnitude >> 23) - 137, -60, 120) : 0;
}

// Rounds to odd, so that a further rounding to float16 gives the same result as a single one.
DEVICE float narrow(double wide) {
  float toward_zero = __double2float_rz(wide);
  return DTYPE == FLOAT16 ? float_from(bits_of(toward_zero) | (toward_zero != wide)) : (float)wide;
}

// Loads element `dim(i)` of a caller's row into x[i], or 0 if that index is `dims` or more.
template <int COUNT, class Dim>
DEVICE void load_numbers(const Array& array, const char* row, int dims, Dim dim, float (&x)[COUNT]) {
  auto load_all = [&](auto load) {
    UNROLL for (int i = 0; i < COUNT; i++) x[i] = dim(i) < dims ? load(row + dim(i) * array.dim_stride) : 0;
  };
  // The branch is outside the loop so that all loads are in flight together.
  if (array.dtype == BFLOAT16) load_all([](const char* at) { return load_number(at, BFLOAT16); });
  else if (array.dtype == FLOAT16) load_all([](const char* at) { return load_number(at, FLOAT16); });
  else if (array.dtype == FLOAT32) load_all([](const char* at) { return load_number(at, FLOAT32); });
  else load_all([](const char* at) { return narrow(*(const double*)at); });
}

// A row of a caller's array, spread over a warp: lane l holds dims l, l + 32, ...
template <int STORED_DIM>
struct WarpRow {
  static constexpr int COUNT = divide_up(STORED_DIM, 32);
  float x[COUNT];

  WarpRow() = default;
  DEVICE WarpRow(const Array& array, int token, int head, int dims) {
    load_numbers(array, row_of(&array, token, head), dims, [](int i) { return dim(i); }, x);
  }

  static DEVICE int dim(int i) { return lane_index() + 32 * i; }

  DEVICE unsigned largest_magnitude() const {
    unsigned largest = 0;
    UNROLL for (int i = 0; i < COUNT; i++) largest = max(largest, magnitude_bits(x[i]));
    return warp_max(largest);
  }

  // Rounds a query to the 16 bits that the tensor cores use.
  DEVICE void round_as_operand() {
    int exponent = query_exponent(largest_magnitude());
    UNROLL for (float& number : x) {
      float scaled = number * power_of_two(-exponent);
      scaled = HALF_QUERIES ? from_float16(to_float16(scaled)) : from_bfloat16(to_bfloat16(scaled));
      number = scaled * power_of_two(exponent);
    }
  }

  DEVICE void store(char* target, float* scale_target) const {
    float scale = QUANTIZED ? row_scale(largest_magnitude(), DTYPE) : 1;
    if (QUANTIZED && lane_index() <= VALUES_IN_KEYS) scale_target[lane_index()] = scale;
    UNROLL for (int i = 0; i < COUNT; i++) {
      if (dim(i) >= STORED_DIM) break;
      if constexpr (QUANTIZED) target[dim(i)] = quantize(x[i], scale, DTYPE);
      else store_number(target, dim(i), x[i], DTYPE);
    }
  }
};

// A warp stores the key or the value that belongs in `slot`, if one of the new tokens does.
DEVICE void store_slot(const Step& step, const Work& work, const Shard& shard, int head, int slot, bool is_value) {
  int token = slot_position(shard.positions, slot) - shard.length, within = slot % TILE_TOKENS;
  char* tile = tile_address(step, shard.blocks, head, slot / TILE_TOKENS);
  if (token >= work.new_tokens || (is_value && VALUES_IN_KEYS)) return;
  float* scales = (float*)(tile + SCALES_OFFSET) + 2 * within;
  char *key = tile + within * KEY_BYTES, *value = tile + VALUES_OFFSET + within * VALUE_BYTES;
  if (is_value) WarpRow<VALUE_DIM>(work.v, token, head, step.value_dim).store(value, scales + 1);
  else WarpRow<KEY_DIM>(work.k, token, head, step.head_dim).store(key, scales);
}
