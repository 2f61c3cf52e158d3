"""Steps that are planned once and run for each layer, on one rank and under mpirun."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from batches import Batch
from support import DEVICES, assert_exact, filled, refused, step_for, tokens_for, used_bytes

import treedecode
from treedecode.comm.world import world
from treedecode.engine.engine import rank_of
from treedecode.engine.planned_step import PlannedStep


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(
    scope="module", params=["alone", *(pytest.param(x, marks=pytest.mark.mpi) for x in ("shards", "heads"))]
)
def engine(request, device, world_flags):
    groups = {4: 2}.get(world().size, world().size) if request.param == "heads" else 1
    with treedecode.Engine(**world_flags(device), head_groups=groups) as engine:
        yield engine


@pytest.fixture
def groups(engine):
    return 1 + max(rank["head_group"] for rank in engine.stats()["ranks"])


def run_step(batch, windows):
    with batch.step.plan(batch.seqs) as lengths:
        assert lengths == [tracked.length if tracked else 0 for tracked in batch.slots]
        for layer, window in enumerate(windows):
            inputs = batch.inputs(layer)
            batch.check(layer, inputs, batch.step.run(*map(batch.own, inputs), layer, window=window), window=window)


@pytest.mark.parametrize("keywords", [{}, {"retain": [None, 70, None]}, {"reproducible": True}], ids=str)
def test_sequences_come_and_go(engine, groups, rng, keywords):
    shapes = {"kv_heads": [2 * groups, groups, 2 * groups], "head_dim": [32, 64, 32]}
    batch = Batch(engine, rng, [1, 3, 1, 1], 4 * groups, dtype="float16", layers=3, **shapes, **keywords)
    for _ in range(30):
        batch.change_at_random()
        run_step(batch, [None, 60, None])
    for tracked in filter(None, batch.slots):
        np.testing.assert_array_equal(tracked.seq.read(2), tracked.history[2])
    batch.free()
    assert not any(used_bytes(engine))


@pytest.mark.parametrize("tokens", [[100], [1, 2100, 70]], ids=str)
def test_a_prompt_beside_single_tokens(engine, groups, rng, tokens):
    batch = Batch(engine, rng, tokens, 4 * groups, kv_heads=groups, head_dim=128, dtype="float16")
    run_step(batch, [None])
    for slot in range(len(tokens))[:2]:
        batch.join(slot, 90)
    run_step(batch, [None])
    batch.free()


def test_a_model_with_whole_weights_passes_all_heads_of_long_prompts(engine, groups, rng):
    seqs = [filled(engine, rng, tokens, kv_heads=groups, head_dim=128, dtype="float16") for tokens in (90, 0)]
    step = PlannedStep(rank_of(engine), seqs[0], [30, 2100], all_heads=True)
    q, k, v = step_for(rng, seqs[0], 4 * groups, 2130)
    with step.plan(seqs):
        out = step.run(q, k, v)
    for seq, span in zip(seqs, (slice(30), slice(30, None)), strict=True):
        np.testing.assert_array_equal(seq.read()[1][-len(v[span]) :], v[span])
        assert_exact(seq, q[span][-20:], out[span][-20:])
        seq.free()


def test_planned_and_single_layer_calls_take_turns(engine, groups, rng):
    batch = Batch(engine, rng, [40], groups, kv_heads=groups, head_dim=16, dtype="float32", layers=2)
    batch.join(0, 10)
    (tracked,) = batch.slots
    for _ in range(3):
        run_step(batch, [None, None])
        for layer in range(2):
            inputs = batch.inputs(layer)
            assert_exact(tracked.seq, inputs[0], tracked.seq.attend(inputs[0], layer), layer)
            batch.check(layer, inputs, batch.own(tracked.seq.decode(*inputs, layer)))
    batch.free()


def test_a_step_that_fails_adds_nothing(engine, groups, rng):
    seq = filled(engine, rng, 64, kv_heads=groups, layers=2)
    step, used = engine.planned_step(seq, 1), used_bytes(engine)
    inputs = [array[:, step.heads(groups)] for array in step_for(rng, seq, groups)]

    def plan(*calls):
        with step.plan([seq]):
            step.run(*inputs)
            for call in calls:
                call()

    for cause, calls in [
        ("layer 1 was not run", []),
        ("open plan", [seq.free]),
        ("open plan", [lambda: seq.truncate(0)]),
        ("open plan", [plan]),
        ("takes 1 tokens", [lambda: step.run(*(np.repeat(array, 2, 0) for array in inputs), 1)]),
    ]:
        with refused(naming=cause):
            plan(*calls)
    assert (seq.length(0), seq.length(1)) == (64, 64)
    assert used_bytes(engine) == used
    with refused(naming="within `with step.plan"):
        step.run(*inputs)
    seq.append(*tokens_for(rng, seq, 1))
    with refused(naming="layers of one length"):
        plan()
    seq.free()


def test_layers_may_run_on_another_thread(engine, groups, rng):
    batch = Batch(engine, rng, [1], groups, kv_heads=groups, head_dim=16, dtype="float32")
    batch.join(0, 10)
    inputs = batch.inputs(0)
    with ThreadPoolExecutor(1) as thread, batch.step.plan(batch.seqs):
        batch.check(0, inputs, thread.submit(batch.step.run, *map(batch.own, inputs)).result(60))
    batch.free()


def test_what_a_plan_refuses(engine, groups, rng):
    seq, other = (filled(engine, rng, 1, kv_heads=groups, head_dim=dim) for dim in (8, 16))
    step = engine.planned_step(seq, 2)
    for cause, seqs in [("twice", [seq, seq]), ("at most 2", [None] * 3), ("is for", [other]), ("takes None", ["a"])]:
        with refused(naming=cause), step.plan(seqs):
            pass
    with refused(treedecode.CacheFull, naming="full"), engine.planned_step(seq, 1, 1 << 28).plan([seq]):
        pass
    with refused(naming="one for each of 2 slots"):
        engine.planned_step(seq, 2, [1])
    seq.free()
    other.free()
    with refused(treedecode.NotFound, naming="freed"), step.plan([seq]):
        pass
