"""Which shards begin with the same tokens. Checkpoints use this to write only what is new, and forks only once."""

from collections.abc import Iterator
from typing import Generic, TypeVar

Entry = TypeVar("Entry")


class Branch:
    """Tokens that one shard wrote, from `start` on. Those before are its parent's."""

    __slots__ = ("lent_until", "parent", "start")

    def __init__(self, parent: "Branch | None" = None, start: int = 0) -> None:
        self.parent, self.start = parent, start
        self.lent_until = start  # others count on the tokens before this staying what they are

    def fork(self, length: int) -> "Branch":
        holder = self
        while holder.parent and holder.start >= length:
            holder = holder.parent
        if length > holder.lent_until:  # never so for a save's frozen copy, whose thread thus changes nothing here
            holder.lent_until = length
        return Branch(holder, length)

    def truncated(self, length: int) -> "Branch":
        return self if length >= self.lent_until else self.fork(length)

    def spans(self, length: int) -> Iterator[tuple["Branch", int]]:
        """The branches that make up the first `length` tokens, last first, and where each stops."""
        branch = self
        while branch.parent:
            yield branch, length
            branch, length = branch.parent, min(length, branch.start)
        yield branch, length


class Prefixes(Generic[Entry]):
    """Finds, among the token sequences added, the one that has the longest beginning in common with another."""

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
