"""The transports that the baselines can use between GPUs."""

import functools
import socket
from collections.abc import Callable
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy.cuda import nccl, runtime
from mpi4py import MPI

from ...engine.cuda.memory import MARGIN_BYTES
from .baselines import Shift, mpi_shift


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


class Ring:
    """Shifts shards from GPU to GPU. A rank's three buffers lie end to end from the address `pool`."""

    def __init__(self, comm: MPI.Comm, pool: int, shard_bytes: int) -> None:
        self._comm, self._bytes, self._buffers = comm, shard_bytes, [pool + i * shard_bytes for i in range(3)]
        self._left, self._right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
        self._stream = cupy.cuda.Stream(non_blocking=True)

    def transports(self, one_host: bool, collectives: Nccl | None) -> dict[str, Shift]:
        """Returns every transport that could be the fastest."""
        found: dict[str, Shift] = {}
        if collectives:
            found["NCCL"] = functools.partial(self._shift_by_nccl, collectives.communicator)
        if one_host and all(self._comm.allgather(left_pool := self._open_left_pool())):
            found["CUDA IPC"] = functools.partial(self._shift_by_ipc, left_pool)
        if not found:
            staged = [cupyx.empty_pinned(self._bytes, np.uint8) for _ in self._buffers]
            self._copy(staged[0].ctypes.data, self._buffers[0])
            self._stream.synchronize()
            found["MPI"] = functools.partial(self._shift_through_host, staged)
        return found

    def _open_left_pool(self) -> int:
        """Returns 0 if this GPU cannot map its left neighbour's memory."""
        allocation = self._buffers[0] - MARGIN_BYTES  # A handle always opens at the start of its allocation.
        handle = self._comm.allgather(runtime.ipcGetMemHandle(allocation))[self._left]
        try:
            return runtime.ipcOpenMemHandle(handle) + MARGIN_BYTES
        except runtime.CUDARuntimeError:
            return 0

    def _copy(self, target: int, source: int) -> None:
        runtime.memcpyAsync(target, source, self._bytes, runtime.memcpyDefault, self._stream.ptr)

    def _shift_by_nccl(self, communicator: Any, source: int, target: int) -> Callable[[], object]:
        nccl.groupStart()
        communicator.send(self._buffers[source], self._bytes, nccl.NCCL_UINT8, self._right, self._stream.ptr)
        communicator.recv(self._buffers[target], self._bytes, nccl.NCCL_UINT8, self._left, self._stream.ptr)
        nccl.groupEnd()
        return self._stream.synchronize

    def _shift_by_ipc(self, left_pool: int, source: int, target: int) -> Callable[[], object]:
        self._copy(self._buffers[target], left_pool + source * self._bytes)
        return self._wait_for_all

    def _wait_for_all(self) -> None:
        self._stream.synchronize()
        self._comm.Barrier()

    def _shift_through_host(self, staged: list[np.ndarray], source: int, target: int) -> Callable[[], object]:
        wait_for_mpi = mpi_shift(self._comm, staged, source, target)

        def wait() -> None:
            wait_for_mpi()
            self._copy(self._buffers[target], staged[target].ctypes.data)
            self._stream.synchronize()

        return wait
