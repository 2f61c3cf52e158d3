"""The memory layout of the KV cache. It is the same on every device; see cpu/layout.h and cuda/cache.cuh."""

import functools
import struct

import numpy as np

from .abi import BLOCK_BYTES, DTYPE_CODES, NUMPY_DTYPES, PAGE_TILES, PAGE_TOKENS, STATE_TRAILER, TILE_TOKENS

COPY_BYTES = 1 << 20  # Pages are rearranged in chunks that fit a core's cache.


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def stored_dim(dim: int) -> int:
    return divide_up(dim, 16) * 16


class Layout:
    """A tile is 16 tokens of one KV head: their keys, their values and, if 8-bit, a pair of scales for each.
    With `values_in_keys` the keys' rows serve as the values' too.

    A shard's tiles are ordered by page, then head, then token, and fill its blocks in that order.
    """

    def __init__(
        self,
        dtype: str,
        kv_heads: int,
        head_dim: int,
        value_dim: int,
        values_in_keys: bool = False,
        striped: bool = False,
    ) -> None:
        self.dtype, self.kv_heads, self.head_dim, self.value_dim = dtype, kv_heads, head_dim, value_dim
        self.item_bytes = NUMPY_DTYPES[dtype].itemsize
        self.quantized = self.item_bytes == 1
        self.stored_dims = stored_dim(head_dim), stored_dim(value_dim)
        key_bytes, value_bytes = (dim * self.item_bytes for dim in self.stored_dims)
        self.values_in_keys, self.striped = values_in_keys, striped
        self.values_offset = 0 if values_in_keys else TILE_TOKENS * key_bytes
        self.value_stride = key_bytes if values_in_keys else value_bytes
        self.scales_offset = self.values_offset + TILE_TOKENS * self.value_stride
        self.tile_bytes = self.scales_offset + (8 * TILE_TOKENS if self.quantized else 0)
        self.block_tiles = BLOCK_BYTES // self.tile_bytes
        self.page_tiles = PAGE_TILES * kv_heads
        self.state_width = self.stored_dims[1] + STATE_TRAILER
        self.row_bytes = {"scales": 8} if self.quantized else {}  # These are unpadded, per token and head.
        self.row_bytes["k"] = head_dim * self.item_bytes
        if not values_in_keys:
            self.row_bytes["v"] = value_dim * self.item_bytes
        self.page_bytes = PAGE_TOKENS * kv_heads * sum(self.row_bytes.values())
        self.chunk_pages = max(COPY_BYTES // (self.page_tiles * self.tile_bytes), 1)
        offsets = self.values_offset, self.value_stride, self.scales_offset, self.tile_bytes, self.block_tiles
        self.packed = struct.pack("9i", DTYPE_CODES[dtype], self.item_bytes, *self.stored_dims, *offsets)

    def with_heads(self, kv_heads: int) -> "Layout":
        dims = self.head_dim, self.value_dim, self.values_in_keys
        return shared_layout(self.dtype, kv_heads, *dims, self.striped)

    def first_block(self, page: int) -> int:
        """Returns the index, within a shard, of the block where a local page begins."""
        return page * self.page_tiles // self.block_tiles

    def blocks_for(self, pages: int) -> int:
        return divide_up(pages * self.page_tiles, self.block_tiles)

    def tiles_in(self, blocks: np.ndarray) -> np.ndarray:
        """Returns a view [block, tile, byte] of the blocks."""
        return blocks[:, : self.block_tiles * self.tile_bytes].reshape(len(blocks), self.block_tiles, self.tile_bytes)

    def rows_in(self, tiles: np.ndarray) -> dict[str, np.ndarray]:
        """Returns a view [page, PAGE_TILES, TILE_TOKENS, head, byte] of whole pages for each key of `row_bytes`."""
        spans = {
            "scales": slice(self.scales_offset, self.tile_bytes),
            "k": slice(0, self.values_offset or self.scales_offset),
            "v": slice(self.values_offset, self.scales_offset),
        }
        shape = len(tiles) // self.page_tiles, self.kv_heads, PAGE_TILES, TILE_TOKENS, -1
        return {
            name: tiles[:, spans[name]].reshape(shape)[..., :size].transpose(0, 2, 3, 1, 4)
            for name, size in self.row_bytes.items()
        }

    def new_pages(self, count: int) -> dict[str, np.ndarray]:
        """Allocates an array [page, token, head, byte] for each key of `row_bytes`."""
        shape = count, PAGE_TOKENS, self.kv_heads
        return {name: np.empty((*shape, size), np.uint8) for name, size in self.row_bytes.items()}

    def keys_and_values(self, pages: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the pages' keys and values. An 8-bit cache is dequantized to float32."""
        k = pages["k"].view(NUMPY_DTYPES[self.dtype])
        v = k[..., : self.value_dim] if self.values_in_keys else pages["v"].view(k.dtype)
        if not self.quantized:
            return k, v
        scales = pages["scales"].view(np.float32)
        with np.errstate(all="ignore"):  # Slots beyond the length hold stale bytes.
            return k.astype(np.float32) * scales[..., :1], v.astype(np.float32) * scales[..., 1:]


shared_layout = functools.cache(Layout)  # Equal layouts share one object, so `is` compares them.
