"""Which rank holds which heads and which pages."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from ..kernels.abi import PAGE_TOKENS, STRIPES
from ..kernels.layout import divide_up

NEVER = 1 << 40  # a page beyond any sequence


@dataclass(frozen=True)
class Seat:
    """A rank's place in its job. Spare ranks, which run on CPUs, get only the pages that the main ones have no room
    for. Each kind is cut into head groups, and a group's ranks share out the pages of its KV heads."""

    index: int  # within its group
    group_sizes: tuple[int, ...]  # of the main ranks and, if there are any, the spare ones
    head_group: int = 0
    head_groups: int = 1
    is_spare: bool = False

    def heads(self, count: int) -> slice:
        """Its share of so many query or KV heads."""
        return slice(self.head_group * count // self.head_groups, (self.head_group + 1) * count // self.head_groups)


def stripes_of(turn: int, ranks: int) -> range:
    """The stripes of a reproducible sequence that the rank with this turn holds."""
    return range(turn * STRIPES // ranks, (turn + 1) * STRIPES // ranks)


@dataclass(frozen=True)
class Placement:
    """One rank's pages of a layer: those at the places `held` in every round of `period`. Forks inherit it.

    Pages are dealt one by one, beginning at `first_rank`. A striped layer has rounds of STRIPES pages, whatever the
    rank count. From `spill_page` on, the spare ranks take over.
    """

    seat: Seat
    first_rank: int
    striped: bool = False
    spill_page: int = NEVER

    def period_at(self, page: int) -> int:
        return STRIPES if self.striped else self.seat.group_sizes[page >= self.spill_page]

    @functools.cached_property
    def period(self) -> int:
        return STRIPES if self.striped else self.seat.group_sizes[self.seat.is_spare]

    @functools.cached_property
    def held(self) -> range:
        ranks = self.seat.group_sizes[self.seat.is_spare]
        turn = (self.seat.index - self.first_rank) % ranks
        return stripes_of(turn, ranks) if self.striped else range(turn, turn + 1)

    @functools.cached_property
    def has_sinks(self) -> bool:
        """A sink is one key of the whole sequence, so one rank of each head group counts it."""
        return not self.seat.is_spare and (0 in self.held if self.striped else self.seat.index == 0)

    @functools.cached_property
    def _in_tokens(self) -> tuple[int, ...]:
        return tuple(PAGE_TOKENS * pages for pages in (self.period, self.held.start, len(self.held), self.spill_page))

    def _dealt(self, length: int) -> int:
        period, first, count, _ = self._in_tokens
        rounds, rest = divmod(length, period)
        rest -= first
        return rounds * count + (0 if rest < 0 else rest if rest < count else count)

    def local_tokens(self, length: int) -> int:
        """How many of the first `length` tokens this rank holds."""
        spill = self._in_tokens[3]
        if self.seat.is_spare:
            return self._dealt(length) - self._dealt(spill) if length > spill else 0
        return self._dealt(length if length < spill else spill)

    def local_pages(self, length: int) -> int:
        return divide_up(self.local_tokens(length), PAGE_TOKENS)

    def holds(self, page: int) -> bool:
        return page % self.period in self.held and (page >= self.spill_page) == self.seat.is_spare

    def positions(self, first: int, stop: int) -> np.ndarray:
        """The global position of the first token of each local page in [first, stop)."""
        skipped = self._dealt(self.spill_page * PAGE_TOKENS) // PAGE_TOKENS if self.seat.is_spare else 0
        rounds, places = divmod(np.arange(first, stop, dtype=np.int32) + skipped, len(self.held))
        return (rounds * self.period + self.held.start + places) * PAGE_TOKENS

    def most_pages(self, start: int, stop: int) -> int:
        """The most pages that any one rank has among the tokens [start, stop)."""
        pages, ranks = divide_up(stop, PAGE_TOKENS) - start // PAGE_TOKENS, min(self.seat.group_sizes)
        if self.striped:
            return min(pages, divide_up(pages, STRIPES) * divide_up(STRIPES, ranks))
        return divide_up(pages, ranks)

    def spilling_at(self, page: int) -> "Placement":
        return replace(self, spill_page=page)

    def cut_to(self, pages: int) -> "Placement":
        """For a layer that has shrunk to so many pages, and may grow on the main ranks again."""
        return self.spilling_at(NEVER) if pages <= self.spill_page < NEVER else self
