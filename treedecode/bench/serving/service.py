"""`bench service`: what a step costs a program, through `Engine` and through the service."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from ... import Engine, Sequence, Store, connect, reference, spawn
from ...kernels.cuda.variants import SMALL_BATCH
from ..harness import OURS, Case, Row, checked_error, median_microseconds
from ..harness.processes import describe_ranks

STEPS = 250  # After so many steps the sequence is truncated, so that it stays near its nominal length.
RUNS = 8
START_SECONDS = 300


def measure(tokens: int, clients: int, seconds: float, device: str) -> tuple[list[Row], str]:
    case = Case((tokens,))
    cache_size = (clients + 2) * Case((tokens + 2 * STEPS,)).cache_bytes
    with tempfile.TemporaryDirectory() as directory:
        endpoint = Path(directory, "endpoint.json")
        with spawn(1, device=device, cache_size=cache_size, endpoint_file=endpoint) as client:
            seq, step, error = _prepared(client, case, 0)
            one = Row("one step", OURS, _time_steps(seq, step, tokens), error)
            _compile_batch_kernels(client, seq, step)
            many = Row(f"{clients} clients, per step", OURS, _time_clients(endpoint, case, clients, seconds))
            setting = f"{describe_ranks(client)}; {tokens} tokens"
    return [one, *_time_engine(case, device), many], setting


def _prepared(store: Store, case: Case, seed: int) -> tuple[Sequence, list[Any], float]:
    """Returns a filled sequence, the arrays of a step, and that step's error."""
    rng = np.random.default_rng(seed)
    seq = case.filled(store, *case.random(rng, 2, case.lengths[0], case.kv_heads))
    step: list[Any] = [case.random(rng, 1, heads) for heads in (case.q_heads, case.kv_heads, case.kv_heads)]
    out = seq.decode(*step)
    return seq, step, checked_error(OURS, out, reference.attention(step[0], *seq.read())[0], case.dtype)


def _compile_batch_kernels(store: Store, seq: Sequence, step: list[Any]) -> None:
    q, k, v = step
    for count in (1, SMALL_BATCH, SMALL_BATCH + 1):
        forks = [seq.fork(0) for _ in range(count)]
        store.decode(forks, [q] * count, [k[:0]] * count, [v[:0]] * count)
        for fork in forks:
            fork.free()


def _time_steps(seq: Sequence, step: list[Any], tokens: int) -> float:
    times = []
    for _ in range(RUNS):
        times.append(median_microseconds(lambda: seq.decode(*step), STEPS))
        seq.truncate(tokens)
    return float(np.median(times))


def _time_engine(case: Case, device: str) -> list[Row]:
    tokens = case.lengths[0]
    with Engine(device=device, cache_size=(case.copies + 2) * Case((tokens + 2 * STEPS,)).cache_bytes) as engine:
        seq, step, error = _prepared(engine, case, 0)
        rows = [Row("one step", "Engine, NumPy arrays", _time_steps(seq, step, tokens), error)]
        if engine.device == "cpu":
            return rows
        import cupy

        from ..harness.cuda_graphs import REPLAYS, time_in_graph

        on_gpu = [cupy.asarray(array) for array in step]
        rows.append(Row("one step", "Engine, CuPy arrays, host time", _time_steps(seq, on_gpu, tokens)))
        seq.reserve(8 * REPLAYS)
        rows.append(Row("one step", "the kernel alone", time_in_graph(lambda _: seq.decode(*on_gpu), 1)))
        return rows


def _time_clients(endpoint: Path, case: Case, clients: int, seconds: float) -> float:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(clients, context) as pool:
        ready = manager.Barrier(clients, timeout=START_SECONDS)
        jobs = [pool.submit(_decode_for, endpoint, case, seed, ready, seconds) for seed in range(clients)]
        counts, starts, ends = zip(*(job.result() for job in jobs), strict=True)
    return 1e6 * (max(ends) - min(starts)) / sum(counts)


def _decode_for(endpoint: Path, case: Case, seed: int, ready: Any, seconds: float) -> tuple[int, float, float]:
    with connect(endpoint) as client:
        seq, step, _ = _prepared(client, case, seed)
        ready.wait()
        count, start = 0, time.monotonic()
        while time.monotonic() - start < seconds:
            seq.decode(*step)
            count += 1
            if count % STEPS == 0:
                seq.truncate(case.lengths[0])
        return count, start, time.monotonic()
