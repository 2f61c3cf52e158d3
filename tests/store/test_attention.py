"""Results against float64: real tensors, random shapes, batches and long calls."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    CAPTURES,
    DTYPES,
    EXACT_DTYPES,
    assert_close,
    assert_exact,
    column,
    input_dtype,
    step_for,
    tokens_for,
)

from treedecode import reference

DIMS = st.sampled_from([(1, 1), (7, 24), (40, 40), (64, 64), (128, 128), (192, 128), (256, 256)])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: path.stem[-7:])
def test_real_tensors(store, path, dtype):
    capture = np.load(path)
    q, k, v, scale = capture["q"].astype(input_dtype(dtype)), capture["k"], capture["v"], capture["scale"]
    seq = store.create(kv_heads=3, head_dim=64, dtype=dtype)
    seq.append(k[:-8], v[:-8])
    steps = [seq.decode(q[i : i + 1], k[1992 + i][None], v[1992 + i][None], scale=scale) for i in range(8)]
    assert_exact(seq, q, np.concatenate(steps), scale=float(scale))
    assert_exact(seq, q, seq.attend(q, scale=scale, return_lse=True), scale=float(scale))


@settings(max_examples=30)
@given(
    dtype=st.sampled_from(DTYPES),
    dims=DIMS,
    kv_heads=st.integers(1, 5),
    group=st.integers(1, 9),
    cached=st.integers(0, 900),
    new=st.integers(1, 20),
    causal=st.booleans(),
    scale=st.sampled_from([None, 0.0, 0.5, -0.25]),
    seed=st.integers(0, 2**32),
)
def test_any_shape(store, dtype, dims, kv_heads, group, cached, new, causal, scale, seed):
    rng = np.random.default_rng(seed)
    seq = store.create(kv_heads=kv_heads, head_dim=dims[0], value_dim=dims[1], dtype=dtype)
    seq.append(*tokens_for(rng, seq, cached))
    q, k, v = step_for(rng, seq, kv_heads * group, new)
    assert_exact(seq, q, seq.decode(q, k, v, causal=causal, scale=scale, return_lse=True), causal=causal, scale=scale)
    assert seq.length() == cached + new
    seq.free()


@settings(max_examples=10)
@given(
    dtype=st.sampled_from(["float32", "bfloat16", "int8"]),
    shapes=st.lists(st.tuples(st.integers(0, 700), st.integers(0, 4)), min_size=1, max_size=20),
)
def test_any_ragged_batch(store, rng, dtype, shapes):
    seqs = [store.create(kv_heads=2, head_dim=64, dtype=dtype, layers=2) for _ in shapes]
    for seq, (cached, _) in zip(seqs, shapes, strict=True):
        seq.append(*tokens_for(rng, seq, cached), 1)
    q, k, v = zip(*(step_for(rng, seq, 8, new) for seq, (_, new) in zip(seqs, shapes, strict=True)), strict=True)
    outs, lses = store.decode(seqs, q, k, v, layer=1, return_lse=True)
    for seq, queries, *result in zip(seqs, q, outs, lses, strict=True):
        assert_exact(seq, queries, tuple(result), layer=1)
        seq.free()


@pytest.mark.parametrize("count", [5, 128, 131])
def test_a_stacked_batch(store, rng, count):
    seqs = [store.create(kv_heads=2, head_dim=64, dtype="bfloat16") for _ in range(count)]
    for index, seq in enumerate(seqs):
        seq.append(*tokens_for(rng, seq, index))
    q, k, v = (array[:, None] for array in step_for(rng, seqs[0], 8, count))
    out = store.decode(seqs, q, k, v, at=list(range(count)))
    assert out.shape == (count, 1, 8, 64)
    for seq, queries, result in zip(seqs, q, out, strict=True):
        assert_exact(seq, queries, result)


def test_nan_reaches_only_its_own_sequence(store, rng):
    seqs = [store.create(kv_heads=2, head_dim=64, dtype="bfloat16") for _ in range(3)]
    for seq in seqs:
        seq.append(*tokens_for(rng, seq, 200))
    q, k, v = (array[:, None] for array in step_for(rng, seqs[0], 8, 3))
    k[1] = np.nan
    out = store.decode(seqs, q, k, v)
    assert np.isnan(out[1]).all()
    assert_exact(seqs[0], q[0], out[0])
    assert_exact(seqs[2], q[2], out[2])


@pytest.mark.parametrize("causal", [True, False])
def test_a_call_that_takes_several_slices(store, rng, causal):
    seq = store.create(kv_heads=2, head_dim=64, dtype="float16")
    seq.append(*tokens_for(rng, seq, 70))
    q, k, v = step_for(rng, seq, 64, 300)
    assert_exact(seq, q, seq.decode(q, k, v, causal=causal, return_lse=True), causal=causal)


def test_steps_across_page_boundaries(store, rng):
    seq = store.create(kv_heads=2, head_dim=128, dtype="bfloat16")
    q, k, v = step_for(rng, seq, 8, 270)
    steps = [seq.decode(q[i : i + 1], k[i : i + 1], v[i : i + 1], at=i) for i in range(len(q))]
    for step, expected in zip(steps, reference.attention(q, k, v)[0], strict=True):
        assert_close(step[0], expected, "bfloat16")


def test_a_long_cache_with_a_sink(store, rng):
    """Most of the weight is in many terms so small that float16 would flush each to zero."""
    seq = store.create(kv_heads=1, head_dim=64, dtype="float16")
    k, v = np.zeros((200_000, 1, 64), np.float16), np.ones((200_000, 1, 64), np.float16)
    k[0, 0, 0], v[0] = 18, 0
    seq.append(k, v)
    q = np.eye(64, dtype=np.float32)[None, :1]
    assert_exact(seq, q, seq.attend(q, scale=1), scale=1)


@pytest.mark.parametrize("dtype", EXACT_DTYPES)
def test_repeating_a_call_repeats_its_bits(store, rng, dtype):
    seq = store.create(kv_heads=2, head_dim=128, dtype=dtype)
    q, k, v = step_for(rng, seq, 8, 5000)
    seq.append(k, v)
    assert len({seq.attend(q[:1].astype(np.float32)).tobytes() for _ in range(5)}) == 1


@pytest.mark.parametrize("dims", [1, 128])
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3"])
@pytest.mark.parametrize("magnitude", [1e-20, 1000, 1e20])
def test_8_bit_scales_are_kept(store, dtype, dims, magnitude):
    first = np.eye(dims, dtype=np.float32)[0]
    seq = store.create(kv_heads=1, head_dim=dims, dtype=dtype)
    out = seq.decode(column([1]) * first, column([0, 1]) * first, column([0, magnitude]) * first, scale=1)
    assert out[0, 0, 0] == pytest.approx(0.73106 * magnitude, rel=2e-3, abs=0)


@pytest.mark.parametrize(("dtype", "of_largest"), [("int8", 1 / 254), ("float8_e4m3", 1 / 28)])
def test_8_bit_codes_are_the_nearest(store, rng, dtype, of_largest):
    seq = store.create(kv_heads=3, head_dim=80, dtype=dtype)
    k, v = (rng.standard_normal((200, 3, 80)) * 10 ** rng.uniform(-6, 6, (200, 3, 1)) for _ in "kv")
    seq.append(k, v)
    for stored, given_rows in zip(seq.read(), (k, v), strict=True):
        assert (abs(stored - given_rows) <= 1.001 * of_largest * abs(given_rows).max(axis=2, keepdims=True)).all()
