"""A rank's blocks: equal in size whatever the geometry, and counted so that forks can share them."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

import numpy as np


class Table:
    """A growing list of int32 at an address that kernels can read."""

    def __init__(self) -> None:
        self._values = np.empty(0, np.int32)
        self.size = 0
        self.address = 0

    @property
    def values(self) -> np.ndarray:
        return self._values[: self.size]

    def write(self, start: int, values: np.ndarray) -> None:
        """Replaces or adds entries from `start` on."""
        stop = start + len(values)
        if stop == start:
            return
        moved = stop > len(self._values)
        if moved:
            self._values = np.resize(self._values, max(2 * stop, 128))
        self._values[start:stop] = values
        self.size = max(self.size, stop)
        self._publish(0 if moved else start, self.size if moved else stop, moved)

    def _publish(self, start: int, stop: int, moved: bool) -> None:
        self.address = self._values.ctypes.data


class Memory(Protocol):
    """The device that holds the blocks."""

    def new_table(self) -> Table: ...
    def copy_block(self, source: int, target: int) -> None: ...
    def synchronize(self) -> None: ...

    # Any thread may call these two. They do not wait for earlier work, which `synchronize` does.
    def read_blocks(self, blocks: np.ndarray) -> np.ndarray: ...
    def write_blocks(self, blocks: np.ndarray, contents: np.ndarray) -> None: ...


class Pool:
    def __init__(self, memory: Memory, capacity: int) -> None:
        self.memory, self.capacity = memory, capacity
        self._references = np.zeros(capacity, np.int32)
        # A stack, so that host pages which were touched before are used again before fresh ones.
        self._free = np.arange(capacity - 1, -1, -1, dtype=np.int32)
        self.free_blocks = capacity

    def take(self, count: int) -> np.ndarray:
        self.free_blocks -= count
        blocks = self._free[self.free_blocks : self.free_blocks + count][::-1].copy()
        self._references[blocks] = 1
        return blocks

    def share(self, blocks: np.ndarray) -> None:
        self._references[blocks] += 1

    def shared(self, blocks: np.ndarray) -> np.ndarray:
        """The indices of those of `blocks` that someone else holds too."""
        return np.flatnonzero(self._references[blocks] > 1)

    @contextlib.contextmanager
    def as_sole_holder(self, blocks: list[int]) -> Iterator[None]:
        """Meanwhile these blocks count as unshared, so that a writer does not copy them."""
        others = self._references[blocks] - 1
        self._references[blocks] -= others
        try:
            yield
        finally:
            self._references[blocks] += others

    def release(self, blocks: np.ndarray) -> None:
        self._references[blocks] -= 1
        unused = blocks[self._references[blocks] == 0]
        self._free[self.free_blocks : self.free_blocks + len(unused)] = unused[::-1]
        self.free_blocks += len(unused)
