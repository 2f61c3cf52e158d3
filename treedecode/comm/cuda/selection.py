"""Picks how the GPUs of a node merge: at start-up, the faster of the paths that give the right answer."""

import statistics
import time

import cupy
import cupyx
import numpy as np
from cupy.cuda import runtime

from ...errors import Unavailable
from ...kernels import abi
from .group import GpuGroup
from .peers import PeerExchange

ROWS, DIMS = 32, 128  # a Llama-8B step
WIDTH = DIMS + abi.STATE_TRAILER
TIMED_STEPS = 9
TRIAL_TIMEOUT = 5.0


def choose_path(group: GpuGroup, wanted: str, gpu_sharers: int, faults: tuple[int, int]) -> tuple[str, str]:
    """Sets the group to "peer" or "host", and returns that and why. `faults` has the GPU's addresses of `Faults`."""
    topology = group.host.topology
    if wanted == "host":
        return "host", "as asked"
    if wanted == "auto" and topology.nodes == topology.size:
        return "host", "no node has two ranks"
    trial, peers = Trial(group), None
    try:
        peers = PeerExchange(topology, gpu_sharers)
        trial.check(peers, faults[0])
    except Unavailable as error:
        if peers:
            peers.close()
        group.use(None)
        if wanted == "peer":
            raise Unavailable(f"combine=peer cannot work: {error}. Use combine=auto") from error
        return "host", f"peer memory cannot be used: {error}"
    peers.connect(*faults, topology.timeout)
    if wanted == "peer":
        return "peer", "as asked"
    host_time, peer_time = trial.microseconds(None), trial.microseconds(peers)
    timings = f"a step takes {peer_time:.0f} us through peer memory and {host_time:.0f} us through the host"
    if peer_time <= host_time:
        return "peer", timings
    peers.close()
    group.use(None)
    return "host", f"{timings}, as when ranks time-slice a GPU without MPS"


class Trial:
    def __init__(self, group: GpuGroup) -> None:
        self._topology, self._group = group.host.topology, group
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._states = np.random.default_rng(self._topology.rank).uniform(0.5, 2, (ROWS, WIDTH)).astype(np.float32)
        self._states[:, -2:] = 0  # the signature
        self._out = cupyx.empty_pinned((ROWS, DIMS), np.float32)

    def _load(self, peers: PeerExchange | None) -> None:
        self._group.use(peers)
        runtime.memcpy(self._group.states_address, self._states.ctypes.data, self._states.nbytes, runtime.memcpyDefault)
        runtime.deviceSynchronize()
        self._topology.gather(None)

    def _step(self) -> float:
        start = time.perf_counter()
        output = self._out.ctypes.data, 0, abi.DTYPE_CODES["float32"], DIMS
        self._group.merge(self._stream.ptr, ROWS, WIDTH, output)
        self._stream.synchronize()
        return time.perf_counter() - start

    def check(self, peers: PeerExchange, failure_address: int) -> None:
        self._load(None)
        self._step()
        expected = self._out.copy()
        outcome = cupyx.zeros_pinned(1, np.uint32)  # a trial that fails must not fail the job
        peers.connect(failure_address, outcome.ctypes.data, TRIAL_TIMEOUT)
        for _ in ("odd mailbox", "even mailbox"):
            self._out[:] = 0
            self._load(peers)
            self._step()
            if not all(self._topology.gather(bool(np.allclose(self._out, expected, rtol=1e-5, atol=0)))):
                raise Unavailable("its trial " + ("timed out" if outcome[0] else "gave a wrong result"))

    def microseconds(self, peers: PeerExchange | None) -> float:
        self._load(peers)
        return 1e6 * max(self._topology.gather(statistics.median(self._step() for _ in range(TIMED_STEPS))))
