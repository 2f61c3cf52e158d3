"""Times GPU work by replaying it from a CUDA graph, which leaves the host out."""

import statistics
from collections.abc import Callable
from typing import Any

import cupy

REPLAYS, DROPPED, LEAST_CALLS = 15, 3, 8
Call = Callable[[int], Any]  # takes the index of a copy of the cache


def rotation(copies: int) -> list[int]:
    return [index % copies for index in range(max(copies, LEAST_CALLS))]


def time_replays(replay: Callable[[], None], calls: int) -> float:
    """Microseconds per call. `replay` must launch on CuPy's current stream."""
    start, end, times = cupy.cuda.Event(), cupy.cuda.Event(), []
    cupy.cuda.runtime.deviceSynchronize()
    for _ in range(REPLAYS):
        start.record()
        replay()
        end.record()
        end.synchronize()
        times.append(1e3 * cupy.cuda.get_elapsed_time(start, end) / calls)
    return statistics.median(times[DROPPED:])


def time_in_graph(call: Call, copies: int) -> float:
    order = rotation(copies)
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        results = [call(index) for index in order]
        return time_replays(stream.end_capture().launch, len(results))
