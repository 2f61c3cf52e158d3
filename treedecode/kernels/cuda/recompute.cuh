// The slow path that keeps an infinite or NaN value out of the rows that do not see it.
//
// The kernels hide a key by giving it the weight zero, but zero times an infinity or NaN is NaN. Testing every value
// would slow every call. Instead, a warp tests its sums once at the end, and computes its rows again if need be.
//
// `for_each_tile(visit)` must call `visit` with each `KeyTile` that the warp has read. All lanes call these functions.
#pragma once
#include "queries.cuh"
#include "state.cuh"

// The limit is the least float that rounds to infinity in bfloat16, which scaled 8-bit values pass through.
DEVICE bool is_non_finite(float x) { return magnitude_bits(x) >= 0x7f7f8000u; }

DEVICE float stored_key(const KeyTile& tile, int token, int dim) {
  return dim < KEY_DIM ? load_item(tile.address + token * KEY_BYTES, dim, DTYPE) * tile.stored_scale(token, false) : 0;
}

DEVICE float stored_value(const KeyTile& tile, int token, int dim) {
  const char* value = tile.address + VALUES_OFFSET + token * VALUE_STRIDE;
  return dim < VALUE_DIM ? load_item(value, dim, DTYPE) * tile.stored_scale(token, true) : 0;
}

// If this is false, then every row has seen whatever made its sums non-finite, and they are right as they are.
template <class ForEachTile>
DEVICE bool masked_tiles_have_non_finite(ForEachTile for_each_tile) {
  bool found = false;
  for_each_tile([&](const KeyTile& tile) {
#pragma unroll 1
    for (int token = 0; token < TILE_TOKENS && !tile.unmasked && !tile.is_stale(token); token++)
      UNROLL for (int dim = 0; dim < VALUE_DIM; dim += 32)
        found |= is_non_finite(stored_value(tile, token, dim + lane_index()));
  });
  return __any_sync(ALL_LANES, found);
}

// Recomputes one row key by key, skipping masked keys. Passes the result to `emit(dim, state)`, four dims at a time.
template <bool ROUND_QUERY, class ForEachTile, class Emit>
DEVICE void recompute_row(Scene scene, const Array& q, const Row& row, ForEachTile for_each_tile, Emit emit) {
  constexpr int STATES = divide_up(VALUE_DIM, 4 * 32);
  auto first_dim = [](int i) { return 4 * (32 * i + lane_index()); };
  WarpRow<KEY_DIM> query(q, row.token, row.head, scene.step->head_dim);
  if (ROUND_QUERY) query.round_as_operand();
  State states[STATES];
  for_each_tile([&](const KeyTile& tile) {
#pragma unroll 1
    for (int token = 0; token < TILE_TOKENS; token++) {
      if (!uniform(is_visible(scene, &row, tile.position + token))) continue;
      float product = 0;
      UNROLL for (int i = 0; i < query.COUNT; i++) product += query.x[i] * stored_key(tile, token, query.dim(i));
      UNROLL for (int distance = 16; distance; distance /= 2) product += from_lane_xor(product, distance);
      const float score = tile.score<false>(row, token, product * scene.step->scale);
      UNROLL for (int i = 0; i < STATES; i++) {
        auto value = [&](int offset) { return stored_value(tile, token, first_dim(i) + offset); };
        states[i] = merge(states[i], {score, 1, {value(0), value(1), value(2), value(3)}});
      }
    }
  });
  UNROLL for (int i = 0; i < STATES; i++)
    if (first_dim(i) < VALUE_DIM) emit(first_dim(i), states[i]);
}
