"""Decides whether new tokens fit, and where. Every rank reaches the same decision, before anything changes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..comm.mesh import Mesh
from ..errors import CacheFull
from ..kernels.abi import BLOCK_BYTES, PAGE_TOKENS
from ..signals import deferred
from ..sizes import format_size
from .placement import NEVER
from .pool import Pool
from .shard import Shard

HEADROOM_SHARE = 64  # A main rank keeps 1/64 of its pool free of new pages, for the copy-on-write of forks.


class Claim(NamedTuple):
    """Asks for room to write the tokens [start, stop) of a shard."""

    shard: Shard
    start: int
    stop: int


class RankUsage(NamedTuple):
    needed: int
    free: int
    capacity: int
    headroom: int | None  # It is None for a rank that cannot spill pages to spare ranks.

    @property
    def margin(self) -> int:
        return self.free - self.needed - (self.headroom or 0)


class Admission:
    """Keeps a lower bound on the free blocks of the fullest rank. All ranks lower it by the same worst case, so
    they need to ask each other only when it runs out."""

    def __init__(self, pool: Pool, mesh: Mesh, gather: Callable[[Any], list[Any]]) -> None:
        self._pool, self._gather = pool, gather
        self._headroom = pool.capacity // HEADROOM_SHARE if mesh.has_spares and not mesh.is_spare else None
        self._free_lower_bound = 0

    def forget_bound(self) -> None:
        self._free_lower_bound = 0

    def admit_generously(self, claims: list[Claim]) -> None:
        """Adds a page to each claim while there is surely room, so that a growing sequence needs half as many."""
        larger = [Claim(shard, start, stop + PAGE_TOKENS) for shard, start, stop in claims]
        fits = sum(shard.most_blocks_needed(start, stop) for shard, start, stop in larger) <= self._free_lower_bound
        self.admit(larger if fits else claims)

    def admit(self, claims: list[Claim]) -> None:
        """Makes every claim writable, or raises `CacheFull` on every rank."""
        most = sum(shard.most_blocks_needed(start, stop) for shard, start, stop in claims)
        if most <= self._free_lower_bound:
            self._free_lower_bound -= most
        else:
            self._check_all_ranks(claims)
        if claims:
            with deferred():
                for shard, start, stop in claims:
                    shard.make_writable(start, stop)

    def _gather_usage(self, claims: list[Claim]) -> list[RankUsage]:
        needed = sum(shard.blocks_needed(start, stop) for shard, start, stop in claims)
        mine = needed, self._pool.free_blocks, self._pool.capacity, self._headroom
        return [RankUsage(*usage) for usage in self._gather(mine)]

    def _check_all_ranks(self, claims: list[Claim]) -> None:
        usages, placements = self._gather_usage(claims), [shard.placement for shard, _, _ in claims]
        if crowded := [usage for usage in usages if usage.headroom is not None and usage.margin < 0]:
            _spill(claims, min(usage.margin + usage.needed for usage in crowded))
            usages = self._gather_usage(claims)
        for rank, usage in enumerate(usages):
            if usage.needed > usage.free:
                for (shard, _, _), placement in zip(claims, placements, strict=True):
                    shard.placement = placement
                needs, has, size = (format_size(blocks * BLOCK_BYTES) for blocks in usage[:3])
                raise CacheFull(
                    f"the cache is full: rank {rank} needs {needs} more and has {has} free of {size}. "
                    "Free or truncate a sequence, raise cache_size (--cache-size), or add ranks"
                )
        self._free_lower_bound = max(min(usage.margin for usage in usages), 0)


def _spill(claims: list[Claim], blocks: int) -> None:
    """Divides `blocks` blocks of each main rank among the claims, and sends all further pages to the spare ranks."""
    share = blocks // sum(len(claim.shard.layers) for claim in claims)
    for shard, start, stop in claims:
        placement, layout = shard.placement, shard.layout
        local_pages = max(share - 2, 0) * layout.block_tiles // layout.page_tiles
        page = max(shard.extent, start // PAGE_TOKENS) + local_pages * placement.period_at(0)
        if placement.spill_page == NEVER and page * PAGE_TOKENS < stop:
            shard.placement = placement.spilling_at(page)
