"""`bench token`: where the time of one served token goes, from the HTTP client down to the kernels."""

import collections
import json
import statistics
from collections.abc import Iterator
from pathlib import Path

import torch

from ...service import launcher
from ..harness import OURS, Row
from ..serving import shapes
from ..serving.model import ModelBenchmark, read_speed
from .profiled_server import ANSWER_TOKENS, PROFILE_FILE, PROFILED_STEPS, TIMED_STEPS, WARM_UP_STEPS
from .servers import our_flags, running
from .streams import SAMPLING, Streams

BETWEEN_KERNELS, SMALL_KERNELS = "between kernels", "other kernels"
LEAST_SHARE = 0.005  # A kernel with less of the time gets no row of its own.
NAME_CHARACTERS = 60


def measure(shape: str, lengths: list[int], ranks: int, cache_dtype: str, device: str, first: str) -> Iterator[Row]:
    """`device` is the ranks' flag, and `first` the device that it gives rank 0. CPU ranks share all cores."""
    devices = 1 if device == first or first == "cpu" else min(ranks, torch.cuda.device_count())
    speed, sizes = devices * read_speed(first), ModelBenchmark(shape, lengths, False, cache_dtype, first)
    weights_time, folders = shapes.bytes_read(shapes.whole_model(shape, "meta")) / speed, list[Path]()

    def command(port: int, folder: Path) -> list[str]:
        folders.append(folder)
        flags = f"--model={shape}", "--weights=all", f"--cache-dtype={cache_dtype}", f"--device={device}"
        return launcher.mpirun(ranks, "-m", f"{__package__}.profiled_server", *our_flags(port, folder), *flags)

    with running(command) as client:
        streams = Streams(client, shape)
        for length in lengths:
            arrivals = list(streams.arrivals(streams.text(length), ANSWER_TOKENS, SAMPLING["greedy"]))
            profile, case = json.loads((folders[0] / PROFILE_FILE).read_text()), f"token-{length}"
            timed = slice(WARM_UP_STEPS, WARM_UP_STEPS + TIMED_STEPS + 1)
            arrivals, sent_at = arrivals[timed], profile["sent_at"][timed]
            yield Row(case, OURS, 1e6 * (arrivals[-1] - arrivals[0]) / TIMED_STEPS, note="at the client")
            delay = statistics.median(arrival - sent for arrival, sent in zip(arrivals, sent_at, strict=True))
            yield Row(case, "from rank 0 to the client", 1e6 * delay, note="overlaps with the next step")
            note = f"calculated from {speed / 1e3:.0f} GB/s"
            yield Row(case, "floor of the weights", weights_time, note=note)
            yield Row(case, "floor of the cache", sizes.cache_bytes(length, 1) / speed, note=note)
            for name, microseconds in time_by_kernel(profile["kernels"]).items():
                yield Row(case, name, microseconds / PROFILED_STEPS, note="on rank 0, under the profiler")


def time_by_kernel(kernels: list[tuple[str, float, float]]) -> dict[str, float]:
    """Divides the time from the first start to the last end. Where kernels overlap, the one that began first has it."""
    times, now = collections.defaultdict[str, float](float), min(start for _, start, _ in kernels)
    for name, start, end in sorted(kernels, key=lambda kernel: (kernel[1], -kernel[2])):
        times[BETWEEN_KERNELS] += max(start - now, 0)
        times[name[:NAME_CHARACTERS]] += max(end - max(start, now), 0)
        now = max(now, end)
    least, between = LEAST_SHARE * sum(times.values()), times.pop(BETWEEN_KERNELS)
    large = {name: time for name, time in sorted(times.items(), key=lambda item: -item[1]) if time >= least}
    return large | {SMALL_KERNELS: sum(time for time in times.values() if time < least), BETWEEN_KERNELS: between}
