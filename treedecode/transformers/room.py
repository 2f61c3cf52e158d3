"""Works out how much of the store a model's tokens take, and how much is left."""

import contextlib
import functools

from ..cache import footprint
from ..cache.footprint import CHUNK_TOKENS
from ..errors import CacheFull
from .cache import ShardedCache


class CacheRoom:
    """Asking an engine about its ranks is collective, so all ranks must make the same calls."""

    def __init__(self, cache: ShardedCache) -> None:
        self._cache = cache

    def bytes_per_rank(self, tokens: int, at_once: int = CHUNK_TOKENS) -> int:
        """Returns the most that a rank needs for a row of so many tokens, apart from its marks."""
        return footprint.bytes_per_rank(self._cache.sequences[0]._geometry, self._shards, tokens, at_once)

    def free_bytes(self) -> int:
        """Returns the room on the fullest rank."""
        return min(rank["capacity_bytes"] - rank["used_bytes"] for rank in self._cache.store.stats()["ranks"])

    def mark_rows(self, is_stop: bool) -> None:
        """Marks the rows that are due. That only saves time, so it leaves room for a named document's last marks."""
        resuming = self._cache.resuming
        for seq in self._cache.sequences:
            if resuming.is_due(seq, is_stop) and self.free_bytes() >= 3 * self._mark_bytes:
                with contextlib.suppress(CacheFull):  # Another client may have been quicker.
                    resuming.mark(seq)

    @functools.cached_property
    def _mark_bytes(self) -> int:
        """The most that a mark takes on a rank."""
        states, geometry = self._cache.resuming.states, self._cache.sequences[0]._geometry
        windows = footprint.mark_bytes(geometry, 0) // self._shards + self.bytes_per_rank(1) if geometry.retain else 0
        return windows + footprint.bytes_per_rank(states.geometry, self.ranks, states.tokens, 0)

    @property
    def _shards(self) -> int:
        return self._cache.partition.shards.size if self._cache.partition else self.ranks

    @functools.cached_property
    def ranks(self) -> int:
        return len(self._cache.store.stats()["ranks"])
