"""Decides alike on every rank whether tokens fit, before anything changes."""

from collections.abc import Callable

from ..errors import CacheFull
from ..kernels.abi import BLOCK_BYTES
from ..sizes import format_size
from .pool import Pool
from .shard import Shard

Claim = tuple[Shard, int, int]  # a shard, and the tokens [start, stop) to be written


class Admission:
    """Keeps a lower bound on the free blocks of the fullest rank. All ranks lower it by the same worst case, so
    they need to ask each other only when it runs out."""

    def __init__(self, pool: Pool, gather: Callable[[list[int]], list[list[int]]]) -> None:
        self._pool, self._gather = pool, gather
        self._surely_free = 0

    def admit(self, claims: list[Claim]) -> None:
        """Makes every claim writable, or raises `CacheFull` on every rank."""
        most = sum(shard.most_blocks_needed(start, stop) for shard, start, stop in claims)
        if most <= self._surely_free:
            self._surely_free -= most
        else:
            self._ask(sum(shard.blocks_needed(start, stop) for shard, start, stop in claims))
        for shard, start, stop in claims:
            shard.make_writable(start, stop)

    def _ask(self, needed_here: int) -> None:
        answers = self._gather([needed_here, self._pool.free_blocks, self._pool.capacity])
        for rank, (needed, free, capacity) in enumerate(answers):
            if needed > free:
                needs, has, size = (format_size(blocks * BLOCK_BYTES) for blocks in (needed, free, capacity))
                raise CacheFull(
                    f"the cache is full: rank {rank} needs {needs} more and has {has} free of {size}. "
                    "Free or truncate a sequence, raise cache_size (--cache-size), or add ranks"
                )
        self._surely_free = min(free - needed for needed, free, _ in answers)
