"""`bench ladder`: one decode step on the same inputs, from sequential C up to the fused CUDA kernel."""

import ctypes
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..api.tensors import from_host
from ..engine.engine import Engine
from ..kernels.cpu.attend import supported_instruction_sets
from ..service.spawn import spawn
from .cases import Case
from .results import OURS, Row
from .workload import Workload

REPEATS, SEQUENTIAL_REPEATS = 20, 3
SPLITS = 1, 16, 128
Timing = tuple[str, float, float]  # the rung, its microseconds and its error


def measure(tokens: int, cores: int, device: str) -> Iterator[Row]:
    work = Workload(Case((tokens,)))
    for rung in _on_cpus(work, cores):
        yield Row("decode", *rung, size=tokens)
    if device != "cpu":
        for rung in _on_gpu(work, device):
            yield Row("decode", *rung, size=tokens)


def _head_major(work: Workload) -> list[np.ndarray]:
    return [np.tile(np.ascontiguousarray(x[0].swapaxes(0, 1)), (1, work.repeats, 1)) for x in (work.k, work.v)]


def _sequential(work: Workload) -> Callable[[], np.ndarray]:
    spec, case = importlib.util.find_spec("treedecode.bench._sequential"), work.case
    assert spec
    function, q = ctypes.CDLL(spec.origin).sequential_attention, work.q.astype(np.float32)
    arrays = q, *_head_major(work), np.empty(case.lengths, np.float32), np.empty_like(q)

    def step() -> np.ndarray:
        function(*(array.ctypes for array in arrays), case.lengths[0], case.q_heads, case.kv_heads, case.dim)
        return arrays[-1]

    return step


def _on_cpus(work: Workload, cores: int) -> Iterator[Timing]:
    yield "sequential C", *work.time("sequential C", _sequential(work), SEQUENTIAL_REPEATS)
    flags: dict[str, Any] = {"device": "cpu", "cache_size": 2 * work.case.cache_bytes}
    rungs: dict[str, dict[str, Any]] = {
        f"fused, {name}": {"kernel": name, "threads": 1} for name in supported_instruction_sets()
    }
    for rung, own_flags in (rungs | {f"{cores} OpenMP threads": {"threads": cores}}).items():
        with Engine(**flags, **own_flags) as engine:
            yield rung, *work.time_on(engine, rung, REPEATS)
    rung, flags["cache_size"] = f"{cores} MPI ranks, through the service", flags["cache_size"] // cores + (1 << 20)
    with spawn(cores, threads=1, **flags) as client:
        yield rung, *work.time_on(client, rung, REPEATS)


def _on_gpu(work: Workload, device: str) -> Iterator[Timing]:
    """All are replayed from CUDA graphs, so that none pays for its launches."""
    import torch

    from . import unfused
    from .gpu_peers import time_in_torch_graph

    like, case = torch.empty(0, dtype=torch.bfloat16, device=device), work.case
    q, k, v = (from_host(like, array) for array in (work.q, *_head_major(work)))

    def timed(rung: str, step: Callable[[], Any], slack: int = 1) -> Timing:
        error = work.error(rung, step().reshape(q.shape).float().cpu(), slack)
        return rung, time_in_torch_graph(lambda _: step(), 1), error

    with Engine(device=device, cache_size=2 * case.cache_bytes) as engine:
        arrays = q.reshape(case.kv_heads, -1, 1, case.dim), k, v
        streams = [torch.cuda.Stream() for _ in range(case.kv_heads)]
        for rung, step in {
            "unfused CUDA": functools.partial(unfused.attention, *arrays),
            "unfused CUDA, a stream per head": functools.partial(unfused.attention_on_streams, *arrays, streams),
        }.items():
            yield min(timed(rung, functools.partial(step, splits=splits), unfused.SLACK) for splits in SPLITS)
        seq = work.filled(engine)
        yield timed(OURS, lambda: seq.attend(q))
