"""`bench paper`: the setting of the Tree Attention paper (arXiv 2408.04093), on one device and projected to many."""

from collections.abc import Iterator

from ... import Engine
from ...planning import profile
from ...planning.prediction import Plan
from ...planning.shape import Shape
from ..harness import OURS, Case, Row, Workload

HEADS, DIM, REPEATS = 16, 128, 10
LENGTHS = [80_000 << doubling for doubling in range(7)]
GPU_COUNTS = 8, 16, 32, 64, 128
# The ring gets the links' nominal speed and no latency: NVLink one way, and all eight InfiniBand ports of a DGX H100.
RING_GB_PER_S = {"within a node": 450, "between nodes": 400}
RING_SHARDS = 3  # A rank holds its own shard, the one that it attends to, and the one that is arriving.


def measured(engine: Engine, most_tokens: int) -> Iterator[Row]:
    room = engine.stats()["ranks"][0]["capacity_bytes"]
    for tokens in LENGTHS:
        case = Case((tokens,), HEADS, HEADS, DIM)
        if tokens <= most_tokens and case.cache_bytes <= room:
            timing = Workload(case).time_on(engine, OURS, REPEATS)
            yield Row("one device, measured", OURS, *timing, size=tokens, read_bytes=case.cache_bytes)


def projected() -> Iterator[Row]:
    """`peak_bytes` counts a rank's keys and values alone."""
    machine, shape = profile.load("bridges2-h100"), Shape(HEADS, HEADS, DIM, DIM, (None,), 0, 0, None)
    for gpus in GPU_COUNTS:
        for tokens in LENGTHS:
            tree = Plan(shape, machine, tokens, "bfloat16", gpus)
            local = Plan(shape, machine, tokens // gpus, "bfloat16", 1).attention_seconds()
            speed = RING_GB_PER_S["between nodes" if tree.nodes > 1 else "within a node"]
            ring = local + (gpus - 1) * max(local, tree.cache_bytes / speed / 1e9)
            for method, seconds, shards in ((OURS, tree.attention_seconds(), 1), ("ring of KV", ring, RING_SHARDS)):
                name, peak = f"{gpus} H100s, projected", shards * tree.cache_bytes
                yield Row(name, method, 1e6 * seconds, note="not measured", size=tokens, peak_bytes=peak)
