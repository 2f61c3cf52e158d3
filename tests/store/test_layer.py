"""The multi-head attention layer."""

import numpy as np
from support import assert_close, refused

import treedecode
from treedecode import reference


def test_a_prefill_and_steps_equal_one_pass(store, rng):
    seq = store.create(kv_heads=2, head_dim=16, value_dim=8, dtype="float32", layers=2)
    w_q, w_k, w_v, w_o = (rng.standard_normal(shape) / 5 for shape in [(24, 96), (24, 32), (24, 16), (48, 10)])
    hidden = rng.standard_normal((80, 24))

    def rotate(x, start):
        return x * np.cos(start + np.arange(len(x)))[:, None, None]

    layer = treedecode.MultiHeadAttention(seq, w_q, w_k, w_v, w_o, layer=1, rotate=rotate)
    found = np.vstack([layer(part, window=30) for part in np.split(hidden, [77, 78, 79])])
    q, k, v = ((hidden @ weights).reshape(80, heads, -1) for weights, heads in [(w_q, 6), (w_k, 2), (w_v, 2)])
    expected = reference.attention(rotate(q, 0), rotate(k, 0), v, window=30)[0].reshape(80, -1) @ w_o
    assert_close(found, expected, "float32")
    with refused(naming=r"w_k must have shape \[24, 32\]"):
        treedecode.MultiHeadAttention(seq, w_q, w_k.T, w_v, w_o)
    with refused(naming="hidden"):
        layer(hidden[0])
