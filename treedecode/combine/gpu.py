"""The whole tree as a GPU rank sees it, with the node level in peer memory or in host memory."""

from cupy.cuda import runtime

from ..kernels import abi
from ..kernels.cuda.combine import MergeStates
from ..kernels.cuda.launch import call_on_host
from ..tracing import traced
from .host import HostTree
from .peers import PeerExchange

REGISTER_PORTABLE_AND_MAPPED = 3


class GpuTree:
    """A kernel writes states to `states_address`; then any method merges them with every other rank's."""

    def __init__(self, host: HostTree) -> None:
        self._host, self._one_node, self._finish = host, host.topology.nodes == 1, MergeStates()
        for address, size in host.regions:
            runtime.hostRegister(address, size, REGISTER_PORTABLE_AND_MAPPED)
        self.failure_address, self.outcome_address, self._slot, self._result = (
            runtime.pointerGetAttributes(address).devicePointer
            for address in (host.failure_address, host.outcome_address, host.slot_address, host.result_address)
        )
        self.use(None)

    def use(self, peers: PeerExchange | None) -> None:
        self.peers = peers
        self.states_address = peers.states_address if peers else self._slot

    @traced
    def finish_on_gpu(self, stream: int, rows: int, width: int, output: tuple[int, ...]) -> None:
        """On one node this only queues work, so a graph can hold it."""
        if self._one_node and self.peers:
            self.peers.merge(stream, rows, width, output, 0)
        else:
            self._finish(stream, self.merge_on_gpu(stream, rows, width), rows, width, output)

    def merge_on_gpu(self, stream: int, rows: int, width: int) -> int:
        """Likewise, but returns the address where later kernels find the merged states."""
        if not self._one_node:
            self.merge_to_host(stream, rows, width)
        elif self.peers:
            self.peers.merge(stream, rows, width, abi.NO_OUTPUT, self.peers.merged_address)
            return self.peers.merged_address
        else:
            call_on_host(stream, *self._host.callback(rows, width))
        return self._result

    @traced
    def merge_to_host(self, stream: int, rows: int, width: int) -> int:
        """Waits for the merged states, and returns their address in host memory."""
        if self.peers:
            self.peers.merge(stream, rows, width, abi.NO_OUTPUT, self._slot)
        runtime.streamSynchronize(stream)
        if not self.peers:
            self._host.combine(rows, width)
            return self._host.result_address
        self._host.check()
        if self._one_node:
            return self._host.slot_address
        self._host.combine_nodes(rows, width)
        return self._host.result_address

    def close(self) -> None:
        if self.peers:
            self.peers.close()
        for address, _ in self._host.regions:
            runtime.hostUnregister(address)
