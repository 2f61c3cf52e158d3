"""The merge within a node on its GPUs, through mailboxes in each other's memory that CUDA IPC opens."""

import contextlib
import time
from collections.abc import Iterator

import cupy
from cupy.cuda import runtime

from ...errors import Unavailable
from ...kernels import abi
from ...kernels.cuda.combine import MergePeers
from ..cliques import plan_rounds
from ..shared_memory import share
from ..topology import Topology

CLOSE_SECONDS = 2.0  # A rank waits this long for its peers to close its mailboxes.
_never_freed: list[cupy.cuda.Memory] = []


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except runtime.CUDARuntimeError as error:
        raise Unavailable(f"{failure} ({error})") from error


def _zeros(size: int) -> cupy.cuda.Memory:
    """The allocation is not from a pool, because IPC exports whole ones."""
    memory = cupy.cuda.Memory(size)
    runtime.memset(memory.ptr, 0, size)
    runtime.deviceSynchronize()
    return memory


class PeerExchange:
    """Raises `Unavailable` on every rank if the GPUs of any node cannot reach each other."""

    def __init__(self, topology: Topology, gpu_sharers: int) -> None:
        self._topology, self._node = topology, topology.node
        self._exported: list[cupy.cuda.Memory] = []
        self._opened: list[int] = []
        self._closed = share(topology, self._node.size)  # Each rank has a flag.
        self._rounds: list[MergePeers] = []
        try:
            probes = self._exchange_handles(8)
            reaches = topology.gather([self._can_open(*entry) for entry in enumerate(probes)], self._node)
            teams = topology.together(lambda: self._own_teams(reaches))
            for number in range(max(topology.gather(len(teams)))):  # Nodes may differ, and all must take part.
                self._add_round(teams[number] if number < len(teams) else [], gpu_sharers)
        except Unavailable:
            self.close()
            raise
        self._states = cupy.cuda.Memory((1 + len(teams)) * abi.STEP_STATE_BYTES)
        self.states_address, self.merged_address = self._states.ptr, self._states.ptr + abi.STEP_STATE_BYTES

    def _exchange_handles(self, size: int) -> list[bytes]:
        def export() -> bytes:
            with _explained("CUDA cannot export its memory"):
                self._exported.append(_zeros(size))
                return runtime.ipcGetMemHandle(self._exported[-1].ptr)

        return self._topology.gather(self._topology.together(export), self._node)

    def _open(self, rank: int, handle: bytes) -> int:
        if rank == self._node.rank:
            return self._exported[-1].ptr
        with _explained(f"it cannot open the memory of its node's rank {rank}"):
            self._opened.append(runtime.ipcOpenMemHandle(handle))
        return self._opened[-1]

    def _can_open(self, rank: int, handle: bytes) -> bool:
        """Trying is the only test that also covers GPUs which the launcher hides."""
        with contextlib.suppress(Unavailable):
            return bool(self._open(rank, handle))
        return False

    def _own_teams(self, reaches: list[list[bool]]) -> list[list[int]]:
        """Returns the ranks that this one merges with in each round."""
        if len(reaches) > abi.MAX_PEERS:
            raise Unavailable(f"its node has {len(reaches)} ranks, and peer memory joins at most {abi.MAX_PEERS}")
        if (rounds := plan_rounds(reaches)) is None:
            raise Unavailable("too many GPUs of its node are hidden from each other or allow no peer access")
        return [team for teams in rounds for team in teams if self._node.rank in team]

    def _add_round(self, team: list[int], gpu_sharers: int) -> None:
        handles = self._exchange_handles(max(2 * len(team) * 2 * abi.STEP_STATE_BYTES, 8))
        mailboxes = self._topology.together(lambda: [self._open(rank, handles[rank]) for rank in team])
        if team:
            ranks = [self._topology.node_ranks[rank] for rank in team]
            self._rounds.append(MergePeers(mailboxes, ranks, team.index(self._node.rank), _zeros(8), gpu_sharers))

    def connect(self, failure_address: int, outcome_address: int, timeout: float) -> None:
        """The addresses are those of `Peers` in abi.h."""
        for kernel in self._rounds:
            kernel.connect(failure_address, outcome_address, timeout)

    def merge(self, stream: int, rows: int, width: int, output: tuple[int, ...], merged: int) -> None:
        """Writes the merged state rows to the address `merged` or, if that is 0, finished rows to `output`."""
        states = self.states_address
        if len(self._rounds) > 1:
            states += 2 * abi.STEP_STATE_BYTES
            self._rounds[0](stream, self.states_address, rows, width, abi.NO_OUTPUT, states)
        self._rounds[-1](stream, states, rows, width, output, merged)

    def close(self) -> None:
        """CUDA forbids freeing memory that a peer still has open. A peer that has died never closes it."""
        while self._opened:
            runtime.ipcCloseMemHandle(self._opened.pop())
        self._closed[self._node.rank] = True
        deadline = time.monotonic() + CLOSE_SECONDS
        while not self._closed.all() and time.monotonic() < deadline:
            time.sleep(1e-3)
        if not self._closed.all():
            _never_freed.extend(self._exported)
        self._exported.clear()
