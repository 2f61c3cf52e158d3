"""The collectives as a GPU rank sees them. Within a node they go through peer memory or through host memory."""

import functools
from typing import TYPE_CHECKING

import numpy as np
from cupy.cuda import runtime

from ...kernels import abi
from ...kernels.cuda.combine import ITEM_BYTES, MoveStates, PackAddends, from_row
from ...kernels.cuda.launch import call_on_host
from ...tracing import traced
from ..host import HostGroup
from .peers import PeerExchange
from .proxy import HostProxy

if TYPE_CHECKING:
    from .nccl import Nccl

REGISTER_PORTABLE_AND_MAPPED = 3
# An engine that fails to start is never closed. Were its memory freed, the next one could not map that address.
_mapped: dict[int, np.ndarray] = {}


def map_to_gpu(array: np.ndarray) -> int:
    """Returns the address at which kernels find host memory, until `unmap_from_gpu` is called."""
    runtime.hostRegister(array.ctypes.data, array.nbytes, REGISTER_PORTABLE_AND_MAPPED)
    _mapped[array.ctypes.data] = array
    return runtime.pointerGetAttributes(array.ctypes.data).devicePointer


def unmap_from_gpu(address: int) -> None:
    runtime.hostUnregister(address)
    del _mapped[address]


class GpuGroup:
    """A kernel writes states to `states_address`, and then one of the methods merges them with those of all ranks.
    On one node the methods that take an `output` (an `Output` of abi.h) only queue work, so a graph can hold them."""

    def __init__(self, host: HostGroup, proxy: HostProxy) -> None:
        self._proxy = proxy
        self.nccl: Nccl | None = None
        self.host, self._one_node, self._finish = host, host.topology.nodes == 1, MoveStates()
        self._slot, self._result = map_to_gpu(host.slot), map_to_gpu(host.result)
        self.use(None)

    def use(self, peers: PeerExchange | None) -> None:
        self.peers = peers
        self.states_address = peers.states_address if peers else self._slot

    @traced
    def merge(self, stream: int, rows: int, width: int, output: tuple[int, ...]) -> None:
        if self._one_node and self.peers:
            self.peers.merge(stream, rows, width, output, 0)
        elif not self._one_node and stream and runtime.streamIsCapturing(stream):
            if self.peers:
                self.peers.merge(stream, rows, width, abi.NO_OUTPUT, self._slot)
            job = functools.partial(self._merge_nodes if self.peers else self.host.merge, rows, width)
            self._proxy.capture(stream, job, self._result, rows, width, output)
        else:
            self._finish(stream, self.merge_on_gpu(stream, rows, width), rows, width, output)

    def merge_from(self, stream: int, states: int, rows: int, width: int, output: tuple[int, ...]) -> None:
        """Takes the states from GPU memory. A kernel that stores single floats would be slow across PCIe."""
        if states != self.states_address:
            self._finish(stream, states, rows, width, abi.NO_OUTPUT, self.states_address)
        self.merge(stream, rows, width, output)

    @functools.cached_property
    def _pack(self) -> PackAddends:
        return PackAddends()

    def sum(self, stream: int, addends: abi.Addends, output: tuple[int, ...], signature: int = 0) -> None:
        """Writes the sum over the ranks, as `HostGroup.sum` gives it, to an output with as many dims as columns."""
        width, size = abi.sum_width(output[-1]), abi.sum_rows(output[-1])
        for row in range(0, addends.rows, size):
            address = addends.address + row * addends.columns * ITEM_BYTES[addends.dtype]
            part = addends._replace(address=address, rows=min(size, addends.rows - row))
            self._pack(stream, part, self.states_address, width, self.host.topology.rank == 0, signature)
            self.merge(stream, part.rows, width, from_row(output, row))

    def merge_on_gpu(self, stream: int, rows: int, width: int) -> int:
        """Returns the address where later kernels find the merged states."""
        if not self._one_node:
            self.merge_to_host(stream, rows, width)
        elif self.peers:
            self.peers.merge(stream, rows, width, abi.NO_OUTPUT, self.peers.merged_address)
            return self.peers.merged_address
        else:
            call_on_host(stream, *self.host.callback(rows, width))
        return self._result

    @traced
    def merge_to_host(self, stream: int, rows: int, width: int) -> int:
        """Waits for the merged states, and returns their address in host memory."""
        if self.peers:
            self.peers.merge(stream, rows, width, abi.NO_OUTPUT, self._slot)
        runtime.streamSynchronize(stream)
        if not self.peers:
            self.host.merge(rows, width)
            return self.host.result_address
        self.host.faults.check()
        if self._one_node:
            return self.host.slot_address
        self.host.merge_nodes(rows, width)
        return self.host.result_address

    def _merge_nodes(self, rows: int, width: int) -> None:
        self.host.faults.check()  # The merge within the node may have failed.
        self.host.merge_nodes(rows, width)

    def close(self) -> None:
        if self.nccl:
            self.nccl.close()
        if self.peers:
            self.peers.close()
        unmap_from_gpu(self.host.slot_address)
        unmap_from_gpu(self.host.result_address)
