"""Bad input names its cause, changes nothing, and leaves the store working."""

from fractions import Fraction

import numpy as np
import pytest
from support import assert_exact, refused, step_for, tokens_for, used_bytes


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


Q, K = ones(1, 4, 8), ones(1, 2, 8)
HUGE = 10**5000  # Python refuses to print so many digits.
BAD_CALLS = [
    (r"k must have shape \[tokens, 2, 8\]", lambda store, seq: seq.append(ones(1, 3, 8), K)),
    (r"k must have shape", lambda store, seq: seq.append(ones(2, 8), ones(2, 8))),
    (r"v must have shape \[1, 2, 8\]", lambda store, seq: seq.append(K, ones(2, 2, 8))),
    (r"q must have shape \[tokens, q_heads, 8\]", lambda store, seq: seq.decode(ones(1, 4, 9), K, K)),
    ("0 heads", lambda store, seq: seq.attend(ones(1, 0, 8))),
    ("k must hold floating-point", lambda store, seq: seq.append(ones(1, 2, 8, dtype=np.int32), K)),
    ("q must hold floating-point", lambda store, seq: seq.attend(Q.astype(complex))),
    ("q must be a NumPy, CuPy or torch array, not list", lambda store, seq: seq.attend(Q.tolist())),
    ("v must be a NumPy", lambda store, seq: seq.decode(Q, K, None)),
    ("masked array", lambda store, seq: seq.attend(np.ma.masked_array(Q))),
    ("q holds 1e.300, which overflows", lambda store, seq: seq.decode(np.full((1, 4, 8), 1e300), K, K)),
    ("layer must be an integer from 0 to 1", lambda store, seq: seq.append(K, K, 2)),
    ("layer must be", lambda store, seq: seq.attend(Q, -1)),
    ("layer must be", lambda store, seq: seq.length(True)),
    ("at=99, but the layer's length is 100", lambda store, seq: seq.append(K, K, at=99)),
    ("at=101", lambda store, seq: seq.decode(Q, K, K, at=101)),
    ("unknown option 'casual': did you mean causal", lambda store, seq: seq.decode(Q, K, K, casual=False)),
    ("scale must be a finite number", lambda store, seq: seq.attend(Q, scale=np.nan)),
    ("scale must be a finite number .* <integer of 16610 bits>", lambda store, seq: seq.attend(Q, scale=HUGE)),
    ("softcap must be a finite number", lambda store, seq: seq.attend(Q, softcap=Fraction(HUGE, 3))),
    ("scale must be a finite number", lambda store, seq: seq.attend(Q, scale=np.ma.masked)),
    ("window must be .* <negative integer of 16610 bits>", lambda store, seq: seq.attend(Q, window=-HUGE)),
    ("window must be an integer", lambda store, seq: seq.attend(Q, window=np.timedelta64(1, "s"))),
    ("alibi must hold numbers that fit 64 bits", lambda store, seq: seq.attend(Q, alibi=[1, 2, 3, HUGE])),
    ("depths must hold numbers that fit 64 bits", lambda store, seq: seq.attend(Q, depths=[2**64])),
    (r"metadata must be a dict, not \[<integer", lambda store, seq: seq.fork(metadata=[HUGE])),
    ("metadata must hold only what JSON can", lambda store, seq: seq.fork(metadata={"a": HUGE})),
    ("mask holds a masked array", lambda store, seq: seq.attend(Q, mask=[np.ma.masked_array([True], [True])])),
    ("depths must have .* integer dtype", lambda store, seq: seq.attend(Q, depths=np.zeros(1, [("point", "f4")]))),
    ("causal must be True or False", lambda store, seq: seq.attend(Q, causal="no")),
    ("window must be an integer from 1 to", lambda store, seq: seq.attend(Q, window=0)),
    ("softcap must be positive", lambda store, seq: seq.decode(Q, K, K, softcap=-1)),
    (r"alibi must have shape \[4\]", lambda store, seq: seq.decode(Q, K, K, alibi=[1, 2])),
    ("alibi must hold finite", lambda store, seq: seq.attend(Q, alibi=[1, 2, 3, -np.inf])),
    (r"sinks must have shape \[4\]", lambda store, seq: seq.attend(Q, sinks=ones(1, 4))),
    ("sinks must be a NumPy", lambda store, seq: seq.attend(Q, sinks=1.0)),
    (
        r"mask must have shape \[1, keys\] or \[4, 1, keys\], not \[3, 1, 5\]",
        lambda store, seq: seq.attend(Q, mask=ones(3, 1, 5)),
    ),
    (r"mask must have shape \[1, keys\] .* not \[2, 5\]", lambda store, seq: seq.attend(Q, mask=ones(2, 5))),
    ("mask must have shape", lambda store, seq: seq.attend(Q, mask=ones(5))),
    ("last 102 keys, but there are only 101", lambda store, seq: seq.decode(Q, K, K, mask=ones(1, 102))),
    ("mask must have a bool or float dtype", lambda store, seq: seq.attend(Q, mask=[[0, 1]])),
    ("mask must hold finite numbers or -inf", lambda store, seq: seq.attend(Q, mask=[[np.nan]])),
    (r"depths must have shape \[1\]", lambda store, seq: seq.attend(Q, depths=[0, 1])),
    ("depths must lie from 0 to 0", lambda store, seq: seq.attend(Q, depths=[1])),
    ("blocks must be a pair", lambda store, seq: seq.attend(Q, blocks=ones(1, 2, dtype=bool))),
    (r"shape \[1, key blocks\]", lambda store, seq: seq.attend(Q, blocks=(50, ones(2, 2, dtype=bool)))),
    (r"shape \[query blocks, 3\]", lambda store, seq: seq.decode(Q, K, K, blocks=(50, ones(1, 2, dtype=bool)))),
    ("mask of a batch must hold one", lambda store, seq: store.decode([seq], [Q], [K], [K], mask=[None, None])),
    ("top must be", lambda store, seq: seq.weights(Q, top=0)),
    ("each of 2 layers", lambda store, seq: store.create(kv_heads=1, head_dim=1, dtype="int8", layers=2, retain=[1])),
    ("102 causal queries", lambda store, seq: seq.decode(ones(102, 4, 8), K, K)),
    ("causal queries", lambda store, seq: seq.decode(ones(20_000, 4, 8), K, K)),
    ("cannot read tokens 0 to 101", lambda store, seq: seq.read(0, 0, 101)),
    ("cannot read tokens 5 to 4", lambda store, seq: seq.read(0, 5, 4)),
    ("cannot truncate to 101", lambda store, seq: seq.truncate(101)),
    ("length must be", lambda store, seq: seq.truncate(-1)),
    ("cannot fork at 101", lambda store, seq: seq.fork(101)),
    ("a name must be", lambda store, seq: seq.fork(name="two\nlines")),
    ("a name must be", lambda store, seq: store.open("")),
    ("same sequence twice", lambda store, seq: store.decode([seq, seq], [Q, Q], [K, K], [K, K])),
    ("k must hold one entry for each", lambda store, seq: store.decode([seq], [Q], [K, K], [K])),
    ("seqs must be a list", lambda store, seq: store.decode(seq, [Q], [K], [K])),
    ("q of a batch must be", lambda store, seq: store.decode([seq], Q, [K], [K])),
    ("head_dim must be .* to 512", lambda store, seq: store.create(kv_heads=1, head_dim=513, dtype="float32")),
    ("dtype must be one of", lambda store, seq: store.create(kv_heads=1, head_dim=1, dtype="float64")),
    ("dtype must be one of", lambda store, seq: store.create(kv_heads=1, head_dim=1, dtype=HUGE)),
    ("did you mean layers", lambda store, seq: store.create(kv_heads=1, head_dim=1, dtype="float32", layer=2)),
]


@pytest.mark.parametrize(("cause", "call"), BAD_CALLS, ids=[str(index) for index in range(len(BAD_CALLS))])
def test_bad_call(store, rng, cause, call):
    seq = store.create(kv_heads=2, head_dim=8, dtype="float32", layers=2)
    seq.append(*tokens_for(rng, seq, 100))
    held, use = seq.read(), used_bytes(store)
    with refused(naming=cause):
        call(store, seq)
    assert np.array_equal(seq.read(), held)
    assert used_bytes(store) == use
    q, k, v = step_for(rng, seq, 4)
    assert_exact(seq, q, seq.decode(q, k, v))


def test_a_batch_fails_whole(store):
    first, second = (store.create(kv_heads=2, head_dim=8, dtype="float32") for _ in range(2))
    other = store.create(kv_heads=2, head_dim=8, dtype="float16")
    with refused(naming="at=1"):
        store.decode([first, second], [Q, Q], [K, K], [K, K], at=[0, 1])
    with refused(naming="one geometry"):
        store.decode([first, other], [Q, Q], [K, K], [K, K])
    assert first.length() == 0
    assert not any(used_bytes(store))
