"""One CUDA graph of a planned step, replayed for whichever sequences are planned."""

import gc

import numpy as np
import pytest
from batches import Batch
from support import assert_exact, refused, step_for, to_numpy, tokens_for, used_bytes

import treedecode

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_node")]


class Graph:
    def __init__(self, batch, library, windows):
        self.batch, self.library, self.windows = batch, library, windows
        self.inputs = [[library.array(batch.own(x).copy()) for x in batch.inputs(i)] for i in range(len(windows))]
        self.replay, self.outs = library.capture(
            lambda: [batch.step.run(*self.inputs[i], i, window=window) for i, window in enumerate(windows)]
        )

    def step(self):
        batch, new = self.batch, [self.batch.inputs(layer) for layer in range(len(self.windows))]
        for targets, sources in zip(self.inputs, new, strict=True):
            for target, source in zip(targets, sources, strict=True):
                target[...] = self.library.array(batch.own(source).copy())
        with batch.step.plan(batch.seqs):
            self.replay()
        for layer, window in enumerate(self.windows):
            batch.check(layer, new[layer], self.outs[layer], window=window)


def test_a_batch_of_8_for_1000_steps(engine, library, rng, monkeypatch):
    cupy = pytest.importorskip("cupy")
    batch = Batch(engine, rng, [1] * 8, 4, kv_heads=[2, 1, 2], head_dim=[64, 128, 64], dtype="float16", layers=3)
    graph, allocated = Graph(batch, library, [None, 100, None]), []
    tables, memory = engine._core.backend.memory._tables, cupy.cuda.Memory
    monkeypatch.setattr(cupy.cuda, "Memory", lambda size: (allocated.append(size), memory(size))[1])
    before = tables.used_bytes()
    for step in range(1000):
        if step % 3 == 0:
            batch.change_at_random()
        graph.step()
        assert tables.total_bytes() < before + (1 << 20)
    batch.free()
    del graph, batch
    gc.collect()
    assert not allocated
    assert tables.used_bytes() <= before
    assert not any(used_bytes(engine))


@pytest.mark.parametrize("keywords", [{"retain": [70, None]}, {"reproducible": True}], ids=str)
@pytest.mark.parametrize("tokens", [[1], [1, 4, 2]], ids=str)
def test_each_rank_passes_its_own_heads(engine, world_flags, library, rng, tokens, keywords):
    ranks = len(engine.stats()["ranks"])
    with treedecode.Engine(**world_flags("cuda"), head_groups=ranks) as grouped:
        batch = Batch(
            grouped, rng, tokens, 4 * ranks, kv_heads=ranks, head_dim=64, dtype="float16", layers=2, **keywords
        )
        graph = Graph(batch, library, [60, None])
        for step in range(100):
            if step % 5 == 1:
                batch.change_at_random()
            graph.step()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_replay_outside_of_a_plan_changes_nothing(engine, library, rng):
    batch = Batch(engine, rng, [1, 1], 2, kv_heads=2, head_dim=64, dtype="float16")
    batch.join(0, 100)
    graph = Graph(batch, library, [None])
    for _ in range(2):
        graph.inputs[0][1] += 1
        graph.replay()
        assert np.isnan(to_numpy(graph.outs[0])).all()
        graph.step()
    np.testing.assert_array_equal(batch.slots[0].seq.read(), batch.slots[0].history[0])
    with refused(naming="outside of plan"), batch.step.plan(batch.seqs):
        Graph(batch, library, [None])
    batch.free()


def test_a_plan_refuses_a_window_that_reaches_dropped_tokens(engine, library, rng):
    batch = Batch(engine, rng, [1], 2, kv_heads=2, head_dim=64, dtype="float16", retain=70)
    batch.join(0, 200)
    graph = Graph(batch, library, [71])
    graph.step()
    batch.slots[0].seq.truncate(199)
    with refused(naming="dropped"):
        graph.step()
    batch.free()


def test_the_tables_of_freed_sequences_are_used_again(engine, library, rng):
    """The older graphs then point at the newest sequence's table, and must leave it alone."""
    replays, pool = [], engine._core.backend._entries
    for _ in range(5):
        seq = engine.create(kv_heads=1, head_dim=64, dtype="float16")
        seq.append(*tokens_for(rng, seq, 70))
        seq.reserve(5)
        step = [library.array(x) for x in step_for(rng, seq, 2)]
        replays.append((*library.capture(lambda seq=seq, step=step: seq.decode(*step)), step, len(pool.all)))
        for replay, *_ in replays:
            replay()
        assert seq.length() == 71
        assert_exact(seq, step[0], replays[-1][1])
        assert all(np.isnan(to_numpy(out)).all() for _, out, _, _ in replays[:-1])
        seq.free()
    assert len({tables for *_, tables in replays}) == 1
