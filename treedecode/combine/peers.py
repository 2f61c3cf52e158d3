"""The node level of the tree on the GPUs: mailboxes in each other's memory, reached through CUDA IPC."""

import cupy
from cupy.cuda import runtime

from ..errors import Unavailable
from ..kernels import abi
from ..kernels.cuda.combine import CombinePeers
from .topology import Topology


class PeerMailboxes:
    """Raises `Unavailable` on every rank if any cannot reach a peer."""

    def __init__(self, topology: Topology) -> None:
        self._node = topology.node
        self._opened: list[int] = []
        handles = topology.gather(topology.together(self._allocate), self._node)
        try:
            self._addresses = topology.together(lambda: [self._open(*entry) for entry in enumerate(handles)])
        except Unavailable:
            self.close()
            raise
        self.combine = CombinePeers(self._node.size)

    def _allocate(self) -> bytes:
        if self._node.size > abi.MAX_PEERS:
            raise Unavailable(f"its node has {self._node.size} ranks, and peer memory joins at most {abi.MAX_PEERS}")
        try:
            # Allocations of their own: IPC exports whole ones.
            self._mailbox = cupy.cuda.Memory(2 * self._node.size * 2 * abi.STEP_STATE_BYTES)
            self._counters, self._states = cupy.cuda.Memory(8), cupy.cuda.Memory(2 * abi.STEP_STATE_BYTES)
            for memory in (self._mailbox, self._counters):
                runtime.memset(memory.ptr, 0, memory.size)
            runtime.deviceSynchronize()
            self.states_address, self.merged_address = self._states.ptr, self._states.ptr + abi.STEP_STATE_BYTES
            return runtime.ipcGetMemHandle(self._mailbox.ptr)
        except runtime.CUDARuntimeError as error:
            raise Unavailable(f"CUDA cannot export its memory ({error})") from error

    def _open(self, rank: int, handle: bytes) -> int:
        if rank == self._node.rank:
            return self._mailbox.ptr
        try:
            self._opened.append(runtime.ipcOpenMemHandle(handle))
        except runtime.CUDARuntimeError as error:
            raise Unavailable(
                f"the GPU of its node's rank {rank} is hidden from it or allows no peer access ({error})"
            ) from error
        return self._opened[-1]

    def connect(self, failure_address: int, outcome_address: int, timeout: float) -> None:
        """The addresses are those of `Peers` in abi.h."""
        mailboxes = self._addresses + [0] * (abi.MAX_PEERS - len(self._addresses))
        limits = abi.STEP_STATE_BYTES // 4, int(timeout * 1e9)
        words = self._counters.ptr, failure_address, outcome_address
        self.combine.connect((*mailboxes, *words, *limits, self._node.rank, self._node.size))

    def close(self) -> None:
        while self._opened:
            runtime.ipcCloseMemHandle(self._opened.pop())
