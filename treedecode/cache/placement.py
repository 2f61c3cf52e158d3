"""Which rank holds which page."""

from dataclasses import dataclass

import numpy as np

from ..kernels.abi import PAGE_TOKENS
from ..kernels.layout import divide_up


@dataclass(frozen=True)
class Placement:
    """Deals a sequence's pages round the ranks, beginning at `first_rank`. Forks inherit it."""

    ranks: int
    first_rank: int

    def _first_page(self, rank: int) -> int:
        return (rank - self.first_rank) % self.ranks

    def pages_until_turn(self, rank: int, page: int) -> int:
        """How many pages after that one the rank's next one comes."""
        return (self._first_page(rank) - page) % self.ranks

    def local_tokens(self, rank: int, length: int) -> int:
        """How many of the first `length` tokens the rank holds."""
        rounds, rest = divmod(length, self.ranks * PAGE_TOKENS)
        rest -= self._first_page(rank) * PAGE_TOKENS
        return rounds * PAGE_TOKENS + (0 if rest < 0 else rest if rest < PAGE_TOKENS else PAGE_TOKENS)

    def local_pages(self, rank: int, length: int) -> int:
        return divide_up(self.local_tokens(rank, length), PAGE_TOKENS)

    def positions(self, rank: int, first: int, stop: int) -> np.ndarray:
        """The global position of the first token of each local page in [first, stop)."""
        return (np.arange(first, stop, dtype=np.int32) * self.ranks + self._first_page(rank)) * PAGE_TOKENS

    def most_pages(self, start: int, stop: int) -> int:
        """The most pages that any one rank has among the tokens [start, stop)."""
        return divide_up(divide_up(stop, PAGE_TOKENS) - start // PAGE_TOKENS, self.ranks)
