"""`bench planning`: what a batch's step costs the host, planned once and replayed, or called layer by layer."""

import time
from collections.abc import Callable, Iterator

import cupy
import numpy as np

from ... import Engine
from ..harness import OURS, Row

STEPS = 256  # Every sequence begins several new pages in so many.


def measure(sequences: int, layers: int, device: str) -> Iterator[Row]:
    with Engine(device=device) as engine, cupy.cuda.Stream(non_blocking=True) as stream:
        parent = engine.create(kv_heads=8, head_dim=128, dtype="float16", layers=layers)
        prompt = cupy.ones((1024, 8, 128), np.float16)
        for layer in range(layers):
            parent.append(prompt, prompt, layer)
        seqs = [parent.fork(length) for length in np.random.default_rng(0).integers(512, 1024, sequences)]
        q, k, v = (cupy.ones((sequences, heads, 128), np.float16) for heads in (32, 8, 8))
        step = engine.planned_step(parent, sequences)
        stream.begin_capture()
        outputs = [step.run(q, k, v, layer) for layer in range(layers)]
        graph = stream.end_capture()

        def planned() -> float:
            with step.plan(seqs):
                start = time.perf_counter()
                graph.launch()
                return time.perf_counter() - start

        def by_layer() -> float:
            outputs[:] = [engine.decode(seqs, q[:, None], k[:, None], v[:, None], layer) for layer in range(layers)]
            return 0

        def row(method: str, call: Callable[[], float]) -> Row:
            """`call` returns the part of its time that is not to count."""
            times = []
            for _ in range(1 + STEPS):
                stream.synchronize()
                start = time.perf_counter()
                launching = call()
                times.append(1e6 * (time.perf_counter() - start - launching))
            note = f"the mean, with new pages; the median is {np.median(times[1:]):.0f} µs"
            return Row(f"{sequences} sequences, {layers} layers", method, float(np.mean(times[1:])), note=note)

        yield row(OURS, planned)
        yield row("one decode for each layer", by_layer)
