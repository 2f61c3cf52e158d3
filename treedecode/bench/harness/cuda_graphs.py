"""Times GPU work without the host's part, by replaying it from a CUDA graph or by queueing it in advance."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import cupy

REPLAYS, WARM_UP_REPLAYS, MIN_CALLS = 15, 3, 8
FASTEST_CLOCK = 2e9
STALL = 'extern "C" __global__ void stall(long long n) { for (auto start = clock64(); clock64() - start < n;); }'
Call = Callable[[int], Any]  # It takes the index of a copy of the cache.


def _rotation(copies: int) -> list[int]:
    return [index % copies for index in range(max(copies, MIN_CALLS))]


def _time_replays(replay: Callable[[], object], calls: int, before: Callable[[], object] = lambda: None) -> float:
    """Returns the microseconds per call. `replay` must launch on CuPy's current stream."""
    start, end, times = cupy.cuda.Event(), cupy.cuda.Event(), []
    cupy.cuda.runtime.deviceSynchronize()
    for _ in range(REPLAYS):
        before()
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


def time_queued(call: Call, copies: int) -> float:
    """Times ordinary calls. The GPU is held up until the host has queued them all."""
    order, stall = _rotation(copies), cupy.RawKernel(STALL, "stall")

    def calls() -> None:
        for index in order:
            call(index)

    calls()
    start = time.perf_counter()
    calls()
    cycles = int(2 * (time.perf_counter() - start) * FASTEST_CLOCK)
    return _time_replays(calls, len(order), lambda: stall((1,), (1,), (cupy.int64(cycles),)))


def time_in_torch_graph(call: Call, copies: int) -> float:
    import torch

    order, graph = _rotation(copies), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in order:
            call(index)
    return _time_replays(graph.replay, len(order))
