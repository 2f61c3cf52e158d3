"""Assigns the pages of a layer to ranks."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from ..comm.mesh import Mesh
from ..kernels.abi import PAGE_TOKENS, STRIPES
from ..kernels.layout import divide_up

NEVER = 1 << 40  # This page lies beyond the end of any sequence.


def stripes_of(place: int, ranks: int) -> range:
    """Returns the stripes of a reproducible sequence that go to the rank at `place` in the round-robin order."""
    return range(place * STRIPES // ranks, (place + 1) * STRIPES // ranks)


@dataclass(frozen=True)
class Placement:
    """Says which pages of a layer this rank holds. Forks inherit it.

    Pages go round-robin to the ranks of a head group, starting at `first_rank`. In each round of `period` pages, this
    rank gets those at the offsets `held`. A striped layer has rounds of STRIPES pages, whatever the rank count. The
    pages from `spill_page` on go to the spare ranks.
    """

    mesh: Mesh
    first_rank: int
    striped: bool = False
    spill_page: int = NEVER

    def period_at(self, page: int) -> int:
        return STRIPES if self.striped else self.mesh.shard_counts[page >= self.spill_page]

    @functools.cached_property
    def period(self) -> int:
        return STRIPES if self.striped else self.mesh.shard_counts[self.mesh.is_spare]

    @functools.cached_property
    def held(self) -> range:
        ranks = self.mesh.shard_counts[self.mesh.is_spare]
        place = (self.mesh.shard - self.first_rank) % ranks
        return stripes_of(place, ranks) if self.striped else range(place, place + 1)

    @functools.cached_property
    def has_sinks(self) -> bool:
        """A sink is one key of the whole sequence, so one rank of each head group counts it."""
        return 0 in self.held if self.striped else self.mesh.leads_group

    @functools.cached_property
    def _token_counts(self) -> tuple[int, ...]:
        return tuple(PAGE_TOKENS * pages for pages in (self.period, self.held.start, len(self.held), self.spill_page))

    def _round_robin_share(self, length: int) -> int:
        period, first, count, _ = self._token_counts
        rounds, rest = divmod(length, period)
        rest -= first
        return rounds * count + (0 if rest < 0 else rest if rest < count else count)

    def local_tokens(self, length: int) -> int:
        """Returns how many of the first `length` tokens this rank holds."""
        spill = self._token_counts[3]
        if self.mesh.is_spare:
            return self._round_robin_share(length) - self._round_robin_share(spill) if length > spill else 0
        return self._round_robin_share(length if length < spill else spill)

    def local_pages(self, length: int) -> int:
        return divide_up(self.local_tokens(length), PAGE_TOKENS)

    def holds(self, page: int) -> bool:
        return page % self.period in self.held and (page >= self.spill_page) == self.mesh.is_spare

    def positions(self, first: int, stop: int) -> np.ndarray:
        """Returns the global position of the first token of each local page in [first, stop)."""
        skipped = self._round_robin_share(self.spill_page * PAGE_TOKENS) // PAGE_TOKENS if self.mesh.is_spare else 0
        rounds, places = divmod(np.arange(first, stop, dtype=np.int32) + skipped, len(self.held))
        return (rounds * self.period + self.held.start + places) * PAGE_TOKENS

    def most_pages(self, start: int, stop: int) -> int:
        """Returns an upper bound on the pages that any one rank holds of the tokens [start, stop)."""
        pages, ranks = divide_up(stop, PAGE_TOKENS) - start // PAGE_TOKENS, min(self.mesh.shard_counts)
        if self.striped:
            return min(pages, divide_up(pages, STRIPES) * divide_up(STRIPES, ranks))
        return divide_up(pages, ranks)

    def spilling_at(self, page: int) -> "Placement":
        return replace(self, spill_page=page)

    def cut_to(self, pages: int) -> "Placement":
        """A layer that has shrunk to before its spilled pages may grow on the main ranks again."""
        return self.spilling_at(NEVER) if pages <= self.spill_page < NEVER else self
