"""Steps captured in a CUDA graph, and replayed while the sequence grows."""

import functools
import time

import numpy as np
import pytest
from support import assert_close, assert_exact, refused, step_for, to_numpy, tokens_for

import treedecode
from treedecode import reference

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_node")]


def test_replays_follow_the_growing_sequence(seq, library, rng):
    q, k, v = step_for(rng, seq, 8, 500)
    for layer in range(2):
        seq.append(k[:200], v[:200], layer)
    seq.reserve(300)
    sources = [library.array(x) for x in (q, k, v)]
    inputs = [x[:1] * 0 for x in sources]
    replay, outs = library.capture(lambda: [seq.decode(*inputs), seq.decode(*inputs, 1), seq.attend(inputs[0])])
    assert seq.length() == 200
    expected = reference.attention(q, k, v)[0]
    for i in range(200, 500):
        for target, source in zip(inputs, sources, strict=True):
            target[...] = source[i : i + 1]
        replay()
        for out in outs:
            assert_close(out[0], expected[i], "float16")
    assert np.array_equal(seq.read(1), (k, v))


def test_a_captured_batch(engine, seq, library, rng):
    seq.append(*tokens_for(rng, seq, 300))
    seqs = [seq.fork(length) for length in (0, 63, 300)]
    for fork in seqs:
        fork.reserve(140)
    q, k, v = (library.array(x.reshape(3, 2, -1, 128)) for x in step_for(rng, seq, 8, 6))
    replay, out = library.capture(lambda: engine.decode(seqs, q, k, v))
    for _ in range(70):
        replay()
    assert [fork.length() for fork in (*seqs, seq)] == [140, 203, 440, 300]
    for index, fork in enumerate(seqs):
        assert_exact(fork, q[index], out[index])
        fork.free()


def test_a_replay_past_the_reservation(seq, library, rng):
    seq.reserve(2)
    step = [library.array(x) for x in step_for(rng, seq, 8)]
    replay, out = library.capture(lambda: seq.decode(*step))
    for _ in range(4):
        replay()
    assert np.isnan(to_numpy(out)).all()
    with refused(treedecode.CacheFull, naming="reserve"):
        seq.length()
    assert seq.length() == 2
    seq.append(*tokens_for(rng, seq, 20_000))  # moves the page tables
    seq.reserve(1)
    replay()
    assert seq.length() == 20_003
    assert_exact(seq, step[0], out)


def test_replays_after_a_cut_and_after_the_end(seq, library, rng):
    seq.append(*tokens_for(rng, seq, 100))
    seq.reserve(10)
    step = [library.array(x) for x in step_for(rng, seq, 8)]
    replay, out = library.capture(lambda: seq.decode(*step))
    replay()
    fork = seq.fork()
    held = fork.read()
    seq.truncate(50)
    replay()
    assert seq.length() == 51
    assert_exact(seq, step[0], out)
    assert np.array_equal(fork.read(), held)
    fork.free()
    seq.free()
    replay()
    assert np.isnan(to_numpy(out)).all()


def test_what_cannot_be_captured(seq, library, rng):
    host = step_for(rng, seq, 8)
    q, k, v = map(library.array, host)

    def record():
        for cause, call in [
            ("reserve", lambda: seq.decode(q, k, v)),
            ("at=", lambda: seq.decode(q, k, v, at=0)),
            ("host memory", lambda: seq.attend(host[0])),
            ("append cannot", lambda: seq.append(k, v)),
            ("truncate cannot", lambda: seq.truncate(0)),
        ]:
            with refused(naming=cause):
                call()
        return seq.attend(q)

    library.capture(record)
    assert_exact(seq, q, seq.decode(q, k, v))


@pytest.mark.slow
def test_100_000_steps_with_ranks_delayed_at_random(engine, rng):
    """Each key is the same, so that the right answer is a running mean. Every step is checked."""
    cupy = pytest.importorskip("cupy")
    steps, delays = 100_000, np.random.default_rng()
    seq = engine.create(kv_heads=1, head_dim=128, dtype="float16")
    values = rng.uniform(0, 1, (steps, 1, 1, 128)).astype(np.float16)
    v, q = cupy.asarray(values), cupy.ones((1, 4, 128), np.float32)
    outs = cupy.empty((steps, 4, 128), np.float32)
    for i, delay in enumerate(delays.random(steps) < 0.01):
        if delay:
            time.sleep(delays.uniform(0, 1e-3))
        outs[i] = seq.decode(q, q[:, :1], v[i])[0]
    means = values[:, 0].cumsum(axis=0, dtype=np.float64) / np.arange(1, steps + 1)[:, None, None]
    assert (abs(outs.get() - means) <= reference.ERROR_BOUNDS["float16"] * means + 1e-7).all()
    seq.free()


@pytest.mark.parametrize("reproducible", [False, True])
def test_head_groups_and_reproducible_sequences(engine, world_flags, library, rng, reproducible):
    ranks = len(engine.stats()["ranks"])
    with treedecode.Engine(**world_flags("cuda"), head_groups=ranks) as grouped:
        for store in (engine, grouped):
            seq = store.create(kv_heads=ranks, head_dim=128, dtype="float16", reproducible=reproducible)
            q, k, v = map(library.array, step_for(rng, seq, 4 * ranks, 2200))
            assert_exact(seq, q[-9:], seq.decode(q, k, v)[-9:])
            twin, step = seq.fork(), (q[:1], k[:1], v[:1])
            seq.reserve(70)
            replay, out = library.capture(functools.partial(seq.decode, *step))
            for _ in range(70):
                replay()
                eager = twin.decode(*step)
            assert np.array_equal(to_numpy(out), to_numpy(eager))
            assert_exact(seq, step[0], out)
            seq.free()
            twin.free()
