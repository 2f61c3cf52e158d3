"""`bench ladder`: one decode step on the same inputs, from sequential C up to the fused CUDA kernel."""

import ctypes
import functools
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ... import Engine, spawn
from ...kernels.cpu.attend import supported_instruction_sets
from ..harness import OURS, Case, Row, Workload
from ..harness.arrays import to_torch

REPEATS, SEQUENTIAL_REPEATS = 20, 3
SPLITS = 1, 16, 128
Timing = tuple[str, float, float]  # It holds the method, its microseconds and its error.


def measure(tokens: int, cores: int, device: str) -> Iterator[Row]:
    work = Workload(Case((tokens,)))
    for timing in itertools.chain(_on_cpus(work, cores), () if device == "cpu" else _on_gpu(work, device)):
        yield Row("decode", *timing, size=tokens)


def _head_major(work: Workload) -> list[np.ndarray]:
    return [np.tile(np.ascontiguousarray(x[0].swapaxes(0, 1)), (1, work.repeats, 1)) for x in (work.k, work.v)]


def _sequential(work: Workload) -> Callable[[], np.ndarray]:
    spec, case = importlib.util.find_spec(f"{__package__}._sequential"), work.case
    assert spec
    function, q = ctypes.CDLL(spec.origin).sequential_attention, work.q.astype(np.float32)
    arrays = q, *_head_major(work), np.empty(case.lengths, np.float32), np.empty_like(q)

    def step() -> np.ndarray:
        function(*(array.ctypes for array in arrays), case.lengths[0], case.q_heads, case.kv_heads, case.dim)
        return arrays[-1]

    return step


def _on_cpus(work: Workload, cores: int) -> Iterator[Timing]:
    yield "sequential C", *work.time("sequential C", _sequential(work), SEQUENTIAL_REPEATS)
    size = 2 * work.case.cache_bytes
    engines = [(f"fused, {name}", name, 1) for name in supported_instruction_sets()]
    for method, kernel, threads in [*engines, (f"{cores} OpenMP threads", "auto", cores)]:
        with Engine(device="cpu", cache_size=size, kernel=kernel, threads=threads) as engine:
            yield method, *work.time_on(engine, method, REPEATS)
    method = f"{cores} MPI ranks, through the service"
    with spawn(cores, device="cpu", cache_size=size // cores + (1 << 20), threads=1) as client:
        yield method, *work.time_on(client, method, REPEATS)


def _on_gpu(work: Workload, device: str) -> Iterator[Timing]:
    """Every method is replayed from a CUDA graph, so that none pays for its launches."""
    import torch

    from ..harness.cuda_graphs import time_in_torch_graph
    from . import unfused

    case = work.case
    q, k, v = (to_torch(array).to(device) for array in (work.q, *_head_major(work)))

    def timed(method: str, step: Callable[[], Any], slack: int = 1) -> Timing:
        error = work.error(method, step().reshape(q.shape).float().cpu(), slack)
        return method, time_in_torch_graph(lambda _: step(), 1), error

    with Engine(device=device, cache_size=2 * case.cache_bytes) as engine:
        arrays = q.reshape(case.kv_heads, -1, 1, case.dim), k, v
        streams = [torch.cuda.Stream() for _ in range(case.kv_heads)]
        for method, step in {
            "unfused CUDA": functools.partial(unfused.attention, *arrays),
            "unfused CUDA, a stream per head": functools.partial(unfused.attention_on_streams, *arrays, streams),
        }.items():
            yield min(timed(method, functools.partial(step, splits=splits), unfused.SLACK) for splits in SPLITS)
        seq = work.filled(engine)
        yield timed(OURS, lambda: seq.attend(q))
