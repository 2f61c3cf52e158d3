"""Latency and bandwidth at each level of the tree."""

import statistics
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..engine.engine import Engine
from ..kernels import abi

if TYPE_CHECKING:
    from ..combine.topology import Topology

SHAPE: dict[str, Any] = {"kv_heads": 8, "head_dim": 128, "dtype": "float16"}
Q_HEADS, CHUNK_TOKENS, CHUNKS, TOKEN_BYTES = 32, 2048, 32, 4096
CACHE_BYTES = (CHUNKS + 1) * CHUNK_TOKENS * TOKEN_BYTES


class Speed(NamedTuple):
    microseconds: float
    gb_per_s: float

    @classmethod
    def of(cls, short: float, long: float, extra_bytes: int) -> "Speed":
        """From the seconds that a small and a large job take."""
        return cls(1e6 * short, extra_bytes / max(long - short, long / 10) / 1e9)


def _seconds(call: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 2):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def of_device(alone: Engine) -> Speed:
    """A step on one rank, and how fast it reads its cache."""
    rng, seq = np.random.default_rng(0), alone.create(**SHAPE)
    q, k = (
        rng.random((tokens, heads, 128), np.float32).astype(np.float16)
        for tokens, heads in ((1, Q_HEADS), (CHUNK_TOKENS, 8))
    )
    short = _seconds(lambda: seq.attend(q), 50)
    for _ in range(CHUNKS):
        seq.append(k, k)
    return Speed.of(short, _seconds(lambda: seq.attend(q), 9), CHUNKS * CHUNK_TOKENS * TOKEN_BYTES)


def of_combine(engine: Engine) -> Speed:
    """A step on an empty cache, which is all combine, and how fast large states are merged."""
    seq, q = engine.create(**SHAPE), np.ones((200, Q_HEADS, 128), np.float16)
    short, long = _seconds(lambda: seq.attend(q[:1]), 50), _seconds(lambda: seq.attend(q), 5)
    return Speed.of(short, long, 4 * (128 + abi.STATE_TRAILER) * Q_HEADS * (len(q) - 1))


def of_network(topology: "Topology") -> Speed | None:
    """The node leaders each pass a message to the next."""
    from ..combine.topology import wait  # imports mpi4py.MPI

    comm, (outgoing, incoming) = topology.leaders, np.zeros((2, abi.STEP_STATE_BYTES), np.uint8)
    if not comm or comm.size == 1:
        return None

    def pass_on(size: int) -> None:
        neighbours = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
        wait([comm.Irecv(incoming[:size], neighbours[0]), comm.Isend(outgoing[:size], neighbours[1])], topology.timeout)

    return Speed.of(_seconds(lambda: pass_on(8), 50), _seconds(lambda: pass_on(len(outgoing)), 5), len(outgoing))
