"""Times calls by the host's clock, and defines the row that holds one measurement."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from ...diagnosis.speed import median_seconds
from .arrays import array_module

OURS = "treedecode"
ROUNDS, ROUND_SECONDS = 3, 0.1
SETTLING_PAUSES, PAUSE_SECONDS = 50, 0.03


class Row(NamedTuple):
    case: str
    method: str
    microseconds: float
    error: float | None = None  # It is the relative L2 error against float64.
    note: str = ""
    size: int | None = None  # It counts the tokens, ranks or sequences that a series of one case varies.
    read_bytes: int | None = None  # This and `flops` are calculated from the case's shape.
    flops: int | None = None
    sent_bytes: int | None = None
    peak_bytes: int | None = None


def let_threads_settle() -> None:
    """After a product, BLAS's threads spin for a while, and take the cores from whatever is timed next."""
    for _ in range(SETTLING_PAUSES):
        before = time.process_time()
        time.sleep(PAUSE_SECONDS)
        if time.process_time() - before < PAUSE_SECONDS / 4:
            return


def median_microseconds(call: Callable[[], object], repeats: int) -> float:
    return 1e6 * median_seconds(call, repeats, warm_up=repeats // 5 + 1)


def loop_microseconds(call: Callable[[], object], device: str) -> float:
    """Times loops of calls, and waits for a GPU only between loops. A call of over half a second is timed once."""
    wait = (lambda: None) if device == "cpu" else array_module(device).cuda.runtime.deviceSynchronize

    def seconds(calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - start) / calls

    if (once := seconds(1)) > 0.5:
        return 1e6 * once
    return 1e6 * statistics.median(seconds(int(ROUND_SECONDS / once) + 1) for _ in range(ROUNDS))
