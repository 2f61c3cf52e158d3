"""Times GPU work by replaying it from a CUDA graph, which leaves the host out."""

import statistics
from collections.abc import Callable
from typing import Any

import cupy

REPLAYS, WARM_UP_REPLAYS, MIN_CALLS = 15, 3, 8
Call = Callable[[int], Any]  # It takes the index of a copy of the cache.


def _rotation(copies: int) -> list[int]:
    return [index % copies for index in range(max(copies, MIN_CALLS))]


def _time_replays(replay: Callable[[], None], calls: int) -> float:
    """Returns the microseconds per call. `replay` must launch on CuPy's current stream."""
    start, end, times = cupy.cuda.Event(), cupy.cuda.Event(), []
    cupy.cuda.runtime.deviceSynchronize()
    for _ in range(REPLAYS):
        start.record()
        replay()
        end.record()
        end.synchronize()
        times.append(1e3 * cupy.cuda.get_elapsed_time(start, end) / calls)
    return statistics.median(times[WARM_UP_REPLAYS:])


def time_in_graph(call: Call, copies: int) -> float:
    order = _rotation(copies)
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        results = [call(index) for index in order]
        return _time_replays(stream.end_capture().launch, len(results))


def time_in_torch_graph(call: Call, copies: int) -> float:
    import torch

    order, graph = _rotation(copies), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in order:
            call(index)
    return _time_replays(graph.replay, len(order))
