"""A limit on the memory that the large frames of all clients take together."""

from typing import Generic, TypeVar

from ..protocol.frames import REQUEST, SMALL_BYTES

BUDGET_BYTES = 128 << 20
Owner = TypeVar("Owner")


class MemoryBudget(Generic[Owner]):
    """Grants memory first come, first served. A grant covers a whole frame, so no owner deadlocks halfway."""

    def __init__(self) -> None:
        self.holders: dict[Owner, int] = {}
        self.queue: dict[Owner, None] = {}

    def acquire(self, owner: Owner, size: int, urgent: bool = False) -> bool:
        """Returns whether the owner has the memory. If not, it keeps its place in the queue and must ask again.
        An urgent owner skips the queue, and may exceed the limit by one frame."""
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

    def is_blocked_by(self, owner: Owner) -> bool:
        """Whether this owner holds memory, or a place in the queue, while some owner is waiting."""
        return bool(self.queue) and (owner in self.holders or owner in self.queue)
