// Writes new keys and values into a shard.
#include <string.h>

#include "../formats.h"
#include "layout.h"

static void quantize_row(const char* row, const Array* array, int dims, int dtype, char* codes, float* scale) {
  unsigned largest = 0;
  for (int dim = 0; dim < dims; dim++) {
    unsigned magnitude = magnitude_bits(load_number(row + dim * array->dim_stride, array->dtype));
    if (magnitude > largest) largest = magnitude;
  }
  *scale = row_scale(largest, dtype);
  for (int dim = 0; dim < dims; dim++)
    codes[dim] = quantize(load_number(row + dim * array->dim_stride, array->dtype), *scale, dtype);
}

// Unless the cache is 8-bit, `array` already has its dtype and adjacent dims.
static void store_row(const Layout* layout, const Array* array, int token, int head, int dims, int stored_dims,
                      char* target, float* scale) {
  const char* row = row_of(array, token, head);
  if (layout->item_bytes == 1) quantize_row(row, array, dims, layout->dtype, target, scale);
  else memcpy(target, row, dims * layout->item_bytes);
  memset(target + dims * layout->item_bytes, 0, (stored_dims - dims) * layout->item_bytes);
}

int td_store(const Step* step, const Layout* layout, const Work* work, int threads) {
  const Shard* shard = &work->shard;
  int first = shard->local_tokens, stop = first;
  while (stop < shard->pages * PAGE_TOKENS && slot_position(shard, stop) < shard->length + work->new_tokens) stop++;
  int key_bytes = layout->key_dim * layout->item_bytes;
#pragma omp parallel for num_threads(threads) if (stop - first > PAGE_TOKENS)
  for (int slot = first; slot < stop; slot++) {
    int token = slot_position(shard, slot) - shard->length, within = slot % TILE_TOKENS;
    for (int head = 0; head < step->kv_heads; head++) {
      char* tile = tile_address(step, layout, shard, head, slot / TILE_TOKENS);
      float* scales = (float*)(tile + layout->scales_offset) + 2 * within;
      store_row(layout, &work->k, token, head, step->head_dim, layout->key_dim, tile + within * key_bytes, scales);
      if (layout->values_offset)
        store_row(layout, &work->v, token, head, step->value_dim, layout->value_dim,
                  tile + layout->values_offset + within * layout->value_stride, scales + 1);
      else if (layout->item_bytes == 1)  // The values are stored in the keys.
        scales[1] = scales[0];
    }
  }
  return stop;
}
