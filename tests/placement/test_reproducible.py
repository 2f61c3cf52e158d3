"""The same bits on any rank count, node layout, thread count and batch."""

import functools

import numpy as np
import pytest
from layouts import exercise
from support import DEVICES, assert_exact, contents, filled, refused, step_for

import treedecode
from treedecode.cache.placement import stripes_of
from treedecode.kernels import folding
from treedecode.kernels.abi import STRIPES

LAYOUTS = [
    {"ranks": 2},
    {"ranks": 3, "ranks_per_node": 1},
    pytest.param({"ranks": 5, "ranks_per_node": 3}, marks=pytest.mark.slow),
    pytest.param({"ranks": 8}, marks=pytest.mark.slow),
    {"ranks": 6, "head_groups": 2, "combine": "host"},
]


def results(store, check):
    keywords = {"check": check, "reproducible": True}
    return exercise(store, **keywords) + exercise(store, 700, dtype="float32", head_dim=24, **keywords)


@functools.cache
def alone(device):
    with treedecode.Engine(device=device, cache_size="64MiB", threads=3 if device == "cpu" else None) as engine:
        return results(engine, assert_exact)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("flags", LAYOUTS, ids=lambda flags: str(flags["ranks"]))
def test_any_ranks_give_the_bits_of_one(device, flags):
    with treedecode.spawn(device=device, cache_size="64MiB", **flags) as store:
        everywhere = results(store, lambda *_, **__: None)  # those of one rank are checked against float64
    assert [found == expected for found, expected in zip(everywhere, alone(device), strict=True)] == [True] * 44


@pytest.mark.parametrize("device", DEVICES)
def test_the_batch_and_a_restart_change_nothing(device, rng, tmp_path):
    flags = {"device": device, "cache_size": "64MiB", "state_dir": tmp_path}
    with treedecode.spawn(3, **flags) as store:
        seq = filled(store, rng, 10_000, dtype="float16", head_dim=64, reproducible=True)
        seq.save("kept")
        held, short, long = contents(seq), step_for(rng, seq, 8, 70), step_for(rng, seq, 8, 2000)
        lone = seq.fork().decode(*short, window=50)
        batched = store.decode([seq.fork(9), seq], *map(list, zip(long, short, strict=True)), window=50)[1]
        with refused(naming="one geometry"):
            store.decode([seq, filled(store, rng, 1, dtype="float16", head_dim=64)], *([x, x] for x in short))
    with treedecode.Engine(**flags) as engine:
        seq = engine.load("kept")
        assert contents(seq) == held
        assert lone.tobytes() == batched.tobytes() == seq.decode(*short, window=50).tobytes()


@pytest.mark.parametrize("device", DEVICES)
def test_dropped_tokens_are_not_read(device, rng):
    with treedecode.Engine(device=device, cache_size="64MiB") as engine:
        keywords = {"dtype": "float16", "head_dim": 64, "reproducible": True}
        whole, last = (filled(engine, np.random.default_rng(0), 20_000, retain=n, **keywords) for n in (None, 300))
        engine.create(kv_heads=2, **keywords).append(*np.full((2, 20_000, 2, 64), np.nan))
        step = step_for(rng, whole, 8)
        out = whole.decode(*step, window=300)
        assert_exact(whole, step[0], out, window=300)
        assert last.decode(*step, window=300).tobytes() == out.tobytes()


def test_slots_are_whole_subtrees_for_every_rank_count():
    for ranks in range(1, STRIPES + 1):
        everyones = tuple(stripes_of(turn, ranks) for turn in range(ranks))
        targets = folding.plan(everyones[0], everyones)[0].targets
        for slot in set(targets):
            first, size = targets.index(slot), targets.count(slot)
            assert (size & (size - 1), first % size) == (0, 0)
            assert any(first in stripes and first + size - 1 in stripes for stripes in everyones)
