"""The transports that the baselines can use between GPUs."""

import socket
from collections.abc import Callable
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy.cuda import nccl, runtime
from mpi4py import MPI

from .baselines import Link, MpiLink


def can_use_nccl(comm: MPI.Comm) -> bool:
    """NCCL refuses ranks that share a GPU."""
    gpus = comm.allgather((socket.gethostname(), cupy.cuda.Device().pci_bus_id))
    return all(comm.allgather(bool(nccl.available))) and len(set(gpus)) == comm.size


class Nccl:
    def __init__(self, comm: MPI.Comm) -> None:
        identifier = comm.bcast(nccl.get_unique_id() if comm.rank == 0 else None)
        self.communicator = nccl.NcclCommunicator(comm.size, identifier, comm.rank)
        self._weigh = cupy.ElementwiseKernel(
            "T out, T lse, T largest", "T numerator", "numerator = out * exp(lse - largest)"
        )
        self._weight = cupy.ElementwiseKernel("T lse, T largest", "T weight", "weight = exp(lse - largest)")

    def _all_reduce(self, array: cupy.ndarray, operation: int) -> cupy.ndarray:
        result, stream = cupy.empty_like(array), cupy.cuda.get_current_stream().ptr
        self.communicator.allReduce(array.data.ptr, result.data.ptr, array.size, nccl.NCCL_FLOAT32, operation, stream)
        return result

    def three_all_reduces(self, out: cupy.ndarray, lse: cupy.ndarray) -> cupy.ndarray:
        lse = lse[..., None]
        largest = self._all_reduce(lse, nccl.NCCL_MAX)
        numerator = self._all_reduce(self._weigh(out, lse, largest), nccl.NCCL_SUM)
        return numerator / self._all_reduce(self._weight(lse, largest), nccl.NCCL_SUM)


def links(comm: MPI.Comm, one_host: bool, collectives: Nccl | None, pool: int, shard_bytes: int) -> list[Link]:
    """Every transport that could be the fastest. The three places lie end to end from the address `pool`."""
    found: list[Link] = [NcclLink(comm, pool, shard_bytes, collectives)] if collectives else []
    if one_host:
        peer = PeerLink(comm, pool, shard_bytes)
        found += [peer] if all(comm.allgather(peer.left_pool)) else []
    return found or [StagedLink(comm, pool, shard_bytes)]


class GpuLink:
    def __init__(self, comm: MPI.Comm, pool: int, shard_bytes: int) -> None:
        self._comm, self._pool, self._bytes = comm, pool, shard_bytes
        self._left, self._right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
        self._stream = cupy.cuda.Stream(non_blocking=True)

    def _place(self, index: int) -> int:
        return self._pool + index * self._bytes

    def _copy(self, target: int, source: int) -> None:
        runtime.memcpyAsync(target, source, self._bytes, runtime.memcpyDefault, self._stream.ptr)


class PeerLink(GpuLink):
    name = "CUDA IPC"

    def __init__(self, comm: MPI.Comm, pool: int, shard_bytes: int) -> None:
        super().__init__(comm, pool, shard_bytes)
        handle = comm.allgather(runtime.ipcGetMemHandle(pool))[self._left]
        try:
            self.left_pool = runtime.ipcOpenMemHandle(handle)
        except runtime.CUDARuntimeError:
            self.left_pool = 0

    def shift(self, source: int, target: int) -> Callable[[], object]:
        self._copy(self._place(target), self.left_pool + source * self._bytes)
        return self._wait

    def _wait(self) -> None:
        self._stream.synchronize()
        self._comm.Barrier()


class NcclLink(GpuLink):
    name = "NCCL"

    def __init__(self, comm: MPI.Comm, pool: int, shard_bytes: int, collectives: Nccl) -> None:
        super().__init__(comm, pool, shard_bytes)
        self._nccl: Any = collectives.communicator

    def shift(self, source: int, target: int) -> Callable[[], object]:
        nccl.groupStart()
        self._nccl.send(self._place(source), self._bytes, nccl.NCCL_UINT8, self._right, self._stream.ptr)
        self._nccl.recv(self._place(target), self._bytes, nccl.NCCL_UINT8, self._left, self._stream.ptr)
        nccl.groupEnd()
        return self._stream.synchronize


class StagedLink(GpuLink):
    name = "MPI"

    def __init__(self, comm: MPI.Comm, pool: int, shard_bytes: int) -> None:
        super().__init__(comm, pool, shard_bytes)
        self._staged = [cupyx.empty_pinned(shard_bytes, np.uint8) for _ in range(3)]
        self._link = MpiLink(comm, self._staged)
        self._copy(self._staged[0].ctypes.data, pool)
        self._stream.synchronize()

    def shift(self, source: int, target: int) -> Callable[[], object]:
        wait_for_mpi = self._link.shift(source, target)

        def wait() -> None:
            wait_for_mpi()
            self._copy(self._place(target), self._staged[target].ctypes.data)
            self._stream.synchronize()

        return wait
