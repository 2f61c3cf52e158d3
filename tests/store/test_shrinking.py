"""Giving memory back always works, also in a full store or under Ctrl-C."""

import contextlib
import signal

import numpy as np
import pytest
from support import assert_exact, step_for, tokens_for, used_bytes

import treedecode
from treedecode.engine import catalog

GEOMETRY = {"kv_heads": 2, "head_dim": 64, "dtype": "float32"}  # A page fills a block.


@pytest.fixture
def engine():
    with treedecode.Engine(cache_size="2MiB", threads=1) as engine:
        yield engine


def test_a_reserved_fork_is_cut_in_a_full_cache(engine, rng):
    parent = engine.create(**GEOMETRY)
    parent.append(*tokens_for(rng, parent, 20 * 64))
    fork = parent.fork()
    fork.reserve(6 * 64)
    filler = engine.create(**GEOMETRY)
    filler.append(*tokens_for(rng, filler, 6 * 64))
    before = parent.read()
    fork.truncate(10)
    assert fork.length() == 10
    filler.free()
    q, k, v = step_for(rng, fork, 2, 100)
    assert_exact(fork, q, fork.decode(q, k, v))
    assert np.array_equal(parent.read(), before)


def test_a_fork_replaces_a_sequence_at_the_limit(engine, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_SEQUENCES", 2)
    engine.create(**GEOMETRY, name="old")
    engine.create(**GEOMETRY).fork(name="old", replace=True)
    assert engine.stats()["sequences"] == 2


@pytest.mark.timeout(method="thread")  # The test needs the alarm signal for itself.
@pytest.mark.parametrize("retain", [None, 70])
def test_ctrl_c_leaks_no_pages(engine, rng, retain):
    def fork_and_grow():
        fork = parent.fork(name="fork")
        fork.append(k, v)
        fork.truncate(fork.length() - 5)
        fork.reserve(70)
        engine.decode([parent, fork], q[:2, None], k[:2, None], v[:2, None], window=8)
        fork.free()
        parent.truncate(parent.length() - 1)

    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(150):
            parent = engine.create(**GEOMETRY, name="parent", retain=retain)
            q, k, v = step_for(rng, parent, 2, 100)
            parent.append(k, v)
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 2e-3))
                for _ in range(5000):  # Python drops an interrupt that falls in a callback of the garbage collector.
                    fork_and_grow()
            for name in engine.names():
                engine.open(name).free()
            assert used_bytes(engine) == [0]
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
