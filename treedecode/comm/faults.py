"""Tells the ranks of a node when a collective has failed, so that none of them waits in vain."""

import mmap

import numpy as np

from ..errors import Unavailable
from ..kernels import abi
from ..kernels.cpu import library
from ..kernels.layout import divide_up
from .shared_memory import COUNTER_BYTES, share
from .topology import Topology, timed_out


class Faults:
    """Holds two status words in shared memory. `failure_address` has the node's first failure, which ends every wait.
    `outcome_address` has the failure, if any, that spoiled one of this rank's results."""

    def __init__(self, topology: Topology) -> None:
        self._timeout, self._rank, self._native = topology.timeout, topology.rank, library()
        pages = divide_up((1 + topology.node.size) * COUNTER_BYTES, mmap.PAGESIZE)
        self.memory = share(topology, pages * mmap.PAGESIZE)
        offset = (1 + topology.node.rank) * COUNTER_BYTES
        self.failure_address, self.outcome_address = self.memory.ctypes.data, self.memory.ctypes.data + offset
        self._outcome = self.memory[offset:][:4].view(np.uint32).data

    def check(self) -> None:
        """Raises for a collective that failed in a kernel or a stream callback, after its call had returned."""
        if self._outcome[0]:
            self.raise_for(self._outcome[0])

    def leave(self) -> None:
        """Tells the node's other ranks not to wait for this one."""
        self._native.td_fail(self.failure_address, abi.blame(abi.COMBINE_PEER_LEFT, self._rank))

    def raise_for(self, status: int) -> None:
        if status == abi.COMBINE_OK:
            return
        self._native.td_fail(self.failure_address, status)
        blamed, status = divmod(status, 1 << 8)  # This undoes `BLAME` of abi.h.
        culprit = f"rank {blamed - 1}" if blamed else "another rank"
        if status == abi.COMBINE_MISMATCH:
            raise Unavailable(
                "the ranks made different calls: every rank must pass the same arguments in the same order"
            )
        if status == abi.COMBINE_PEER_LEFT:
            raise Unavailable(f"{culprit} has closed its engine or failed")
        raise timed_out(self._timeout, culprit + " or its node" * (status == abi.COMBINE_NODE_TIMED_OUT))
