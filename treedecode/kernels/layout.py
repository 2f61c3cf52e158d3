"""Where a token's bytes lie. The same on every device; cpu/layout.h and cuda/cache.cuh address it."""

import struct

import numpy as np

from .abi import BLOCK_BYTES, DTYPE_CODES, NUMPY_DTYPES, PAGE_TILES, STATE_TRAILER, TILE_TOKENS


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def stored_dim(dim: int) -> int:
    return divide_up(dim, 16) * 16


class Layout:
    """A tile is 16 tokens of one KV head: their keys, their values and, if 8-bit, a pair of scales for each.
    With `values_in_keys` the keys' rows serve as the values' too.

    A shard's tiles are ordered by page, then head, then token, and fill its blocks in that order.
    """

    def __init__(self, dtype: str, kv_heads: int, head_dim: int, value_dim: int, values_in_keys: bool = False) -> None:
        self.dtype, self.kv_heads, self.head_dim, self.value_dim = dtype, kv_heads, head_dim, value_dim
        self.item_bytes = NUMPY_DTYPES[dtype].itemsize
        self.quantized = self.item_bytes == 1
        self.stored_dims = stored_dim(head_dim), stored_dim(value_dim)
        key_bytes, value_bytes = (dim * self.item_bytes for dim in self.stored_dims)
        self.values_in_keys = values_in_keys
        self.values_offset = 0 if values_in_keys else TILE_TOKENS * key_bytes
        self.value_stride = key_bytes if values_in_keys else value_bytes
        self.scales_offset = self.values_offset + TILE_TOKENS * self.value_stride
        self.tile_bytes = self.scales_offset + (8 * TILE_TOKENS if self.quantized else 0)
        self.block_tiles = BLOCK_BYTES // self.tile_bytes
        self.page_tiles = PAGE_TILES * kv_heads
        self.state_width = self.stored_dims[1] + STATE_TRAILER
        offsets = self.values_offset, self.value_stride, self.scales_offset, self.tile_bytes, self.block_tiles
        self.packed = struct.pack("9i", DTYPE_CODES[dtype], self.item_bytes, *self.stored_dims, *offsets)

    def first_block(self, page: int) -> int:
        """The index, within a shard, of the block where a local page begins."""
        return page * self.page_tiles // self.block_tiles

    def blocks_for(self, pages: int) -> int:
        return divide_up(pages * self.page_tiles, self.block_tiles)

    def unpack(self, blocks: np.ndarray, first_page: int, pages: int) -> tuple[np.ndarray, np.ndarray]:
        """Keys and values [pages, PAGE_TOKENS, kv_heads, dim] from the bytes of the blocks that hold those pages.

        8-bit codes come back as the float32 values that they stand for.
        """
        tiles = blocks[:, : self.block_tiles * self.tile_bytes].reshape(-1, self.tile_bytes)
        tiles = tiles[first_page * self.page_tiles % self.block_tiles :][: pages * self.page_tiles]

        def by_token(start: int, stop: int, dtype: np.dtype) -> np.ndarray:
            rows = np.ascontiguousarray(tiles[:, start:stop]).view(dtype)
            return rows.reshape(pages, self.kv_heads, PAGE_TILES * TILE_TOKENS, -1).swapaxes(1, 2)

        k = by_token(0, self.values_offset or self.scales_offset, NUMPY_DTYPES[self.dtype])[..., : self.head_dim]
        v = by_token(self.values_offset, self.scales_offset, NUMPY_DTYPES[self.dtype])[..., : self.value_dim]
        if not self.quantized:
            return k, v
        scales = by_token(self.scales_offset, self.tile_bytes, NUMPY_DTYPES["float32"])
        with np.errstate(all="ignore"):  # slots beyond the length hold stale bytes
            return k.astype(np.float32) * scales[..., :1], v.astype(np.float32) * scales[..., 1:]
