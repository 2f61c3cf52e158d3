"""The collectives through host memory: merge within each node, then among the nodes' leaders, and publish."""

import ctypes
import mmap
import struct
import time

import numpy as np

from ..kernels import abi
from ..kernels.cpu import library
from ..kernels.layout import divide_up
from ..tracing import traced
from .faults import Faults
from .leaders import LeaderTree
from .shared_memory import COUNTER_BYTES, share
from .topology import Topology


class HostGroup:
    """A rank writes its states to `slot_address`. After `merge`, those of all ranks are at `result_address`."""

    def __init__(self, topology: Topology, faults: Faults) -> None:
        self.topology, self.size, self.faults, self._native = topology, topology.size, faults, library()
        rank, size, slot_bytes = topology.node.rank, topology.node.size, abi.STEP_STATE_BYTES
        counters_bytes = divide_up((1 + size) * COUNTER_BYTES, mmap.PAGESIZE) * mmap.PAGESIZE
        self._memory = share(topology, counters_bytes + (1 + size) * slot_bytes)
        buffers = self._memory[counters_bytes:].view(np.float32).reshape(1 + size, -1)
        self.result, self.slot = buffers[0], buffers[1 + rank]
        self.result_address, self.slot_address = self.result.ctypes.data, self.slot.ctypes.data

        self._ranks = np.array(topology.node_ranks, np.int32)
        counters = faults.failure_address, self._memory.ctypes.data, self._memory.ctypes.data + COUNTER_BYTES
        addresses = *counters, self.result_address, buffers[1].ctypes.data, self._ranks.ctypes.data
        self._node = ctypes.create_string_buffer(  # This is a `Node` of node.c.
            struct.pack("6QqdiiI0q", *addresses, len(self.slot), topology.timeout, rank, size, 0)
        )
        self._jobs: dict[tuple[int, int], ctypes.Array[ctypes.c_char]] = {}
        self.seconds = 0.0  # The host has spent this long in collectives, waits for other ranks included.
        spans_nodes = topology.leaders is not None and topology.nodes > 1
        self._leaders = LeaderTree(topology) if spans_nodes else None

    @property
    def sent_bytes(self) -> int:
        return self._leaders.sent_bytes if self._leaders else 0

    @traced
    def merge(self, rows: int, width: int) -> None:
        self.seconds -= time.monotonic()
        self.faults.raise_for(self._native.td_node_reduce(self._node, rows, width))
        self.seconds += time.monotonic()
        self.merge_nodes(rows, width)

    @traced
    def merge_nodes(self, rows: int, width: int) -> None:
        """Does the rest of `merge`, once each leader's slot holds the merged states of its node."""
        self.seconds -= time.monotonic()
        if self._leaders:
            self.faults.raise_for(self._leaders.all_reduce(self.slot_address, rows, width))
        self.faults.raise_for(self._native.td_node_publish(self._node, rows, width))
        self.seconds += time.monotonic()

    def sum(self, addends: np.ndarray, columns: int, first_column: int = 0, signature: int = 0) -> np.ndarray:
        """Returns the float32 sum [rows, columns] over the ranks. This rank's `addends` begin at `first_column`, and
        count as zero elsewhere.

        Merging states whose maxima are equal adds their numerators, so a sum travels as such states.
        """
        total, width, size = (
            np.empty((len(addends), columns), np.float32),
            abi.sum_width(columns),
            abi.sum_rows(columns),
        )
        for start in range(0, len(addends), size):
            part = addends[start : start + size]
            states = self.slot[: len(part) * width].reshape(-1, width)
            states[:, :first_column] = states[:, first_column + part.shape[1] :] = 0
            states[:, first_column : first_column + part.shape[1]] = part
            states.view(np.uint32)[:, abi.STATE_SIGNATURE - abi.STATE_TRAILER] = signature
            states[:, abi.STATE_DENOMINATOR - abi.STATE_TRAILER] = self.topology.rank == 0
            self.merge(len(part), width)
            total[start : start + size] = self.result[: states.size].reshape(-1, width)[:, :columns]
        return total

    def callback(self, rows: int, width: int) -> tuple[int, int]:
        """Returns a C function and its argument, which do `merge` on a single node. They last as long as the group."""
        if (rows, width) not in self._jobs:
            packed = struct.pack("QQii", ctypes.addressof(self._node), self.faults.outcome_address, rows, width)
            self._jobs[rows, width] = ctypes.create_string_buffer(packed)
        function = ctypes.cast(self._native.td_node_combine, ctypes.c_void_p).value
        assert function
        return function, ctypes.addressof(self._jobs[rows, width])
