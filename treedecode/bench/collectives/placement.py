"""`bench placement`: what head groups, reproducible sequences and CPU ranks cost, as round trips to a service."""

import contextlib
import functools
import math
from typing import Any

import numpy as np

from ... import Sequence, Store, spawn
from ..harness import OURS, Case, Row, Workload, median_microseconds
from ..harness.processes import describe_ranks

ROUNDS, REPEATS = 9, 30


def measure(tokens: int, ranks: int, cpu_ranks: int, device: str) -> tuple[list[Row], str]:
    work = Workload(Case((tokens,)))
    with contextlib.ExitStack() as services:

        def service(count: int, caches: int, **flags: Any) -> Store:
            size = caches * work.case.cache_bytes
            return services.enter_context(spawn(count, device=device, cache_size=size, **flags))

        plain = service(ranks, 3)
        sequences = {OURS: work.filled(plain), "reproducible": work.filled(plain, reproducible=True)}
        if (groups := math.gcd(ranks, work.case.kv_heads)) > 1:
            sequences[f"{groups} head groups"] = work.filled(service(ranks, 2, head_groups=groups))
        if cpu_ranks:
            mixed = service(ranks + cpu_ranks, 2, cpu_ranks=cpu_ranks)
            sequences[f"with {cpu_ranks} idle CPU ranks"] = idle = work.filled(mixed)
        rows = _time_interleaved(f"{ranks} rank(s)", work, sequences)
        if cpu_ranks:
            idle.free()
            rows += _time_overflow(mixed, Workload(Case((4 * ranks * tokens,))), ranks)
        return rows, f"{describe_ranks(plain)}; {tokens} tokens"


def _time_interleaved(case: str, work: Workload, sequences: dict[str, Sequence]) -> list[Row]:
    """A round trip drifts by more than these methods differ, so they take turns."""
    steps = {method: functools.partial(seq.attend, work.q) for method, seq in sequences.items()}
    errors = [work.error(method, step()) for method, step in steps.items()]
    rounds = [[median_microseconds(step, REPEATS) for step in steps.values()] for _ in range(ROUNDS)]
    return [Row(case, *found) for found in zip(steps, np.median(rounds, axis=0), errors, strict=True)]


def _time_overflow(store: Store, work: Workload, gpus: int) -> list[Row]:
    seq, name = work.filled(store), "twice the GPUs' pools"
    spilled = sum(rank["used_bytes"] for rank in store.stats()["ranks"] if rank["device"] == "cpu")
    return [
        Row(name, OURS, *work.time(OURS, lambda: seq.attend(work.q), REPEATS), f"{spilled} bytes on CPU ranks"),
        Row(name, "copying the overflow", _time_upload(spilled // gpus), note="pinned; no attention"),
    ]


def _time_upload(size: int) -> float:
    import cupy
    import cupyx

    source, target, runtime = cupyx.zeros_pinned(size, np.uint8), cupy.cuda.Memory(size), cupy.cuda.runtime
    return median_microseconds(lambda: runtime.memcpy(target.ptr, source.ctypes.data, size, runtime.memcpyDefault), 5)
