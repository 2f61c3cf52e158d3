"""Broadcasts rank 0's requests in order: over MPI to the first rank of each node, and then through shared memory."""

import math

import numpy as np

from ...comm.shared_memory import COUNTER_BYTES, share
from ...comm.topology import Topology, timed_out, wait
from ...kernels.cpu import library
from ...tracing import traced
from ..protocol import frames
from ..protocol.frames import Frame

IDLE_POLL_SECONDS = 0.01  # MPI has no wait that sleeps, so an idle node leader polls at this interval.


class Relay:
    def __init__(self, topology: Topology) -> None:
        self._topology, self._native = topology, library()
        counters_bytes = (2 + topology.node.size) * COUNTER_BYTES
        self._memory = share(topology, counters_bytes + frames.RELAYED.frame_bytes)
        self._buffer = self._memory[counters_bytes:]
        self._view = self._buffer.data
        self._frames = frames.FrameCache(self._view)
        base = self._memory.ctypes.data
        self._never_failed, self._posted, *self._done = range(base, base + counters_bytes, COUNTER_BYTES)
        self._count = 0
        self._leaders = topology.leaders if topology.nodes > 1 else None

    @traced
    def send(self, frame: Frame) -> None:
        """Broadcasts a request. Only rank 0 calls this."""
        self._await_readers()
        size = 0
        for part in frames.encode(frame):
            self._view[size : size + len(part)] = part
            size += len(part)
        self._broadcast(self._topology.timeout)

    def receive(self) -> Frame:
        """Sleeps until the next request. Its arrays stay valid until the following call."""
        if self._topology.node.rank == 0:
            self._await_readers()
            self._broadcast(math.inf)
        else:
            self._native.td_signal(self._done[self._topology.node.rank], self._count)
            self._count += 1
            self._native.td_await(self._posted, self._count, self._never_failed, math.inf)
        frame = self._frames.frame(frames.RELAYED)
        assert frame
        return frame

    def _await_readers(self) -> None:
        for done in self._done[1:]:
            if self._native.td_await(done, self._count, self._never_failed, self._topology.timeout):
                raise timed_out(self._topology.timeout)

    def _broadcast(self, timeout: float) -> None:
        if self._leaders:
            prefix: np.ndarray = self._buffer[: frames.PREFIX.size]
            wait([self._leaders.Ibcast(prefix)], timeout, IDLE_POLL_SECONDS)
            rest = self._buffer[len(prefix) : frames.frame_size(self._view, frames.RELAYED)]
            wait([self._leaders.Ibcast(rest)], self._topology.timeout)
        self._count += 1
        self._native.td_signal(self._posted, self._count)
