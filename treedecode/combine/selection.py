"""Picks the node level of a GPU job at start-up: the faster of the paths that give the right answer."""

import statistics
import time

import cupy
import cupyx
import numpy as np
from cupy.cuda import runtime

from ..errors import Unavailable
from ..kernels import abi
from .gpu import GpuTree
from .peers import PeerExchange
from .topology import Topology

ROWS, DIMS = 32, 128  # a Llama-8B step
WIDTH = DIMS + abi.STATE_TRAILER
TIMED_STEPS = 9
TRIAL_TIMEOUT = 5.0


def choose_path(topology: Topology, tree: GpuTree, wanted: str, gpu_sharers: int) -> tuple[str, str]:
    """Sets the tree to "peer" or "host", and returns that and why."""
    if wanted == "host":
        return "host", "as asked"
    if wanted == "auto" and topology.nodes == topology.size:
        return "host", "no node has two ranks"
    trial, peers = Trial(topology, tree), None
    try:
        peers = PeerExchange(topology, gpu_sharers)
        trial.check(peers)
    except Unavailable as error:
        if peers:
            peers.close()
        tree.use(None)
        if wanted == "peer":
            raise Unavailable(f"combine=peer cannot work: {error}. Use combine=auto") from error
        return "host", f"peer memory cannot be used: {error}"
    peers.connect(tree.failure_address, tree.outcome_address, topology.timeout)
    if wanted == "peer":
        return "peer", "as asked"
    host_time, peer_time = trial.microseconds(None), trial.microseconds(peers)
    timings = f"a step takes {peer_time:.0f} us through peer memory and {host_time:.0f} us through the host"
    if peer_time <= host_time:
        return "peer", timings
    peers.close()
    tree.use(None)
    return "host", f"{timings}, as when ranks time-slice a GPU without MPS"


class Trial:
    def __init__(self, topology: Topology, tree: GpuTree) -> None:
        self._topology, self._tree = topology, tree
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._states = np.random.default_rng(topology.rank).uniform(0.5, 2, (ROWS, WIDTH)).astype(np.float32)
        self._states[:, -2:] = 0  # the signature
        self._out = cupyx.empty_pinned((ROWS, DIMS), np.float32)

    def _load(self, peers: PeerExchange | None) -> None:
        self._tree.use(peers)
        runtime.memcpy(self._tree.states_address, self._states.ctypes.data, self._states.nbytes, runtime.memcpyDefault)
        runtime.deviceSynchronize()
        self._topology.gather(None)

    def _step(self) -> float:
        start = time.perf_counter()
        output = self._out.ctypes.data, 0, abi.DTYPE_CODES["float32"], DIMS
        self._tree.finish_on_gpu(self._stream.ptr, ROWS, WIDTH, output)
        self._stream.synchronize()
        return time.perf_counter() - start

    def check(self, peers: PeerExchange) -> None:
        self._load(None)
        self._step()
        expected = self._out.copy()
        outcome = cupyx.zeros_pinned(1, np.uint32)  # a trial that fails must not fail the job
        peers.connect(self._tree.failure_address, outcome.ctypes.data, TRIAL_TIMEOUT)
        for _ in ("odd mailbox", "even mailbox"):
            self._out[:] = 0
            self._load(peers)
            self._step()
            if not all(self._topology.gather(bool(np.allclose(self._out, expected, rtol=1e-5, atol=0)))):
                raise Unavailable("its trial " + ("timed out" if outcome[0] else "gave a wrong result"))

    def microseconds(self, peers: PeerExchange | None) -> float:
        self._load(peers)
        return 1e6 * max(self._topology.gather(statistics.median(self._step() for _ in range(TIMED_STEPS))))
