"""Layers that drop the tokens that have left their window."""

import numpy as np
import pytest
from support import assert_close, refused, step_for, tokens_for, used_bytes

from treedecode import reference


@pytest.mark.parametrize("kv_heads", [1, 3])
def test_results_stay_right_and_memory_stays_small(store, rng, kv_heads):
    seq = store.create(kv_heads=kv_heads, head_dim=128, dtype="float16", retain=100)
    q, k, v = step_for(rng, seq, kv_heads, 2500)
    expected, start = reference.attention(q, k, v, window=100)[0], 0
    for count in [1, 700, 1, 1, 63, 64, 5, 1200, *[1] * 70, 395]:
        rows = slice(start, start + count)
        assert_close(seq.decode(q[rows], k[rows], v[rows], window=100), expected[rows], "float16")
        start += count
        assert max(used_bytes(store)) <= 3 * 64 * kv_heads * 512 + (128 << 10)
    assert np.array_equal(seq.read(0, 2400), (k[2400:], v[2400:]))


def test_dropped_tokens_cannot_be_asked_for(store, rng):
    seq = store.create(kv_heads=1, head_dim=8, dtype="float32", layers=2, retain=[None, 4])
    q, k, v = step_for(rng, seq, 1, 10)
    for layer in range(2):
        seq.append(k, v, layer)
    for call in [
        lambda: seq.attend(q[:1], 1),
        lambda: seq.attend(q[:1], 1, window=5),
        lambda: seq.attend(q[:2], 1, window=4),
        lambda: seq.weights(q[:1], 1),
        lambda: seq.decode(q[:1], k[:1], v[:1], 1, window=6),
        lambda: seq.read(1, 5),
        lambda: seq.truncate(5),
        lambda: seq.fork(5),
    ]:
        with refused(naming="before 6 have been dropped"):
            call()
    assert (seq.length(0), seq.length(1)) == (10, 10)
    assert np.array_equal(seq.attend(q[:1], 0, window=4), seq.attend(q[:1], 1, window=4))


def test_forks_drop_on_their_own(store, rng):
    seq = store.create(kv_heads=2, head_dim=128, dtype="float32", retain=300)
    q, k, v = step_for(rng, seq, 2, 1000)
    seq.append(k, v)
    fork = seq.fork(950)
    seq.append(*tokens_for(rng, seq, 2000))
    seq.append(*tokens_for(rng, seq, 2000))  # takes the blocks that were dropped
    expected = reference.attention(q[950:], k, v, window=250)[0]
    assert_close(fork.decode(q[950:], k[950:], v[950:], window=250), expected, "float32")
