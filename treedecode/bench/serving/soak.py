"""`bench soak`: many clients for a long time, with every answer checked, and then an idle service."""

import itertools
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import numpy as np

from ... import Error, Store, connect, reference, spawn
from ...sizes import format_size
from ..harness import OURS, Row, checked_error, median_microseconds
from ..harness.processes import cpu_seconds, describe_ranks, resident_bytes

KV_HEADS, Q_HEADS, DIM, MOST_TOKENS, STEPS = 2, 8, 64, 1000, 40
SAMPLES = 10


def measure(ranks: int, clients: int, seconds: float, idle_seconds: float, device: str) -> tuple[list[Row], str]:
    with tempfile.TemporaryDirectory() as directory:
        endpoint, size = Path(directory, "endpoint.json"), f"{4 * clients + 16}MiB"
        flags = {"endpoint_file": endpoint, "state_dir": directory, "checkpoint_every": seconds / SAMPLES}
        with spawn(ranks, device=device, cache_size=size, **flags) as client:
            busy = _soak(client, endpoint, clients, seconds)
        with spawn(ranks, device=device, cache_size=size) as client:
            return [busy, _idle(client, idle_seconds)], describe_ranks(client)


def _soak(client: Store, endpoint: Path, clients: int, seconds: float) -> Row:
    with ProcessPoolExecutor(clients, multiprocessing.get_context("spawn")) as pool:
        jobs, memory = [pool.submit(_run_client, endpoint, seed, seconds) for seed in range(clients)], []
        while wait(jobs, seconds / SAMPLES).not_done:
            memory.append(resident_bytes(client))
        steps, errors = zip(*(job.result() for job in jobs), strict=True)
    if any(rank["used_bytes"] for rank in client.stats()["ranks"]):
        raise Error("the clients have freed their sequences, but memory is still in use")
    note = f"{sum(steps)} steps checked; the ranks' memory, in turn: {', '.join(map(format_size, memory))}"
    return Row(f"{clients} clients for {seconds:g} s, per step", OURS, 1e6 * seconds / sum(steps), max(errors), note)


def _run_client(endpoint: Path, seed: int, seconds: float) -> tuple[int, float]:
    """Connects, fills, forks or reloads, decodes and leaves, over and over. Returns the steps and the worst error."""
    rng, deadline, worst = np.random.default_rng(seed), time.monotonic() + seconds, 0.0
    for rounds in itertools.count(1):
        tokens = int(rng.integers(MOST_TOKENS))
        k, v = rng.standard_normal((2, tokens + STEPS, KV_HEADS, DIM), np.float32).astype(np.float16)
        q = rng.standard_normal((STEPS, Q_HEADS, DIM), np.float32).astype(np.float16)
        with connect(endpoint) as client:
            named = client.create(kv_heads=KV_HEADS, head_dim=DIM, dtype="float16", name=f"client {seed}")
            named.append(k[:tokens], v[:tokens])
            if rounds % 10 == 0:
                named.save(f"client {seed}")
            seq = named.fork() if rounds % 10 else client.load(f"client {seed}")
            outs = [seq.decode(q[i, None], k[tokens + i, None], v[tokens + i, None]) for i in range(STEPS)]
            named.free()
            seq.free()
        worst = max(worst, checked_error(OURS, np.concatenate(outs), reference.attention(q, k, v)[0], "float16"))
        if time.monotonic() > deadline:
            break
    return rounds * STEPS, worst


def _idle(client: Store, seconds: float) -> Row:
    before = cpu_seconds(client)
    time.sleep(seconds)
    start = time.perf_counter()
    client.stats()
    waking = time.perf_counter() - start
    shares = (f"{(now - then) / seconds:.1%}" for then, now in zip(before, cpu_seconds(client), strict=True))
    note = f"{median_microseconds(client.stats, 20):.0f} µs when awake; of a core, by rank: {', '.join(shares)}"
    return Row(f"stats() after {seconds:g} s idle", OURS, 1e6 * waking, note=note)
