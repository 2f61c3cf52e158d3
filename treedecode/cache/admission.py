"""Decides alike on every rank whether tokens fit, and where, before anything changes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import CacheFull
from ..kernels.abi import BLOCK_BYTES, PAGE_TOKENS
from ..signals import deferred
from ..sizes import format_size
from .placement import NEVER, Seat
from .pool import Pool
from .shard import Shard

Claim = tuple[Shard, int, int]  # a shard, and the tokens [start, stop) to be written
HEADROOM_SHARE = 64  # pages spill before a main rank is quite full, since forks must still copy theirs there


class Answer(NamedTuple):
    needed: int
    free: int
    capacity: int
    headroom: int | None  # None for a rank whose pages cannot spill

    @property
    def margin(self) -> int:
        return self.free - self.needed - (self.headroom or 0)


class Admission:
    """Keeps a lower bound on the free blocks of the fullest rank. All ranks lower it by the same worst case, so
    they need to ask each other only when it runs out."""

    def __init__(self, pool: Pool, seat: Seat, gather: Callable[[Any], list[Any]]) -> None:
        self._pool, self._gather = pool, gather
        self._headroom = pool.capacity // HEADROOM_SHARE if seat.group_sizes[1:] and not seat.is_spare else None
        self._surely_free = 0

    def admit(self, claims: list[Claim]) -> None:
        """Makes every claim writable, or raises `CacheFull` on every rank."""
        most = sum(shard.most_blocks_needed(start, stop) for shard, start, stop in claims)
        if most <= self._surely_free:
            self._surely_free -= most
        else:
            self._decide(claims)
        if claims:
            with deferred():
                for shard, start, stop in claims:
                    shard.make_writable(start, stop)

    def _ask(self, claims: list[Claim]) -> list[Answer]:
        needed = sum(shard.blocks_needed(start, stop) for shard, start, stop in claims)
        mine = needed, self._pool.free_blocks, self._pool.capacity, self._headroom
        return [Answer(*answer) for answer in self._gather(mine)]

    def _decide(self, claims: list[Claim]) -> None:
        answers, placements = self._ask(claims), [shard.placement for shard, _, _ in claims]
        if crowded := [answer for answer in answers if answer.headroom is not None and answer.margin < 0]:
            _spill(claims, min(answer.margin + answer.needed for answer in crowded))
            answers = self._ask(claims)
        for rank, answer in enumerate(answers):
            if answer.needed > answer.free:
                for (shard, _, _), placement in zip(claims, placements, strict=True):
                    shard.placement = placement
                needs, has, size = (format_size(blocks * BLOCK_BYTES) for blocks in answer[:3])
                raise CacheFull(
                    f"the cache is full: rank {rank} needs {needs} more and has {has} free of {size}. "
                    "Free or truncate a sequence, raise cache_size (--cache-size), or add ranks"
                )
        self._surely_free = max(min(answer.margin for answer in answers), 0)


def _spill(claims: list[Claim], blocks: int) -> None:
    """Shares out so many blocks of each main rank, and leaves all further pages to the spare ranks."""
    for shard, start, stop in claims:
        placement, layout = shard.placement, shard.layout
        local_pages = max(blocks // len(claims) - 2, 0) * layout.block_tiles // layout.page_tiles
        page = max(shard.extent, start // PAGE_TOKENS) + local_pages * placement.period_at(0)
        if placement.spill_page == NEVER and page * PAGE_TOKENS < stop:
            shard.placement = placement.spilling_at(page)
