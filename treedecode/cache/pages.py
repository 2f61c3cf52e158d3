"""Copies whole pages between a shard's blocks and host arrays from `Layout.new_pages`."""

import numpy as np

from ..kernels.abi import PAGE_TOKENS
from .shard import Shard

Pages = dict[str, np.ndarray]


def _tiles_of(shard: Shard, row: int, first_page: int, count: int) -> tuple[np.ndarray, slice]:
    """Returns the blocks that hold `count` local pages, and the range of tiles that the pages take in those blocks."""
    first = first_page * shard.layout.page_tiles % shard.layout.block_tiles
    blocks = shard.blocks.values[row, shard.block_span(range(first_page, first_page + count))]
    return blocks, slice(first, first + count * shard.layout.page_tiles)


def copy_out(shard: Shard, first_page: int, pages: Pages, row: int = 0) -> None:
    (blocks, wanted), layout = _tiles_of(shard, row, first_page, len(pages["k"])), shard.layout
    tiles = layout.tiles_in(shard.pool.memory.read_blocks(blocks)).reshape(-1, layout.tile_bytes)
    for name, rows in layout.rows_in(tiles[wanted]).items():
        pages[name].reshape(rows.shape)[...] = rows


def copy_in(shard: Shard, first_page: int, pages: Pages) -> None:
    """The pages must be writable. Later pages that begin in their last block are overwritten."""
    (blocks, wanted), layout = _tiles_of(shard, 0, first_page, len(pages["k"])), shard.layout
    tiles = np.zeros((len(blocks) * layout.block_tiles, layout.tile_bytes), np.uint8)
    if wanted.start:
        tiles[: wanted.start] = layout.tiles_in(shard.pool.memory.read_blocks(blocks[:1]))[0, : wanted.start]
    for name, rows in layout.rows_in(tiles[wanted]).items():
        rows[...] = pages[name].reshape(rows.shape)
    shard.pool.memory.write_blocks(blocks, tiles.reshape(len(blocks), -1))


def read_tokens(shard: Shard, row: int, heads: slice, start: int, k: np.ndarray, v: np.ndarray) -> None:
    """Copies this rank's tokens among [start, start + len(k)) to their places in `k` and `v`."""
    local = shard.local_page_range(start, start + len(k))
    if not local:
        return
    pages = shard.layout.new_pages(len(local))
    copy_out(shard, local.start, pages, row)
    places = shard.positions.values[0, local.start : local.stop, None] + np.arange(PAGE_TOKENS) - start
    wanted = (places >= 0) & (places < len(k))
    for target, tensor in zip((k, v), shard.layout.keys_and_values(pages), strict=True):
        target[places[wanted], heads] = tensor[wanted]
