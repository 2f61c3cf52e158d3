"""`bench kernel` for the attention variants: what each costs beside plain decode."""

from typing import Any

import cupy
import numpy as np

from ... import Engine, Sequence, reference
from ..harness import OURS, Case, Row, checked_error
from ..harness.arrays import random_inputs, to_host
from ..harness.cases import CASES
from ..harness.cuda_graphs import time_in_graph

WINDOW = 4096


def measure(name: str, case: Case, kernel: str) -> list[Row]:
    q, k, v = random_inputs(case, "cuda")
    size = int(1.2 * case.copies * case.cache_bytes)
    with Engine(device=f"cuda:{q.device.id}", kernel=kernel, cache_size=size) as engine:
        timings = {"variants": _score_variants, "window": _window}[name.partition("-")[0]]
        rows = [Row(name, *timing) for timing in timings(engine, case, q, k, v)]
    cupy.get_default_memory_pool().free_all_blocks()
    return rows


def _copies(engine: Engine, case: Case, k: Any, v: Any, **keywords: Any) -> list[Sequence]:
    return [case.filled(engine, k, v, **keywords) for _ in range(case.copies)]


def _timed(method: str, seqs: list[Sequence], q: Any, k: Any, v: Any, **options: Any) -> tuple[str, float, float]:
    """Checks the first KV head of the first sequence, whose visible tokens are `k` and `v`."""
    group = q.shape[1] // k.shape[1]
    on_gpu = {name: cupy.asarray(value) if np.ndim(value) else value for name, value in options.items()}
    expected = reference.attention(q.get()[:, :group], *(to_host(x[:, :1]) for x in (k, v)), **options)[0]
    error = checked_error(method, seqs[0].attend(q, **on_gpu).get()[:, :group], expected, seqs[0].dtype)
    return method, time_in_graph(lambda copy: seqs[copy].attend(q, **on_gpu), len(seqs)), error


def _score_variants(engine: Engine, case: Case, q: Any, k: Any, v: Any) -> list[tuple[Any, ...]]:
    seqs, by_head = _copies(engine, case, k, v), np.linspace(1e-4, 1e-2, case.q_heads, dtype=np.float32)
    variants = {"softcap": 50.0, "alibi": by_head, "sinks": by_head}
    timings = [_timed(f"{OURS}, {name}", seqs, q, k, v, **{name: value}) for name, value in variants.items()]
    timings.insert(0, _timed(OURS, seqs, q, k, v))
    for seq in seqs:
        seq.free()
    return [*timings, _timed(f"{OURS}, reproducible", _copies(engine, case, k, v, reproducible=True), q, k, v)]


def _window(engine: Engine, case: Case, q: Any, k: Any, v: Any) -> list[tuple[Any, ...]]:
    """The first row is a plain cache of the window's size."""
    short, long, visible = CASES["gqa-4k"], case.filled(engine, k, v), (k[-WINDOW:], v[-WINDOW:])
    forks = [long.fork(len(k) - copy * WINDOW) for copy in range(short.copies)]  # No two windows overlap.
    plain = _timed(OURS, _copies(engine, short, *visible), q, *visible)
    return [(*plain, "a plain 4K cache"), _timed(f"{OURS}, 4K window", forks, q, *visible, window=WINDOW)]
