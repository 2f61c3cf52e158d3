"""The cluster level of the tree: an all-reduce of states among node leaders, in log2(nodes) rounds."""

import functools
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from ..errors import Unavailable
from ..kernels import abi
from ..kernels.cpu import library
from ..tracing import traced
from .topology import Topology, wait

SLICED_FLOATS = 32 << 10
Message = tuple[MPI.buffer, MPI.Datatype]


class Round(NamedTuple):
    other: int
    outgoing: Message | None
    incoming: Message | None
    operands: tuple[int, ...] = ()  # These are the arguments of `td_merge`, if the round merges.


class LeaderTree:
    """Merges by recursive doubling. Partners merge the same operands in the same order, and so hold the same bits.

    If the node count is not a power of two, the surplus leaders first send their state to a neighbour, and receive the
    result at the end. Large states use a reduce-scatter and an all-gather instead. That doubles the rounds, but the
    traffic does not grow with the number of nodes.
    """

    def __init__(self, topology: Topology) -> None:
        comm, self._leader_ranks = topology.leaders, topology.leader_ranks
        assert comm
        self._comm, self._timeout, self._merge = comm, topology.timeout, library().td_merge
        self._received = np.empty(abi.STEP_STATE_BYTES // 4, np.float32)
        self._rounds = functools.lru_cache(256)(self._plan_rounds)  # A model repeats a few sizes in every layer.
        self.sent_bytes = 0

        core = 1 << comm.size.bit_length() - 1
        surplus = comm.size - core
        members = [*range(0, 2 * surplus, 2), *range(2 * surplus, comm.size)]
        self._neighbour = comm.rank ^ 1 if comm.rank < 2 * surplus else None
        self._partners: list[int] | None = None
        if comm.rank in members:
            self._partners = [members[members.index(comm.rank) ^ 1 << bit] for bit in range(core.bit_length() - 1)]

    @traced
    def all_reduce(self, address: int, rows: int, width: int) -> int:
        """Merges in place the states at `address`. Returns a COMBINE_ status."""
        comm = self._comm
        for other, outgoing, incoming, operands in self._rounds(address, rows, width):
            requests = [] if incoming is None else [comm.Irecv(incoming, other)]
            if outgoing is not None:
                requests.append(comm.Isend(outgoing, other))
                self.sent_bytes += len(outgoing[0])
            try:
                wait(requests, self._timeout)
            except Unavailable:  # A status also reaches this node's other ranks.
                return abi.blame(abi.COMBINE_NODE_TIMED_OUT, self._leader_ranks[other])
            if operands and (status := self._merge(*operands)):
                return status
        return abi.COMBINE_OK

    def _plan_rounds(self, address: int, rows: int, width: int) -> list[Round]:
        received, rank, everything = self._received.ctypes.data, self._comm.rank, range(rows)

        def message(base: int, span: range) -> Message:
            return MPI.buffer.fromaddress(base + 4 * span.start * width, 4 * len(span) * width), MPI.BYTE

        def merging(other: int, given: range | None, kept: range) -> Round:
            mine, theirs = (base + 4 * kept.start * width for base in (address, received))
            operands = mine, *((mine, theirs) if rank < other else (theirs, mine)), len(kept), width
            return Round(other, None if given is None else message(address, given), message(received, kept), operands)

        neighbour, whole = self._neighbour, message(address, everything)
        if self._partners is None:
            assert neighbour is not None
            return [Round(neighbour, whole, None), Round(neighbour, None, whole)]
        there = [] if neighbour is None else [merging(neighbour, None, everything)]
        back, kept = [] if neighbour is None else [Round(neighbour, whole, None)], everything
        for partner in self._partners:
            given = kept
            if rows * width >= SLICED_FLOATS:
                halves = kept[: len(kept) // 2], kept[len(kept) // 2 :]
                kept, given = halves if rank < partner else halves[::-1]
                back.append(Round(partner, message(address, kept), message(address, given)))
            there.append(merging(partner, given, kept))
        return there + back[::-1]
