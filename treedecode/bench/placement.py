"""`bench placement`: what head groups, reproducible sequences and CPU ranks cost, as round trips to a service."""

import math
from typing import Any

import numpy as np

from ..api.store import Store
from ..service.spawn import spawn
from .cases import Case
from .results import OURS, Row, median_microseconds
from .workload import Workload

REPEATS = 50


def measure(tokens: int, ranks: int, cpu_ranks: int, device: str) -> tuple[list[Row], dict[str, Any]]:
    work = Workload(Case((tokens,)))
    flags = {"device": device, "cache_size": 2 * work.case.cache_bytes}

    def timed(store: Store, method: str, **keywords: Any) -> Row:
        return Row(f"{ranks} rank(s)", method, *work.time_on(store, method, REPEATS, **keywords))

    with spawn(ranks, **flags) as store:
        rows, stats = [timed(store, OURS), timed(store, "reproducible", reproducible=True)], store.stats()
    if (groups := math.gcd(ranks, work.case.kv_heads)) > 1:
        with spawn(ranks, head_groups=groups, **flags) as store:
            rows.append(timed(store, f"{groups} head groups"))
    if cpu_ranks:
        with spawn(ranks + cpu_ranks, cpu_ranks=cpu_ranks, **flags) as store:
            rows.append(timed(store, f"with {cpu_ranks} idle CPU ranks"))
            rows += _overflowing(store, Workload(Case((4 * ranks * tokens,))), ranks)
    return rows, stats


def _overflowing(store: Store, work: Workload, gpus: int) -> list[Row]:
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
