"""Finds which ranks share a node, and provides collectives that time out."""

import functools
import math
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgpack
import numpy as np
from mpi4py import MPI

from ..errors import Error, InvalidRequest, Unavailable
from ..kernels.abi import CHUNK_BYTES
from .spinning import spin_seconds, stop_spinning_if_crowded

EAGER_POLLS = 16  # A short message is there within so many, and yielding would take longer.
SWAP_NAP_SECONDS = 2e-5  # MPI moves a large message only while it is polled.
Made = TypeVar("Made")
Parcels = list[tuple[int, np.ndarray]]  # Each is another rank, and what goes to it or comes from it.


def wait(requests: list[MPI.Request], timeout: float, longest_nap: float = 1e-3, awaited: str = "another rank") -> None:
    """Polls, then sleeps for 1% of the time waited so far. A blocking MPI call would spin, and never time out."""
    for _ in range(EAGER_POLLS):
        if MPI.Request.Testall(requests):
            return
    start = time.monotonic()
    while not MPI.Request.Testall(requests):
        waited = time.monotonic() - start
        if waited > timeout:
            raise timed_out(timeout, awaited)
        if waited < spin_seconds().value:
            os.sched_yield()
        else:
            time.sleep(min(waited / 100, longest_nap))


def sleep_until_all_arrive(comm: MPI.Comm) -> None:
    """A barrier without a timeout, for ranks that may be idle for long."""
    wait([comm.Ibarrier()], math.inf, longest_nap=0.05)


def timed_out(timeout: float, awaited: str = "another rank") -> Unavailable:
    return Unavailable(
        f"{awaited} did not take part within {timeout:g} s (rank_timeout): it has failed, is frozen, "
        "or makes other calls than this one"
    )


class Topology:
    """Holds three sub-communicators. `host` has the ranks of one machine, and `node` those that are treated as one node
    (see `ranks_per_node`). `leaders` has the first rank of each node, and is None on the other ranks."""

    def __init__(
        self, comm: MPI.Intracomm, ranks_per_node: int | None, timeout: float, whole: "Topology | None" = None
    ) -> None:
        """A part of a `whole` topology keeps its nodes, and the numbers by which errors name its ranks."""
        self.timeout = timeout
        self.comm, request = comm.Idup()  # A duplicate keeps these messages apart from the caller's.
        wait([request], timeout)
        self.rank, self.size = self.comm.rank, self.comm.size
        # The splits have no deadline, but every rank has just been seen alive.
        self.host = self.comm.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank)
        assert isinstance(self.host, MPI.Intracomm)
        if not whole:
            stop_spinning_if_crowded(self.host_cores)
        node = whole.node_of[whole.rank] if whole else self.host.rank // (ranks_per_node or self.host.size)
        self.engine_rank: int = whole.engine_rank if whole else self.rank
        self.node = self.host.Split(node, self.rank)
        leaders = self.comm.Split(0 if self.node.rank == 0 else MPI.UNDEFINED, self.rank)
        self.leaders = leaders if self.node.rank == 0 else None
        self.node_ranks = self.gather(self.engine_rank, self.node)
        leader_of, self._engine_ranks = zip(*self.gather((self.node_ranks[0], self.engine_rank)), strict=True)
        self.leader_ranks = sorted(set(leader_of))
        self.node_of: list[int] = [self.leader_ranks.index(leader) for leader in leader_of]
        self.nodes = len(self.leader_ranks)

    @functools.cached_property
    def host_cores(self) -> list[list[int]]:
        """The CPU affinity of each rank of `host`. The first use is collective."""
        return self.gather(sorted(os.sched_getaffinity(0)), self.host)

    def split(self, color: int) -> "Topology":
        """Returns the topology of the ranks that pass the same color."""
        comm = self.comm.Split(color, self.rank)
        assert isinstance(comm, MPI.Intracomm)
        part = Topology(comm, None, self.timeout, self)
        comm.Free()
        return part

    def gather(self, value: Any, comm: MPI.Comm | None = None) -> list[Any]:
        """All-gathers a value that msgpack can encode, and returns the values in rank order."""
        comm = comm or self.comm
        mine = np.frombuffer(msgpack.packb(value), np.uint8)
        size, sizes = np.array([len(mine)], np.int32), np.empty(comm.size, np.int32)
        wait([comm.Iallgather(size, sizes)], self.timeout)
        packed = np.empty(sizes.sum(), np.uint8)
        wait([comm.Iallgatherv(mine, [packed, sizes])], self.timeout)
        return [msgpack.unpackb(part.data) for part in np.split(packed, sizes.cumsum()[:-1])]

    def together(self, make: Callable[[], Made], patient: bool = False) -> Made:
        """Runs `make` on every rank. If it raises an `Error` on any rank, all ranks raise with that rank's message."""
        made, problem = [], None
        try:
            made.append(make())
        except Error as error:
            problem = [isinstance(error, InvalidRequest), str(error)]
        if patient:  # Reading or downloading a model can take any time.
            sleep_until_all_arrive(self.comm)
        for rank, found in enumerate(self.gather(problem)):
            if found:
                invalid, reason = found
                raise (InvalidRequest if invalid else Unavailable)(
                    f"rank {rank}: {reason}" if self.size > 1 else reason
                )
        return made[0]

    def swap(self, sends: Parcels, receives: Parcels) -> None:
        """Sends and receives at once. What passes between two ranks must be listed in the same order by both."""
        requests = [(rank, self.comm.Irecv(array, rank)) for rank, array in receives]
        requests += [(rank, self.comm.Isend(array, rank)) for rank, array in sends]
        for rank, request in requests:
            wait([request], self.timeout, SWAP_NAP_SECONDS, f"rank {self._engine_ranks[rank]}")

    def join_disjoint(self, array: np.ndarray) -> None:
        """Completes, in place, an array of which each rank has filled its own part and left the rest zero."""
        content = array.reshape(-1, copy=False).view(np.uint8)
        for start in range(0, len(content), CHUNK_BYTES):  # Chunks limit the size of MPI's temporary buffer.
            wait([self.comm.Iallreduce(MPI.IN_PLACE, content[start : start + CHUNK_BYTES], MPI.BOR)], self.timeout)

    def close(self) -> None:
        for comm in (self.leaders, self.node, self.host, self.comm):
            if comm and not MPI.Is_finalized():
                comm.Free()
