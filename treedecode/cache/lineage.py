"""Tracks the prefixes that shards share, so that a checkpoint writes only new tokens, and shared ones only once."""

from collections.abc import Iterator
from typing import Generic, TypeVar

Entry = TypeVar("Entry")


class Branch:
    """Stands for the tokens that one shard wrote from `start` on. Earlier tokens belong to its parent."""

    __slots__ = ("parent", "shared_until", "start")

    def __init__(self, parent: "Branch | None" = None, start: int = 0) -> None:
        self.parent, self.start = parent, start
        self.shared_until = start  # Forks and checkpoints rely on the tokens before this position not changing.

    def fork(self, length: int) -> "Branch":
        holder = self
        while holder.parent and holder.start >= length:
            holder = holder.parent
        if length > holder.shared_until:  # This is never true for a save's fork, so its thread writes nothing here.
            holder.shared_until = length
        return Branch(holder, length)

    def truncated(self, length: int) -> "Branch":
        return self if length >= self.shared_until else self.fork(length)

    def spans(self, length: int) -> Iterator[tuple["Branch", int]]:
        """Yields the branches that hold the first `length` tokens, last first, each with its end position."""
        branch = self
        while branch.parent:
            yield branch, length
            branch, length = branch.parent, min(length, branch.start)
        yield branch, length


class Prefixes(Generic[Entry]):
    """Finds the added token sequence that shares the longest prefix with a given one."""

    def __init__(self) -> None:
        self._furthest: dict[Branch, tuple[int, Entry]] = {}

    def add(self, branch: Branch, length: int, entry: Entry) -> None:
        for holder, stop in branch.fork(length).spans(length):
            if holder in self._furthest and self._furthest[holder][0] >= stop:
                return
            self._furthest[holder] = stop, entry

    def longest(self, branch: Branch, length: int) -> tuple[int, Entry | None]:
        for holder, stop in branch.spans(length):
            if holder in self._furthest:
                their_stop, entry = self._furthest[holder]
                return min(stop, their_stop), entry
        return 0, None
