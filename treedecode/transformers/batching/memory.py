"""Makes room in the cache by evicting prefixes."""

import bisect
import contextlib
import functools
from collections.abc import Callable

from ...api.geometry import MAX_TOKENS
from ...api.sequence import Sequence
from ...errors import CacheFull, NotFound
from ...kernels.abi import PAGE_TOKENS
from ..cache import ShardedCache
from ..room import CacheRoom
from .prefixes import Node, PrefixIndex

EVICTIONS = 128  # Each eviction frees at least this share of the cache, since asking the ranks for room is slow.


def free_if_there(named: Sequence) -> None:
    with contextlib.suppress(NotFound):  # A client of the service can free any sequence that has a name.
        named.free()


class Memory:
    def __init__(self, cache: ShardedCache, chunk_tokens: int) -> None:
        self._cache, self._room = cache, CacheRoom(cache)
        self._bytes_of = functools.partial(self._room.bytes_per_rank, at_once=chunk_tokens)
        self._capacity = min(rank["capacity_bytes"] for rank in cache.store.stats()["ranks"])
        # A lone request must fit whatever it shares, and it may have to copy the last block of each layer.
        self.capacity_tokens = self._tokens_in(self._capacity - 2 * self._room.bytes_per_rank(1))
        if (switch := cache.traits.rope_switch) and self.capacity_tokens < 2 * (switch + 2 * PAGE_TOKENS):
            self.capacity_tokens = min(self.capacity_tokens, switch)  # At the switch, an answer has both sets of keys.
        self.index = PrefixIndex(self.capacity_tokens, cache.resuming.nearest)
        self.foreign: list[Sequence] = []  # These prefixes of other models go first.
        self.is_saving = False  # While a checkpoint holds the pages, evicting would free none.
        self.is_loading = False  # A stored document holds room, which can be evicted once it has been read.

    @property
    def will_have_room(self) -> bool:
        return self.is_saving or self.is_loading

    def _tokens_in(self, size: int) -> int:
        return max(bisect.bisect(range(MAX_TOKENS), size, key=self._bytes_of) - 1, 0)

    def claim(self, take: Callable[[], object], tokens: int, kept: list[Node], at_any_cost: bool) -> bool:
        """Evicts until `take` succeeds in getting room for so many tokens, and returns whether it did.

        `kept` has the prefixes of the running answers. They go too if the room is wanted `at_any_cost`.
        """
        while True:
            try:
                take()
            except CacheFull:
                if self.is_saving or not self._evict(tokens, kept, at_any_cost):
                    return False
            else:
                return True

    def _evict(self, tokens: int, kept: list[Node], at_any_cost: bool) -> bool:
        if self.foreign:
            while self.foreign:
                free_if_there(self.foreign.pop())
            return True
        missing = tokens - self._tokens_in(self._room.free_bytes())
        # Marks and windows make the count of tokens a poor guide to the bytes that would be freed.
        if missing > self.index.evictable(kept) and not (at_any_cost or self._cache.resuming.uses_marks):
            return False  # The prefixes would be lost in vain.
        count = max(missing, self.capacity_tokens // EVICTIONS, PAGE_TOKENS)
        return self.index.evict(count, kept) or (at_any_cost and self.index.evict(count))
