"""The cluster level of the tree: an all-reduce of states among node leaders, in log2(nodes) rounds."""

import numpy as np
from mpi4py import MPI

from ..kernels import abi
from ..kernels.cpu import library
from ..tracing import traced
from .topology import wait

SLICED_FLOATS = 32 << 10


class LeaderTree:
    """Recursive doubling. Partners merge the same operands in the same order, and so hold the same bits.

    When the count is no power of two, the surplus leaders hand their state to a neighbour first and are told
    the result last. Of a large state, partners each merge one half, and swap the merged halves at the end: twice the
    rounds, but traffic that does not grow with the nodes.
    """

    def __init__(self, comm: MPI.Comm, timeout: float) -> None:
        self._comm, self._timeout, self._merge = comm, timeout, library().td_merge
        self._received = np.empty(abi.STEP_STATE_BYTES // 4, np.float32)
        self._received_address = self._received.ctypes.data
        self.sent_bytes = 0

        core = 1 << comm.size.bit_length() - 1
        surplus = comm.size - core
        members = [*range(0, 2 * surplus, 2), *range(2 * surplus, comm.size)]
        self._neighbour = comm.rank ^ 1 if comm.rank < 2 * surplus else None
        self._partners: list[int] | None = None
        if comm.rank in members:
            self._partners = [members[members.index(comm.rank) ^ 1 << bit] for bit in range(core.bit_length() - 1)]

    @traced
    def all_reduce(self, states: np.ndarray, address: int, rows: int, width: int) -> int:
        """Merges in place the first `rows` of `states`, which lie at `address`. Returns a COMBINE_ status."""
        mine, theirs = states[: rows * width], self._received[: rows * width]

        def merge_from(other: int, span: range) -> int:
            target, received = (base + 4 * span.start * width for base in (address, self._received_address))
            left, right = (target, received) if self._comm.rank < other else (received, target)
            return self._merge(target, left, right, len(span), width)

        def part(array: np.ndarray, span: range) -> np.ndarray:
            return array[span.start * width : span.stop * width]

        if self._partners is None:
            self._exchange(self._neighbour, mine, None)
            self._exchange(self._neighbour, None, mine)
            return abi.COMBINE_OK
        kept, halvings = range(rows), []
        if self._neighbour is not None:
            self._exchange(self._neighbour, None, theirs)
            if status := merge_from(self._neighbour, kept):
                return status
        for partner in self._partners:
            given = kept
            if rows * width >= SLICED_FLOATS:
                halves = kept[: len(kept) // 2], kept[len(kept) // 2 :]
                kept, given = halves if self._comm.rank < partner else halves[::-1]
                halvings.append((partner, kept, given))
            self._exchange(partner, part(mine, given), part(theirs, kept))
            if status := merge_from(partner, kept):
                return status
        for partner, kept, given in reversed(halvings):
            self._exchange(partner, part(mine, kept), part(mine, given))
        if self._neighbour is not None:
            self._exchange(self._neighbour, mine, None)
        return abi.COMBINE_OK

    def _exchange(self, other: int | None, outgoing: np.ndarray | None, incoming: np.ndarray | None) -> None:
        assert other is not None
        requests = [] if incoming is None else [self._comm.Irecv(incoming, other)]
        if outgoing is not None:
            requests.append(self._comm.Isend(outgoing, other))
            self.sent_bytes += outgoing.nbytes
        wait(requests, self._timeout)
