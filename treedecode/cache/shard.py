"""One rank's part of one layer of a sequence."""

import numpy as np

from ..kernels.abi import PAGE_TOKENS
from ..kernels.layout import Layout, divide_up
from ..signals import deferred
from .lineage import Branch
from .placement import Placement
from .pool import Pool


class Shard:
    """Lengths are global and alike on every rank; pages and blocks are this rank's own.

    A shard may write in place below `writable`. It gets there only as the sole holder of the blocks concerned.
    A later fork takes nothing from that: the fork ends where the parent goes on, so only the fork must copy.
    """

    def __init__(self, pool: Pool, layout: Layout, placement: Placement) -> None:
        self.pool, self.layout, self.placement = pool, layout, placement
        self.length = 0
        self.writable = 0
        self.extent = 0  # the pages allocated, on all ranks
        self.reserved = 0  # graph replays may grow the length up to this
        self.kept_from = 0  # tokens before this have been dropped
        self.held_from = 0  # and the pages before this have been given back
        self._dropped_blocks = 0  # the table's first entries, which this shard no longer holds
        self.filled = 0  # tokens of an open upload, stored beyond `length`
        self.promised = 0  # tokens that the open upload will have
        self.branch = Branch()
        self.blocks, self.positions = pool.memory.new_table(), pool.memory.new_table()

    def fields(self, length: int) -> tuple[int, ...]:
        """As a `Shard` of abi.h, were it `length` tokens long."""
        local_tokens = self.placement.local_tokens(length)
        return (
            self.blocks.address,
            self.positions.address,
            self.positions.size,
            local_tokens,
            length,
            self.reserved,
            0,
            self.kept_from,
        )

    def local_page_range(self, start: int, stop: int) -> range:
        """This rank's pages that hold any of tokens [start, stop)."""
        first, last = (self.placement.local_tokens(length) for length in (start, stop))
        return range(first // PAGE_TOKENS, divide_up(last, PAGE_TOKENS)) if first < last else range(0)

    def _block_span(self, pages: range) -> slice:
        return slice(self.layout.first_block(pages.start), self.layout.blocks_for(pages.stop))

    def blocks_of(self, start: int, stop: int) -> list[int]:
        """Those allocated so far that hold any of tokens [start, stop)."""
        return self.blocks.values[self._block_span(self.local_page_range(start, stop))].tolist()

    def _shared_blocks(self, start: int, stop: int) -> np.ndarray:
        span = self._block_span(self.local_page_range(start, stop))
        return span.start + self.pool.shared(self.blocks.values[span])

    def _missing_blocks(self, length: int) -> int:
        return max(self.layout.blocks_for(self.placement.local_pages(length)) - self.blocks.size, 0)

    def most_blocks_needed(self, start: int, stop: int) -> int:
        """A bound on `blocks_needed` that holds on every rank."""
        return self.layout.blocks_for(self.placement.most_pages(start, stop)) + 1

    def blocks_needed(self, start: int, stop: int) -> int:
        """How many blocks `make_writable` would take from the pool."""
        return self._missing_blocks(stop) + len(self._shared_blocks(start, stop))

    def make_writable(self, start: int, stop: int) -> None:
        """Allocates and unshares the pages of tokens [start, stop)."""
        for index in self._shared_blocks(start, stop):
            shared, own = self.blocks.values[index : index + 1].copy(), self.pool.take(1)
            self.pool.memory.copy_block(int(shared[0]), int(own[0]))
            self.blocks.write(int(index), own)
            self.pool.release(shared)
        if missing := self._missing_blocks(stop):
            self.blocks.write(self.blocks.size, self.pool.take(missing))
        self._list_pages(stop)
        # With no tokens to write, the last page has not been unshared.
        self.writable = max(self.writable, divide_up(stop, PAGE_TOKENS) * PAGE_TOKENS if start < stop else stop)

    def _list_pages(self, length: int) -> None:
        self.extent = max(self.extent, divide_up(length, PAGE_TOKENS))
        listed, pages = self.positions.size, self.placement.local_pages(length)
        if pages > listed:
            self.positions.write(listed, self.placement.positions(listed, pages))

    def release_beyond(self, length: int) -> None:
        """Gives back the pages that hold none of the first `length` tokens."""
        self.positions.size = min(self.positions.size, self.placement.local_pages(length))
        kept = self.layout.blocks_for(self.positions.size)
        self.pool.release(self.blocks.values[max(kept, self._dropped_blocks) :])
        self.blocks.size = kept
        self.writable, self.extent = min(self.writable, length), min(self.extent, divide_up(length, PAGE_TOKENS))
        self.placement = self.placement.cut_to(self.extent)

    def truncate(self, length: int) -> None:
        self.length, self.reserved, self.branch = length, min(self.reserved, length), self.branch.truncated(length)
        self.release_beyond(length)

    def keep_last(self, tokens: int, hold_pages: bool = False) -> None:
        """Drops all but the last so many tokens. With `hold_pages` the newly dropped keep their pages for now."""
        before, self.kept_from = self.kept_from, max(self.kept_from, self.length - tokens)
        if self.kept_from > before or not hold_pages:
            self.release_before(before if hold_pages else self.kept_from)

    def release_before(self, position: int) -> None:
        self.held_from, first = position, self._first_block_from(position)
        if first > self._dropped_blocks:
            with deferred():
                self.pool.release(self.blocks.values[self._dropped_blocks : first])
                self._dropped_blocks = first

    def _first_block_from(self, position: int) -> int:
        return self.layout.first_block(self.placement.local_tokens(position) // PAGE_TOKENS)

    def skip_to(self, position: int) -> None:
        """Makes an empty shard one that has dropped the tokens before `position`. `make_writable` must follow."""
        self.kept_from = self.held_from = position
        self._dropped_blocks = self._first_block_from(position)
        self.blocks.write(0, np.zeros(self._dropped_blocks, np.int32))

    def fork(self, length: int) -> "Shard":
        fork = Shard(self.pool, self.layout, self.placement.cut_to(divide_up(length, PAGE_TOKENS)))
        fork.length = fork.writable = length
        fork._list_pages(length)
        fork.blocks.write(0, self.blocks.values[: self.layout.blocks_for(fork.positions.size)])
        fork.kept_from, fork.held_from, fork._dropped_blocks = self.kept_from, self.held_from, self._dropped_blocks
        fork.branch = self.branch.fork(length)
        self.pool.share(fork.blocks.values[fork._dropped_blocks :])
        return fork

    def _tiles_of(self, first_page: int, pages: int) -> tuple[np.ndarray, slice]:
        """The blocks that hold some local pages, and which of their tiles those are."""
        first = first_page * self.layout.page_tiles % self.layout.block_tiles
        blocks = self.blocks.values[self._block_span(range(first_page, first_page + pages))]
        return blocks, slice(first, first + pages * self.layout.page_tiles)

    def copy_pages_out(self, first_page: int, pages: dict[str, np.ndarray]) -> None:
        """Fills `pages`, which are as from `Layout.new_pages`."""
        blocks, wanted = self._tiles_of(first_page, len(pages["k"]))
        tiles = self.layout.tiles_in(self.pool.memory.read_blocks(blocks)).reshape(-1, self.layout.tile_bytes)
        for name, rows in self.layout.rows_in(tiles[wanted]).items():
            pages[name].reshape(rows.shape)[...] = rows

    def copy_pages_in(self, first_page: int, pages: dict[str, np.ndarray]) -> None:
        """The pages must be writable. Later ones that begin in their last block are overwritten."""
        (blocks, wanted), layout = self._tiles_of(first_page, len(pages["k"])), self.layout
        tiles = np.zeros((len(blocks) * layout.block_tiles, layout.tile_bytes), np.uint8)
        if wanted.start:
            tiles[: wanted.start] = layout.tiles_in(self.pool.memory.read_blocks(blocks[:1]))[0, : wanted.start]
        for name, rows in layout.rows_in(tiles[wanted]).items():
            rows[...] = pages[name].reshape(rows.shape)
        self.pool.memory.write_blocks(blocks, tiles.reshape(len(blocks), -1))

    def read_into(self, k: np.ndarray, v: np.ndarray, start: int) -> None:
        """Copies this rank's tokens among [start, start + len(k)) to their places in `k` and `v`."""
        local, heads = self.local_page_range(start, start + len(k)), self.placement.seat.heads(k.shape[1])
        if not local:
            return
        pages = self.layout.new_pages(len(local))
        self.copy_pages_out(local.start, pages)
        places = self.positions.values[local.start : local.stop, None] + np.arange(PAGE_TOKENS) - start
        wanted = (places >= 0) & (places < len(k))
        for target, tensor in zip((k, v), self.layout.keys_and_values(pages), strict=True):
            target[places[wanted], heads] = tensor[wanted]
