"""`bench kernel` on CPUs: all ranks together, beside PyTorch and a plain read on the same cores."""

import functools
import importlib.util
import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import Engine, InvalidRequest, Sequence, reference
from ..harness import OURS, Case, Row, backend_of, checked_error, median_microseconds
from ..harness.arrays import random_inputs, read_all, to_torch
from ..harness.cases import FORK_CASES
from ..harness.internals import attend_batch

REPEATS = 20


def measure(name: str, case: Case, kernel: str, with_peers: bool) -> list[Row]:
    if len(case.lengths) > 1:
        raise InvalidRequest(f"the case {name} is for GPUs: PyTorch has no ragged batch to compare with on CPUs")
    q, k, v = random_inputs(case, "cpu")
    with Engine(device="cpu", kernel=kernel) as engine:
        topology = backend_of(engine).topology
        seqs = [case.filled(engine, k, v) for _ in range(case.copies)]
        stored = (k, v) if case.dtype == case.input_dtype else seqs[0].read()
        calls = [_forks_attending(seq, q) if name in FORK_CASES else functools.partial(seq.attend, q) for seq in seqs]
        out, time = calls[0](), max(topology.gather(_time(lambda call: call(), calls)))
        cores = len(set().union(*topology.host_cores))
        rows = []
        if topology.rank == 0:
            expected = reference.attention(q[-1:], *stored)[0]
            rows.append(Row(name, OURS, time, checked_error(OURS, out[-1:], expected, case.dtype)))
            # PyTorch runs in this one process, so it is comparable only if that may use every rank's cores.
            comparable = topology.nodes == 1 and cores == len(os.sched_getaffinity(0))
            if (
                with_peers
                and comparable
                and case.dtype == case.input_dtype
                and not case.is_latent
                and importlib.util.find_spec("torch")
            ):
                rows += _time_pytorch(name, case, cores, (q, k, v), expected)
        topology.gather(None)  # The other ranks sleep here meanwhile.
    return rows


def _forks_attending(seq: Sequence, q: np.ndarray) -> Callable[[], np.ndarray]:
    forks = [seq.fork() for _ in q]
    return lambda: attend_batch(forks, q[:, None])


def _time(call: Callable[[Any], object], caches: list[Any]) -> float:
    rotation = itertools.cycle(caches)
    return median_microseconds(lambda: call(next(rotation)), REPEATS)


def _time_pytorch(name: str, case: Case, cores: int, arrays: tuple[np.ndarray, ...], expected: np.ndarray) -> list[Row]:
    import torch

    torch.set_num_threads(cores)
    q, k, v = (to_torch(array).transpose(0, 1) for array in arrays)
    folded = q.reshape(1, case.kv_heads, -1, case.dim)  # Passing a group's heads as further tokens is faster.
    caches = [torch.stack([k, v])[:, None] for _ in range(case.copies)]

    def attend(cache: Any) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(folded, *cache)

    error = checked_error("PyTorch", attend(caches[0]).reshape(q.shape)[None, :, -1].float(), expected, case.dtype)
    read = _time(read_all, caches)
    return [Row(name, "plain read", read), Row(name, "PyTorch", _time(attend, caches), error)]
