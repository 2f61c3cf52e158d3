"""One rank's part of one layer of a sequence."""

import numpy as np

from ..kernels.abi import PAGE_TOKENS
from ..kernels.layout import Layout, divide_up
from .placement import Placement
from .pool import Pool


class Shard:
    """Lengths are global and alike on every rank; pages and blocks are this rank's own.

    A shard may write in place below `writable`. It gets there only as the sole holder of the blocks concerned.
    A later fork takes nothing from that: the fork ends where the parent goes on, so only the fork must copy.
    """

    def __init__(self, pool: Pool, layout: Layout, placement: Placement, rank: int) -> None:
        self.pool, self.layout, self.placement, self.rank = pool, layout, placement, rank
        self.length = 0
        self.writable = 0
        self.reserved = 0  # graph replays may grow the length up to this
        self.kept_from = 0  # tokens before this have been dropped
        self._dropped_blocks = 0  # the table's first entries, which this shard no longer holds
        self.filled = 0  # tokens of an open upload, stored beyond `length`
        self.promised = 0  # tokens that the open upload will have
        self.blocks, self.positions = pool.memory.new_table(), pool.memory.new_table()

    def fields(self, length: int) -> tuple[int, ...]:
        """As a `Shard` of abi.h, were it `length` tokens long."""
        local_tokens = self.placement.local_tokens(self.rank, length)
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

    def _block_range(self, start: int, stop: int) -> tuple[int, int]:
        """The indices of the blocks that hold this rank's pages among tokens [start, stop)."""
        first, last = (self.placement.local_tokens(self.rank, length) for length in (start, stop))
        if first >= last:
            return 0, 0
        return self.layout.first_block(first // PAGE_TOKENS), self.layout.blocks_for(divide_up(last, PAGE_TOKENS))

    def most_blocks_needed(self, start: int, stop: int) -> int:
        """A bound on `blocks_needed` that holds on every rank."""
        return self.layout.blocks_for(self.placement.most_pages(start, stop)) + 1

    def blocks_needed(self, start: int, stop: int) -> int:
        """How many blocks `make_writable` would take from the pool."""
        first, last = self._block_range(start, stop)
        return max(last - self.blocks.size, 0) + len(self.pool.shared(self.blocks.values[first:last]))

    def make_writable(self, start: int, stop: int) -> None:
        """Allocates and unshares the pages of tokens [start, stop)."""
        first, last = self._block_range(start, stop)
        for index in first + self.pool.shared(self.blocks.values[first:last]):
            shared, own = self.blocks.values[index : index + 1].copy(), self.pool.take(1)
            self.pool.memory.copy_block(int(shared[0]), int(own[0]))
            self.blocks.write(int(index), own)
            self.pool.release(shared)
        if last > self.blocks.size:
            self.blocks.write(self.blocks.size, self.pool.take(last - self.blocks.size))
        self._list_pages(stop)
        self.writable = max(self.writable, divide_up(stop, PAGE_TOKENS) * PAGE_TOKENS)

    def _list_pages(self, length: int) -> None:
        listed, pages = self.positions.size, self.placement.local_pages(self.rank, length)
        if pages > listed:
            self.positions.write(listed, self.placement.positions(self.rank, listed, pages))

    def release_beyond(self, length: int) -> None:
        """Gives back the pages that hold none of the first `length` tokens."""
        self.positions.size = min(self.positions.size, self.placement.local_pages(self.rank, length))
        kept = self.layout.blocks_for(self.positions.size)
        self.pool.release(self.blocks.values[max(kept, self._dropped_blocks) :])
        self.blocks.size = kept
        self.writable = min(self.writable, length)

    def keep_last(self, tokens: int) -> None:
        """Gives back the pages that hold none of the last so many tokens."""
        self.kept_from = max(self.kept_from, self.length - tokens)
        first = self.layout.first_block(self.placement.local_tokens(self.rank, self.kept_from) // PAGE_TOKENS)
        if first > self._dropped_blocks:
            self.pool.release(self.blocks.values[self._dropped_blocks : first])
            self._dropped_blocks = first

    def fork(self, length: int) -> "Shard":
        fork = Shard(self.pool, self.layout, self.placement, self.rank)
        fork.length = fork.writable = length
        fork._list_pages(length)
        fork.blocks.write(0, self.blocks.values[: self.layout.blocks_for(fork.positions.size)])
        fork.kept_from, fork._dropped_blocks = self.kept_from, self._dropped_blocks
        self.pool.share(fork.blocks.values[fork._dropped_blocks :])
        return fork

    def read_into(self, k: np.ndarray, v: np.ndarray, start: int) -> None:
        """Copies this rank's tokens among [start, start + len(k)) to their places in `k` and `v`."""
        first, last = self._block_range(start, start + len(k))
        if first == last:
            return
        first_page = self.placement.local_tokens(self.rank, start) // PAGE_TOKENS
        pages = self.placement.local_pages(self.rank, start + len(k)) - first_page
        unpacked = self.layout.unpack(self.pool.memory.read_blocks(self.blocks.values[first:last]), first_page, pages)
        places = self.positions.values[first_page : first_page + pages, None] + np.arange(PAGE_TOKENS) - start
        wanted = (places >= 0) & (places < len(k))
        k[places[wanted]], v[places[wanted]] = unpacked[0][wanted], unpacked[1][wanted]
