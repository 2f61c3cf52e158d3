"""One rank's part of one layer of a sequence, or of several layers that grow together."""

import numpy as np

from ..kernels.abi import PAGE_TOKENS
from ..kernels.layout import Layout, divide_up
from ..signals import deferred
from .lineage import Branch
from .placement import Placement
from .pool import Pool

POSITIONS_AHEAD = 32  # Uploading them for each new page would slow the step that needs it.


class Shard:
    """Lengths count the tokens of all ranks, and are the same on each. Pages and blocks are this rank's own. The table
    `blocks` has a row for each of `layers`.

    A shard may write in place below `writable`, which grows only over blocks that no other shard holds. A later fork
    does not lower it: the parent writes only beyond the fork's end, so only the fork must copy on write.
    """

    def __init__(self, pool: Pool, layout: Layout, placement: Placement, layers: tuple[int, ...]) -> None:
        self.pool, self.layout, self.placement, self.layers = pool, layout, placement, layers
        self.length = 0
        self.writable = 0
        self.extent = 0  # This many pages are allocated on all ranks together.
        self.reserved = 0  # CUDA graph replays may grow the length up to this.
        self.kept_from = 0  # The tokens before this position have been dropped.
        self.held_from = 0  # The pages before this position have gone back to the pool.
        self._dropped_blocks = 0  # The blocks in this many leading columns of the table have been released.
        self._positions_known = 0  # The table holds this many positions, although it may list fewer pages.
        self.filled = 0  # An open upload has stored this many tokens beyond `length`.
        self.promised = 0  # The open upload will store this many tokens in all.
        self.branches = [Branch() for _ in layers]
        self.blocks, self.positions = pool.memory.new_table(len(layers)), pool.memory.new_table(1)

    def fields(self, length: int, row: int = 0) -> tuple[int, ...]:
        """Returns a `Shard` of abi.h for one of the layers, as it is when `length` tokens long."""
        blocks, positions, local_tokens = self.blocks, self.positions, self.placement.local_tokens(length)
        address = blocks.address + 4 * row * blocks.stride
        return address, positions.address, positions.size, local_tokens, length, self.kept_from, 0, 0

    def regrouped(self, layers: tuple[int, ...], blocks: np.ndarray, branches: list[Branch]) -> "Shard":
        """Returns a shard in this one's state that takes over the given rows of blocks."""
        shard = Shard(self.pool, self.layout, self.placement, layers)
        own = {"layers": layers, "branches": branches, "blocks": shard.blocks, "positions": shard.positions}
        for name, value in (vars(self) | own).items():
            setattr(shard, name, value)
        shard._positions_known = 0
        shard.blocks.write(0, blocks)
        shard.positions.write(0, self.positions.values)
        return shard

    def local_page_range(self, start: int, stop: int) -> range:
        """Returns this rank's pages that hold any of the tokens [start, stop)."""
        first, last = (self.placement.local_tokens(length) for length in (start, stop))
        return range(first // PAGE_TOKENS, divide_up(last, PAGE_TOKENS)) if first < last else range(0)

    def block_span(self, pages: range) -> slice:
        return slice(self.layout.first_block(pages.start), self.layout.blocks_for(pages.stop))

    def blocks_of(self, start: int, stop: int) -> list[int]:
        """Returns the blocks allocated so far that hold any of the tokens [start, stop)."""
        return self.blocks.values[:, self.block_span(self.local_page_range(start, stop))].ravel().tolist()

    def _missing_blocks(self, length: int) -> int:
        return max(self.layout.blocks_for(self.placement.local_pages(length)) - self.blocks.size, 0)

    def most_blocks_needed(self, start: int, stop: int) -> int:
        """Returns a bound on `blocks_needed` that holds on every rank."""
        return len(self.layers) * (self.layout.blocks_for(self.placement.most_pages(start, stop)) + 1)

    def blocks_needed(self, start: int, stop: int) -> int:
        """Returns how many blocks `make_writable` would take from the pool."""
        shared = self.pool.is_shared(self.blocks.values[:, self.block_span(self.local_page_range(start, stop))])
        return len(self.layers) * self._missing_blocks(stop) + int(shared.sum())

    def make_writable(self, start: int, stop: int) -> None:
        """Allocates the pages of the tokens [start, stop), and copies those that a fork holds too."""
        span = self.block_span(self.local_page_range(start, stop))
        if span.start < self.blocks.size and (shared := self.pool.is_shared(held := self.blocks.values[:, span])).any():
            sources = held[shared]
            held[shared] = copies = self.pool.take(len(sources))
            for source, copy in zip(sources.tolist(), copies.tolist(), strict=True):
                self.pool.memory.copy_block(source, copy)
            self.blocks.write(span.start, held)
            self.pool.release(sources)
        if missing := self._missing_blocks(stop):
            self.blocks.write(self.blocks.size, self.pool.take(missing * len(self.layers)).reshape(-1, missing))
        self._extend_positions(stop)
        # With no tokens to write, the last page has not been unshared.
        self.writable = max(self.writable, divide_up(stop, PAGE_TOKENS) * PAGE_TOKENS if start < stop else stop)

    def _extend_positions(self, length: int) -> None:
        self.extent = max(self.extent, divide_up(length, PAGE_TOKENS))
        listed, pages = self.positions.size, self.placement.local_pages(length)
        if pages > max(listed, self._positions_known):
            ahead = 0 if self.placement.mesh.is_spare else POSITIONS_AHEAD  # A spare rank's depend on the spill.
            self.positions.write(listed, self.placement.positions(listed, pages + ahead))
            self._positions_known = ahead and pages + ahead
        self.positions.size = max(listed, pages)

    def release_beyond(self, length: int) -> None:
        """Gives back the pages that hold none of the first `length` tokens."""
        self.positions.size = min(self.positions.size, self.placement.local_pages(length))
        kept = self.layout.blocks_for(self.positions.size)
        self.pool.release(self.blocks.values[:, max(kept, self._dropped_blocks) :])
        self.blocks.size = kept
        self.writable, self.extent = min(self.writable, length), min(self.extent, divide_up(length, PAGE_TOKENS))
        self.placement = self.placement.cut_to(self.extent)

    def truncate(self, length: int) -> None:
        self.length = self.reserved = length
        self.branches = [branch.truncated(length) for branch in self.branches]
        self.release_beyond(length)

    def keep_last(self, tokens: int, hold_pages: bool = False) -> None:
        """Keeps only the last `tokens` tokens. With `hold_pages`, the newly dropped pages are not released yet."""
        before, self.kept_from = self.kept_from, max(self.kept_from, self.length - tokens)
        if self.kept_from > before or not hold_pages:
            self.release_before(before if hold_pages else self.kept_from)

    def release_before(self, position: int) -> None:
        self.held_from, first = position, self._first_block_from(position)
        if first > self._dropped_blocks:
            with deferred():
                self.pool.release(self.blocks.values[:, self._dropped_blocks : first])
                self._dropped_blocks = first

    def _first_block_from(self, position: int) -> int:
        return self.layout.first_block(self.placement.local_tokens(position) // PAGE_TOKENS)

    def skip_to(self, position: int) -> None:
        """Marks the tokens before `position` as dropped in an empty shard. `make_writable` must follow."""
        self.kept_from = self.held_from = position
        self._dropped_blocks = self._first_block_from(position)
        self.blocks.write(0, np.zeros(self._dropped_blocks, np.int32))

    def fork(self, length: int) -> "Shard":
        fork = Shard(self.pool, self.layout, self.placement.cut_to(divide_up(length, PAGE_TOKENS)), self.layers)
        if not length:  # An empty shard has dropped nothing.
            return fork
        fork.length = fork.writable = length
        fork._extend_positions(length)
        fork.blocks.write(0, self.blocks.values[:, : self.layout.blocks_for(fork.positions.size)])
        fork.kept_from, fork.held_from, fork._dropped_blocks = self.kept_from, self.held_from, self._dropped_blocks
        fork.branches = [branch.fork(length) for branch in self.branches]
        self.pool.share(fork.blocks.values[:, fork._dropped_blocks :])
        return fork
