"""Which ranks share a node, and collectives among them that cannot wait for ever."""

import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgpack
import numpy as np
from mpi4py import MPI

from ..errors import Error, InvalidRequest, Unavailable
from ..kernels.abi import CHUNK_BYTES

SPIN_SECONDS = 2e-3
Made = TypeVar("Made")


def wait(requests: list[MPI.Request], timeout: float, longest_nap: float = 1e-3) -> None:
    """Polls, then naps for a hundredth of the time waited so far: a blocking MPI call would spin without end."""
    start = time.monotonic()
    while not MPI.Request.Testall(requests):
        waited = time.monotonic() - start
        if waited > timeout:
            raise timed_out(timeout)
        if waited < SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 100, longest_nap))


def timed_out(timeout: float) -> Unavailable:
    return Unavailable(
        f"another rank did not take part within {timeout:g} s (rank_timeout): it has failed, is frozen, "
        "or makes other calls than this one"
    )


class Topology:
    """`host` joins the ranks that really share memory, and `node` those that are treated so.
    `leaders` joins the first rank of each node, and is None on the others."""

    def __init__(
        self, comm: MPI.Intracomm, ranks_per_node: int | None, timeout: float, node: int | None = None
    ) -> None:
        """`node` tells this rank's outright, for some of another topology's ranks."""
        self.timeout = timeout
        self.comm, request = comm.Idup()  # our messages must not meet the caller's
        wait([request], timeout)
        self.rank, self.size = self.comm.rank, self.comm.size
        # The splits have no deadline, but every rank has just been seen alive.
        self.host = self.comm.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank)
        assert isinstance(self.host, MPI.Intracomm)
        node = self.host.rank // (ranks_per_node or self.host.size) if node is None else node
        self.node = self.host.Split(node, self.rank)
        leaders = self.comm.Split(0 if self.node.rank == 0 else MPI.UNDEFINED, self.rank)
        self.leaders = leaders if self.node.rank == 0 else None
        leader_of = self.gather(self.gather(self.rank, self.node)[0])
        numbers = {leader: number for number, leader in enumerate(sorted(set(leader_of)))}
        self.node_of = [numbers[leader] for leader in leader_of]
        self.nodes = len(numbers)

    def of_kind(self, kind: int) -> "Topology":
        """That of the ranks which pass the same number."""
        comm = self.comm.Split(kind, self.rank)
        assert isinstance(comm, MPI.Intracomm)
        part = Topology(comm, None, self.timeout, self.node_of[self.rank])
        comm.Free()
        return part

    def gather(self, value: Any, comm: MPI.Comm | None = None) -> list[Any]:
        """Every rank's plain value, in rank order, on every rank."""
        comm = comm or self.comm
        mine = np.frombuffer(msgpack.packb(value), np.uint8)
        size, sizes = np.array([len(mine)], np.int32), np.empty(comm.size, np.int32)
        wait([comm.Iallgather(size, sizes)], self.timeout)
        packed = np.empty(sizes.sum(), np.uint8)
        wait([comm.Iallgatherv(mine, [packed, sizes])], self.timeout)
        return [msgpack.unpackb(part.data) for part in np.split(packed, sizes.cumsum()[:-1])]

    def together(self, make: Callable[[], Made]) -> Made:
        """Runs `make` on every rank. If it is refused on any, it is on all, with that rank's reason."""
        made, problem = [], None
        try:
            made.append(make())
        except Error as error:
            problem = [isinstance(error, InvalidRequest), str(error)]
        for rank, found in enumerate(self.gather(problem)):
            if found:
                invalid, reason = found
                raise (InvalidRequest if invalid else Unavailable)(
                    f"rank {rank}: {reason}" if self.size > 1 else reason
                )
        return made[0]

    def join_disjoint(self, array: np.ndarray) -> None:
        """Completes, in place, an array of which each rank has filled its own part and left the rest zero."""
        content = array.reshape(-1, copy=False).view(np.uint8)
        for start in range(0, len(content), CHUNK_BYTES):  # MPI takes as much memory again
            wait([self.comm.Iallreduce(MPI.IN_PLACE, content[start : start + CHUNK_BYTES], MPI.BOR)], self.timeout)

    def close(self) -> None:
        for comm in (self.leaders, self.node, self.host, self.comm):
            if comm and not MPI.Is_finalized():
                comm.Free()
