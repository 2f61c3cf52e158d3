"""`bench placement`: what head groups, reproducible sequences and CPU ranks cost, as round trips to a service."""

import math
from typing import Any

import numpy as np

from .. import reference
from ..api.store import Store
from ..service.spawn import spawn
from .cases import Case, checked_error
from .results import OURS, Row, median_microseconds

REPEATS, DISTINCT_TOKENS = 50, 4096


class Workload:
    """A cache that repeats some random tokens, so that float64 need only go over those."""

    def __init__(self, tokens: int) -> None:
        self.case, rng = Case((tokens,)), np.random.default_rng(0)
        self._q, (self._k, self._v) = self.case.random(rng, 1, 32), self.case.random(rng, 2, DISTINCT_TOKENS, 8)
        self._expected = reference.attention(self._q, self._k, self._v)[0]

    def time(self, store: Store, **keywords: Any) -> tuple[float, float, int]:
        """Microseconds, the error, and the bytes that CPU ranks held."""
        seq = store.create(**self.case.geometry, **keywords)
        for _ in range(self.case.lengths[0] // DISTINCT_TOKENS):
            seq.append(self._k, self._v)
        error = checked_error(OURS, seq.attend(self._q), self._expected, seq.dtype)
        time = median_microseconds(lambda: seq.attend(self._q), REPEATS)
        on_cpus = sum(rank["used_bytes"] for rank in store.stats()["ranks"] if rank["device"] == "cpu")
        seq.free()
        return time, error, on_cpus


def measure(tokens: int, ranks: int, cpu_ranks: int, device: str) -> tuple[list[Row], dict[str, Any]]:
    work, name = Workload(tokens), f"{ranks} rank(s)"
    flags = {"device": device, "cache_size": 2 * work.case.cache_bytes}
    with spawn(ranks, **flags) as store:
        rows = [
            Row(name, OURS, *work.time(store)[:2]),
            Row(name, "reproducible", *work.time(store, reproducible=True)[:2]),
        ]
        stats = store.stats()
    if (groups := math.gcd(ranks, work.case.kv_heads)) > 1:
        with spawn(ranks, head_groups=groups, **flags) as store:
            rows.append(Row(name, f"{groups} head groups", *work.time(store)[:2]))
    if cpu_ranks:
        with spawn(ranks + cpu_ranks, cpu_ranks=cpu_ranks, **flags) as store:
            rows.append(Row(name, f"with {cpu_ranks} idle CPU ranks", *work.time(store)[:2]))
            time, error, spilled = Workload(4 * ranks * tokens).time(store)
        name = "twice the GPUs' pools"
        rows.append(Row(name, OURS, time, error, f"{spilled} bytes on {cpu_ranks} CPU ranks"))
        rows.append(Row(name, "copying the overflow", _time_upload(spilled // ranks), note="pinned; no attention"))
    return rows, stats


def _time_upload(size: int) -> float:
    import cupy
    import cupyx

    source, target, runtime = cupyx.zeros_pinned(size, np.uint8), cupy.cuda.Memory(size), cupy.cuda.runtime
    return median_microseconds(lambda: runtime.memcpy(target.ptr, source.ctypes.data, size, runtime.memcpyDefault), 5)
