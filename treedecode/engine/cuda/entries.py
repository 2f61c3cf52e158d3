"""The tables from which CUDA graphs read their slots. Their memory is reused but never freed, since a graph may
outlive its sequence. Such a graph finds that its entries have another owner, and yields NaN."""

import collections
import ctypes
import itertools
import struct
from collections.abc import Callable

import cupy
import cupyx
import numpy as np
from cupy.cuda import runtime

from ...kernels import abi
from ...kernels.cuda.launch import beside_capture
from .memory import TO_GPU, TO_HOST
from .streams import Streams


class GpuEntries:
    def __init__(self, size: int, streams: Streams, unused: list["GpuEntries"]) -> None:
        self._streams, self._unused, self.owner = streams, unused, 0
        self.memory, self._copy = cupy.cuda.Memory(size), cupyx.empty_pinned(size, np.uint8)
        self.address, self._source = self.memory.ptr, ctypes.create_string_buffer(size)

    def write(self, packed: bytes, stream: int | None = None) -> None:
        """CUDA takes a copy of pageable memory before it returns, so the next plan can follow at once."""
        self._source.raw, stream = packed, self._streams.current if stream is None else stream
        runtime.memcpyAsync(self.address, ctypes.addressof(self._source), len(packed), TO_GPU, stream)

    def clear(self) -> None:
        runtime.memsetAsync(self.address, 0, len(self._source), self._streams.current)

    def fetch(self) -> np.ndarray:
        runtime.memcpyAsync(self._copy.ctypes.data, self.address, self._copy.size, TO_HOST, self._streams.current)
        return self._copy

    def release(self) -> None:
        self._unused.append(self)


class EntryPool:
    def __init__(self, streams: Streams) -> None:
        self._streams, self._owners = streams, itertools.count(2, 2)
        self.all: list[GpuEntries] = []
        # The two kinds are kept apart, because a plan's last write may still be queued when it lets go of them.
        self._unused: dict[tuple[int, bool], list[GpuEntries]] = collections.defaultdict(list)

    def take(self, count: int, initial: Callable[[int], bytes] | None) -> GpuEntries:
        size = count * struct.calcsize(abi.TABLE_ENTRY)
        unused = self._unused[size, bool(initial)]
        with beside_capture():
            if not unused:
                self.all.append(GpuEntries(size, self._streams, unused))
                self.all[-1].release()
            entries = unused.pop()
            entries.owner = next(self._owners) | (abi.ADVANCING if initial else 0)
            entries.write(initial(entries.owner) if initial else bytes(size), self._streams.side.ptr)
            self._streams.side.synchronize()
        return entries

    def close(self) -> None:
        while self.all:
            del self.all.pop().memory
