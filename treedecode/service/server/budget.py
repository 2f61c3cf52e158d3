"""A limit on the memory that the large frames of all clients take together."""

from typing import Generic, TypeVar

from ..protocol.frames import REQUEST, SMALL_BYTES

BUDGET_BYTES = 128 << 20
Owner = TypeVar("Owner")


class Budget(Generic[Owner]):
    """Gives room in the order in which it was asked for. Room is for a whole frame, so whoever has it can finish."""

    def __init__(self) -> None:
        self.holders: dict[Owner, int] = {}
        self.queue: dict[Owner, None] = {}

    def acquire(self, owner: Owner, size: int, urgent: bool = False) -> bool:
        """Returns whether the owner has room. If not, it keeps its place in the queue and must ask again.
        An urgent owner passes the queue, and may exceed the limit by one frame."""
        if size <= SMALL_BYTES or owner in self.holders:
            return True
        self.queue.setdefault(owner)
        limit = BUDGET_BYTES + (REQUEST.frame_bytes if urgent else 0)
        if (urgent or next(iter(self.queue)) is owner) and sum(self.holders.values()) + size <= limit:
            del self.queue[owner]
            self.holders[owner] = size
        return owner in self.holders

    def release(self, owner: Owner) -> None:
        self.holders.pop(owner, None)
        self.queue.pop(owner, None)

    def waits_for(self, owner: Owner) -> bool:
        """Whether the queue could move on if this owner were dropped."""
        return bool(self.queue) and (owner in self.holders or owner in self.queue)
