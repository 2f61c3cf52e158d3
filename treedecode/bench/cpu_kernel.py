"""`bench kernel` on CPUs: all ranks together, beside PyTorch and a plain read on the same cores."""

import importlib.util
import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import reference
from ..api.tensors import from_host
from ..engine.engine import Engine
from ..errors import InvalidRequest
from .cases import Case, checked_error
from .internals import backend_of
from .results import OURS, Row, median_microseconds

REPEATS = 20


def measure(name: str, case: Case, kernel: str, with_peers: bool) -> list[Row]:
    if len(case.lengths) > 1:
        raise InvalidRequest(f"the case {name} is for GPUs: PyTorch has no ragged batch to compare with on CPUs")
    rng = np.random.default_rng(0)
    q = case.random(rng, case.q_tokens, case.q_heads)
    k, v = (case.random(rng, case.lengths[0], case.kv_heads) for _ in "kv")
    with Engine(device="cpu", kernel=kernel) as engine:
        topology = backend_of(engine).topology
        seqs = [engine.create(**case.geometry) for _ in range(case.copies)]
        for seq in seqs:
            seq.append(k, v)
        out, stored = seqs[0].attend(q), (k, v) if case.dtype == case.input_dtype else seqs[0].read()
        time = max(topology.gather(_time(lambda seq: seq.attend(q), seqs)))
        cores = len(set().union(*topology.gather(sorted(os.sched_getaffinity(0)), topology.host)))
        rows = []
        if topology.rank == 0:
            expected = reference.attention(q[-1:], *stored)[0]
            rows.append(Row(name, OURS, time, checked_error(OURS, out[-1:], expected, case.dtype)))
            # PyTorch runs in this one process, so it is comparable only if that may use every rank's cores.
            comparable = topology.nodes == 1 and cores == len(os.sched_getaffinity(0))
            if with_peers and comparable and case.dtype == case.input_dtype and importlib.util.find_spec("torch"):
                rows += _time_pytorch(name, case, cores, (q, k, v), expected)
        topology.gather(None)  # the other ranks sleep here meanwhile
    return rows


def _time(call: Callable[[Any], object], caches: list[Any]) -> float:
    turns = itertools.cycle(caches)
    return median_microseconds(lambda: call(next(turns)), REPEATS)


def _time_pytorch(name: str, case: Case, cores: int, arrays: tuple[np.ndarray, ...], expected: np.ndarray) -> list[Row]:
    import torch

    torch.set_num_threads(cores)
    like = torch.empty(0, dtype=getattr(torch, case.dtype))
    q, k, v = (from_host(like, array).transpose(0, 1) for array in arrays)
    folded = q.reshape(1, case.kv_heads, -1, case.dim)  # a group's heads as further tokens: the faster form
    caches = [torch.stack([k, v])[:, None] for _ in range(case.copies)]

    def attend(cache: Any) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(folded, *cache)

    error = checked_error("PyTorch", attend(caches[0]).reshape(q.shape)[None, :, -1].float(), expected, case.dtype)
    read = _time(lambda cache: cache.view(torch.float32).sum(), caches)
    return [Row(name, "plain read", read), Row(name, "PyTorch", _time(attend, caches), error)]
