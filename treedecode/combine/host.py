"""The tree through host memory: merge within each node, all-reduce among the leaders, publish within each node."""

import ctypes
import mmap
import struct
import time

import numpy as np

from ..errors import Unavailable
from ..kernels import abi
from ..kernels.cpu import library
from ..kernels.layout import divide_up
from ..tracing import traced
from .leaders import LeaderTree
from .shared_memory import COUNTER_BYTES, share
from .topology import Topology, timed_out


class HostTree:
    """A rank writes its states to `slot_address`; after `combine`, all ranks' merged ones are at `result_address`."""

    def __init__(self, topology: Topology) -> None:
        self.topology, self.size, self._native = topology, topology.size, library()
        rank, size, slot_bytes = topology.node.rank, topology.node.size, abi.STEP_STATE_BYTES
        counters_bytes = divide_up((2 + 2 * size) * COUNTER_BYTES, mmap.PAGESIZE) * mmap.PAGESIZE
        self._memory = share(topology, counters_bytes + (1 + size) * slot_bytes)
        base = self._memory.ctypes.data
        # The node's first failure ends every wait. A rank's own outcome says whether that spoiled its result.
        self.failure_address, self.outcome_address = base, base + (2 + size + rank) * COUNTER_BYTES
        self._outcome = self._memory[self.outcome_address - base :][:4].view(np.uint32).data
        self.result_address = base + counters_bytes
        self.slot_address = self.result_address + (1 + rank) * slot_bytes
        self.slot = self._memory[self.slot_address - base :][:slot_bytes].view(np.float32)
        # What a GPU must be able to reach, as (address, bytes).
        self.regions = [(base, counters_bytes + slot_bytes), (self.slot_address, slot_bytes)]

        counters = (base + index * COUNTER_BYTES for index in range(3))
        buffers = self.result_address, self.result_address + slot_bytes, slot_bytes // 4
        self._node = ctypes.create_string_buffer(
            struct.pack("5QqdiiI0q", *counters, *buffers, topology.timeout, rank, size, 0)
        )
        self._jobs: dict[tuple[int, int], ctypes.Array[ctypes.c_char]] = {}
        self.seconds = 0.0  # that the host has spent combining, waits for other ranks included
        spans_nodes = topology.leaders is not None and topology.nodes > 1
        self._leaders = LeaderTree(topology.leaders, topology.timeout) if topology.leaders and spans_nodes else None

    @property
    def sent_bytes(self) -> int:
        return self._leaders.sent_bytes if self._leaders else 0

    @traced
    def combine(self, rows: int, width: int) -> None:
        self.seconds -= time.monotonic()
        self._raise_for(self._native.td_node_reduce(self._node, rows, width))
        self.seconds += time.monotonic()
        self.combine_nodes(rows, width)

    @traced
    def combine_nodes(self, rows: int, width: int) -> None:
        """The part of `combine` that follows once the leader's slot holds its node's merged states."""
        self.seconds -= time.monotonic()
        if self._leaders:
            self._raise_for(self._leaders.all_reduce(self.slot, self.slot_address, rows, width))
        self._raise_for(self._native.td_node_publish(self._node, rows, width))
        self.seconds += time.monotonic()

    def callback(self, rows: int, width: int) -> tuple[int, int]:
        """A C function and its argument that do `combine` on a single node. They last as long as this tree."""
        if (rows, width) not in self._jobs:
            packed = struct.pack("QQii", ctypes.addressof(self._node), self.outcome_address, rows, width)
            self._jobs[rows, width] = ctypes.create_string_buffer(packed)
        function = ctypes.cast(self._native.td_node_combine, ctypes.c_void_p).value
        assert function
        return function, ctypes.addressof(self._jobs[rows, width])

    def check(self) -> None:
        """Raises for a combine of this rank's that failed in a kernel or a callback."""
        if self._outcome[0]:
            self._raise_for(self._outcome[0])

    def leave(self) -> None:
        """Tells the node's other ranks not to wait for this one."""
        self._native.td_fail(self.failure_address, abi.COMBINE_PEER_LEFT)

    def _raise_for(self, status: int) -> None:
        if status == abi.COMBINE_OK:
            return
        self._native.td_fail(self.failure_address, status)
        if status == abi.COMBINE_MISMATCH:
            raise Unavailable(
                "the ranks made different calls: every rank must pass the same arguments in the same order"
            )
        if status == abi.COMBINE_PEER_LEFT:
            raise Unavailable("another rank has closed its engine or failed")
        raise timed_out(self.topology.timeout)
