// The memory layout of the KV cache. layout.py fills in the structure.
#pragma once
#include "../abi.h"

typedef struct {
  int dtype, item_bytes;
  int key_dim, value_dim;  // These are the stored dims, padded with zeros to a multiple of 16.
  int values_offset, value_stride, scales_offset, tile_bytes, block_tiles;
} Layout;

// Runs a statement with DTYPE as a constant, so that each cache dtype gets loops of its own.
#define FOR_DTYPE(dtype, ...)                                                      \
  switch (dtype) {                                                                 \
    case FLOAT32: { const int DTYPE = FLOAT32; __VA_ARGS__; } break;               \
    case FLOAT16: { const int DTYPE = FLOAT16; __VA_ARGS__; } break;               \
    case BFLOAT16: { const int DTYPE = BFLOAT16; __VA_ARGS__; } break;             \
    case INT8: { const int DTYPE = INT8; __VA_ARGS__; } break;                     \
    case FLOAT8_E4M3: { const int DTYPE = FLOAT8_E4M3; __VA_ARGS__; } break;       \
  }

// `tile` counts a head's tiles within the shard.
static inline char* tile_address(const Step* step, const Layout* layout, const Shard* shard, int head, int tile) {
  unsigned index = ((unsigned)(tile / PAGE_TILES) * step->kv_heads + head) * PAGE_TILES + tile % PAGE_TILES;
  long long block = shard->blocks[index / layout->block_tiles];
  return step->pool + block * BLOCK_BYTES + index % layout->block_tiles * layout->tile_bytes;
}

static inline int slot_position(const Shard* shard, int slot) {
  return shard->positions[slot / PAGE_TOKENS] + slot % PAGE_TOKENS;
}

static inline int state_width(const Layout* layout) { return layout->value_dim + STATE_TRAILER; }

// Stores the new tokens that fall on this rank, and returns its token count after that.
int td_store(const Step* step, const Layout* layout, const Work* work, int threads);
