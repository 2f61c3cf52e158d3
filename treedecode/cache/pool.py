"""A rank's cache memory, as blocks of one size. Each block has a reference count, so that forks can share it."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

import numpy as np

ONE = np.int32(1)  # With the array's own dtype, `ufunc.at` is several times as fast as indexing.


class Table:
    """Rows of int32 that grow together, at an address that kernels can read."""

    def __init__(self, rows: int) -> None:
        self._values = np.empty((rows, 0), np.int32)
        self.size = 0  # This many entries of each row are in use.
        self.stride = 0  # Rows lie this many entries apart.
        self.address = 0

    @property
    def values(self) -> np.ndarray:
        return self._values[:, : self.size]

    def write(self, start: int, values: np.ndarray) -> None:
        """Replaces or adds the columns from `start` on."""
        stop = start + values.shape[-1]
        if stop == start:
            return
        if moved := stop > self.stride:
            kept, self.stride = self.values, max(2 * stop, 128)
            self._values = np.empty((len(kept), self.stride), np.int32)
            self._values[:, : self.size] = kept
        self._values[:, start:stop] = values
        self.size = max(self.size, stop)
        self._publish(0 if moved else start, self.size if moved else stop, moved)

    def _publish(self, start: int, stop: int, moved: bool) -> None:
        if moved:
            self.address = self._values.ctypes.data


class Memory(Protocol):
    """The device that holds the blocks."""

    address: int
    capacity: int  # in blocks

    def new_table(self, rows: int) -> Table: ...
    def copy_block(self, source: int, target: int) -> None: ...
    def synchronize(self) -> None: ...

    # Any thread may call these two. They do not wait for earlier work, so call `synchronize` first.
    def read_blocks(self, blocks: np.ndarray) -> np.ndarray: ...
    def write_blocks(self, blocks: np.ndarray, contents: np.ndarray) -> None: ...


class Pool:
    def __init__(self, memory: Memory) -> None:
        self.memory, self.capacity = memory, (capacity := memory.capacity)
        self._references = np.zeros(capacity, np.int32)
        # The free list is a stack, so that host pages which are already resident are reused before fresh ones.
        self._free = np.arange(capacity - 1, -1, -1, dtype=np.int32)
        self.free_blocks = capacity

    def blocks_spanned(self) -> int:
        """Returns how many blocks there are up to the last one in use."""
        return int(np.flatnonzero(self._references).max(initial=-1)) + 1

    def shrink(self, capacity: int) -> None:
        kept = self._free[: self.free_blocks][self._free[: self.free_blocks] < capacity]
        self._free[: len(kept)], self.free_blocks, self.capacity = kept, len(kept), capacity

    def take(self, count: int) -> np.ndarray:
        self.free_blocks -= count
        blocks = self._free[self.free_blocks : self.free_blocks + count][::-1].copy()
        self._references[blocks] = 1
        return blocks

    def share(self, blocks: np.ndarray) -> None:
        np.add.at(self._references, blocks.ravel(), ONE)

    def is_shared(self, blocks: np.ndarray) -> np.ndarray:
        return self._references[blocks] > 1

    @contextlib.contextmanager
    def as_sole_holder(self, blocks: list[int]) -> Iterator[None]:
        """Within the `with` statement these blocks count as unshared, so that a writer does not copy them."""
        others = self._references[blocks] - 1
        self._references[blocks] -= others
        try:
            yield
        finally:
            self._references[blocks] += others

    def release(self, blocks: np.ndarray) -> None:
        blocks = blocks.ravel()
        np.subtract.at(self._references, blocks, ONE)
        unused = blocks[self._references.take(blocks) == 0]
        self._free[self.free_blocks : self.free_blocks + len(unused)] = unused[::-1]
        self.free_blocks += len(unused)
