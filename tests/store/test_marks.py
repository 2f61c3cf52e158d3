"""Marks let a sequence go back past what `retain` has dropped, and keep a state for that length."""

import numpy as np
import pytest
from support import assert_close, refused, step_for, tokens_for, used_bytes

import treedecode
from treedecode import reference
from treedecode.api import marks


def marked(store, rng):
    """Returns a sequence of 900 tokens with marks at 300 and 600, its q, k and v, and the keys of the two states."""
    seq = store.create(kv_heads=2, head_dim=128, dtype="float32", layers=3, retain=[50, None, 50])
    (q, k, v), states = step_for(rng, seq, 2, 900), {}
    for stop in (300, 600, 900):
        for layer in range(3):
            seq.append(k[stop - 300 : stop], v[stop - 300 : stop], layer)
        if stop < 900:
            state = store.create(kv_heads=2, head_dim=16, dtype="float32")
            states[stop], values = tokens_for(rng, state, 70)
            state.append(states[stop], values)
            marks.mark(seq, state)
            state.free()
    return seq, (q, k, v), states


def assert_goes_on(seq, arrays, start):
    q, k, v = (array[: start + 5] for array in arrays)
    for layer, window in enumerate([30, None, 30]):
        found = seq.decode(q[start:], k[start:], v[start:], layer, window=window)
        assert_close(found, reference.attention(q[start:], k, v, window=window)[0], "float32")


def assert_has_marks(seq, arrays, states):
    assert marks.points(seq) == [(300, 300), (600, 600), (900, 900)]
    for length, keys in states.items():
        fork, state = seq.fork(length - 10), marks.marked_state(seq, length)
        assert_goes_on(fork, arrays, length - 10)
        assert np.array_equal(state.read()[0], keys)
        fork.free()
        state.free()


def test_forks_and_truncation_go_back_to_a_mark(store, rng):
    seq, arrays, states = marked(store, rng)
    assert_has_marks(seq, arrays, states)
    with refused(naming="before 550 have been dropped"):
        seq.truncate(400)
    fork = seq.fork()
    seq.truncate(590)
    assert marks.points(seq) == [(300, 300), (590, 600)]
    assert_goes_on(seq, arrays, 590)
    seq.truncate(0)
    assert_goes_on(seq, arrays, 0)
    seq.free()
    assert_has_marks(fork, arrays, states)
    marks.unmark(fork, 300)
    with refused(treedecode.NotFound, naming="no mark at 300"):
        marks.marked_state(fork, 300)
    fork.free()
    assert not any(used_bytes(store))


def test_layers_that_drop_tokens_reserve_only_for_one_call(store):
    seq = store.create(kv_heads=1, head_dim=128, dtype="float32", layers=2, retain=[None, 50])
    seq.reserve(6400, at_once=640)
    assert sum(used_bytes(store)) == pytest.approx(7040 * 1024, rel=0.05)
