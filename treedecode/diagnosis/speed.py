"""Measures latency and bandwidth on one device, within a node and between nodes."""

import statistics
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..engine.engine import Engine
from ..kernels import abi

if TYPE_CHECKING:
    from ..comm.topology import Topology

Q_HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
SHAPE: dict[str, Any] = {"kv_heads": KV_HEADS, "head_dim": HEAD_DIM, "dtype": "float16"}
CHUNK_TOKENS, CHUNKS, TOKEN_BYTES = 2048, 32, 4 * KV_HEADS * HEAD_DIM
CACHE_BYTES = (CHUNKS + 1) * CHUNK_TOKENS * TOKEN_BYTES


class Speed(NamedTuple):
    microseconds: float
    gb_per_s: float

    @classmethod
    def of(cls, short: float, long: float, extra_bytes: int) -> "Speed":
        """Takes the seconds of a small and a large operation. The first is the latency; the gap gives the bandwidth."""
        return cls(1e6 * short, extra_bytes / max(long - short, long / 10) / 1e9)


def median_seconds(call: Callable[[], object], repeats: int, warm_up: int = 2) -> float:
    times = []
    for _ in range(warm_up + repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:])


def measure_device(engine: Engine) -> Speed:
    """Measures a step's latency on an engine of one rank, and the bandwidth at which it reads its cache."""
    rng, seq = np.random.default_rng(0), engine.create(**SHAPE)
    q, k = (
        rng.random((tokens, heads, HEAD_DIM), np.float32).astype(np.float16)
        for tokens, heads in ((1, Q_HEADS), (CHUNK_TOKENS, KV_HEADS))
    )
    short = median_seconds(lambda: seq.attend(q), 50)
    for _ in range(CHUNKS):
        seq.append(k, k)
    return Speed.of(short, median_seconds(lambda: seq.attend(q), 9), CHUNKS * CHUNK_TOKENS * TOKEN_BYTES)


def measure_combine(engine: Engine) -> Speed:
    """Measures steps on an empty cache, whose whole time goes into merging the ranks' results."""
    seq, q = engine.create(**SHAPE), np.ones((200, Q_HEADS, HEAD_DIM), np.float16)
    short, long = median_seconds(lambda: seq.attend(q[:1]), 50), median_seconds(lambda: seq.attend(q), 5)
    return Speed.of(short, long, 4 * (HEAD_DIM + abi.STATE_TRAILER) * Q_HEADS * (len(q) - 1))


def measure_network(topology: "Topology") -> Speed | None:
    """Measures messages that the first rank of each node sends to the first rank of the next node."""
    from ..comm.topology import wait  # This imports mpi4py.MPI.

    comm, (outgoing, incoming) = topology.leaders, np.zeros((2, abi.STEP_STATE_BYTES), np.uint8)
    if not comm or comm.size == 1:
        return None

    def send_to_next(size: int) -> None:
        neighbours = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
        wait([comm.Irecv(incoming[:size], neighbours[0]), comm.Isend(outgoing[:size], neighbours[1])], topology.timeout)

    short, long = median_seconds(lambda: send_to_next(8), 50), median_seconds(lambda: send_to_next(len(outgoing)), 5)
    return Speed.of(short, long, len(outgoing))
