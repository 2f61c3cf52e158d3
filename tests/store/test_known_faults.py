"""Small inputs that other attention systems have got wrong, each with its worked-out answer.

Tiny inputs stay on one rank and miss the tensor cores, so each also runs repeated over many pages, and padded to
128 dims in both 16-bit types.
"""

from math import log

import numpy as np
import pytest
from support import DTYPES, Form, assert_close, assert_exact, column, forms, normal, refused, step_for, used_bytes

import treedecode
from treedecode import reference

form = forms


@pytest.mark.parametrize(
    ("scores", "values", "expected", "expected_lse"),
    [
        pytest.param([1], [7], 7, 1, id="empty shards"),
        pytest.param([], [], 0, -np.inf, id="no token at all"),
        pytest.param([-60000, -60000], [1, 3], 2, -60000 + log(2), id="finite stand-in for minus infinity"),
        pytest.param([0, 200], [1, 3], 3, 200, id="overflow in the merge"),
        pytest.param([200, 0], [3, 1], 3, 200, id="overflow in the merge, reversed"),
        pytest.param([log(2), log(8)], [0, 1], 0.8, log(10), id="log bases mixed"),
    ],
)
def test_scores_and_values(form, scores, values, expected, expected_lse):
    out, lse = form.attend(form.stored(column(scores), column(values)), column([1]))
    assert out[0, 0, 0] == form.near(expected)
    assert lse[0, 0] == form.near(expected_lse)


def test_scores_are_not_held_in_16_bits(form):
    seq = form.stored(np.full((2, 1, 128), 32.0), column([1, 3]) * np.ones(128))
    assert form.attend(seq, np.full((1, 1, 128), 32.0))[0] == form.near(2)


@pytest.mark.parametrize("dims", [1, 128])
def test_partial_results_are_not_rounded(store, dims):
    position = np.arange(4096)
    v = column(np.where(position // 64 % 2, 256 + 2 * (position % 2), -256)) * np.ones(dims)
    seq = store.create(kv_heads=1, head_dim=dims, dtype="bfloat16")
    seq.append(np.zeros_like(v), v)
    assert seq.attend(np.zeros((1, 1, dims), np.float32)) == pytest.approx(0.5, rel=1e-6)


def test_causal_limit_is_global(form):
    out, _ = form.attend(form.flat(6), column([0, 0, 0]))
    if form.repeats == 1:
        assert out[:, 0, 0] == form.near([1.5, 2, 2.5])


def test_causal_limit_at_every_position_of_many_pages(store):
    seq = store.create(kv_heads=1, head_dim=1, dtype="float32")
    out = seq.decode(column([0] * 700), column([0] * 700), column(range(700)))
    assert out.ravel() == pytest.approx(np.arange(700) / 2, rel=1e-5)


@pytest.mark.parametrize(("q_heads", "kv_heads"), [(28, 4), (40, 8), (71, 1)])
def test_odd_head_groups(form, q_heads, kv_heads):
    v = np.tile(np.arange(kv_heads, dtype=np.float32)[:, None], (2, 1, 1))
    out, _ = form.attend(form.stored(np.ones_like(v), v), np.ones((1, q_heads, 1)))
    assert out[0, :, 0] == form.near(np.arange(q_heads) // (q_heads // kv_heads))


def test_heads_that_form_no_groups_are_refused(store):
    with refused(naming="7 heads.*multiple of the 2"):
        store.create(kv_heads=2, head_dim=1, dtype="float32").attend(np.ones((1, 7, 1)))


@pytest.mark.parametrize("dims", [1, 72, 80, 96, 256])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_odd_head_sizes(store, dtype, dims):
    form, last = Form(store, dtype, None, 333), np.eye(dims)[-1]
    out, _ = form.attend(form.stored(column([0, log(3)]) * last, column([0, 4]) * last), column([1]) * last)
    assert out[0, 0] == form.near(3 * last)


@pytest.mark.parametrize(
    "rearranged",
    [
        lambda x: np.ascontiguousarray(x.transpose(1, 2, 0)).transpose(2, 0, 1),
        lambda x: np.ascontiguousarray(x[::-1, ::-1, ::-1])[::-1, ::-1, ::-1],
        np.asfortranarray,
        lambda x: x.repeat(2, axis=2)[:, :, ::2],
    ],
    ids=["transposed", "reversed", "fortran", "strided"],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_strides_are_not_assumed(store, rng, dtype, rearranged):
    seq = store.create(kv_heads=2, head_dim=128, dtype=dtype, layers=2)
    q, k, v = step_for(rng, seq, 4, 300)
    seq.append(rearranged(k[:-3]), rearranged(v[:-3]), np.int64(1))
    out = seq.decode(*(rearranged(x[-3:]) for x in (q, k, v)), layer=np.int64(1))
    assert np.array_equal(seq.read(1), (k, v))
    assert_exact(seq, q[-3:], out, layer=1)


@pytest.mark.parametrize("dims", [1, 128])
@pytest.mark.parametrize("dtype", DTYPES)
def test_stale_memory_is_not_read(store, dtype, dims):
    form = Form(store, dtype, dims, 1)
    poison = np.full((1000, 1, dims), np.nan)
    form.stored(poison, poison).free()
    assert form.attend(form.flat(13), column([0]))[0][0, 0, 0] == form.near(6)
    truncated = form.flat(13)
    truncated.append(poison, poison)
    truncated.truncate(13)
    assert form.attend(truncated, column([0]))[0][0, 0, 0] == form.near(6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("tokens", [4, 100])
def test_a_bad_value_leaves_earlier_rows_alone(form, tokens, bad):
    k, v = column([0] * tokens), column([*range(tokens - 1), bad])
    seq = form.stored(k[:0], v[:0])
    out = seq.decode(*map(form.padded, (k, k, v))).astype(np.float64)
    for found in (out, reference.attention(k, k, v)[0]):
        assert found[:-1, 0, 0] == form.near(np.arange(tokens - 1) / 2)
        assert not np.isfinite(found[-1, 0, 0])


def hiding_options(rng, way, tokens, heads, length):
    visible = rng.random((heads, tokens, length - 20)) < 0.3
    return {
        "causal": {},
        "window": {"window": length - 100 - tokens // 2},  # Only the first half of the queries see key 100.
        "boolean mask": {"mask": visible, "causal": False},
        "float mask": {"mask": np.where(visible, 0.5, -np.inf).astype(np.float32)},
        "all variants": {
            "blocks": (7, rng.random((-(-tokens // 7), -(-length // 7))) < 0.5),
            "depths": rng.integers(0, tokens, tokens),
            "window": length - 100 - tokens // 2,
            "softcap": 30,
            "alibi": np.full(heads, 0.01, np.float32),
            "sinks": np.ones(heads, np.float32),
        },
    }[way]


def assert_close_where_finite(result, expected, dtype):
    result, finite = result.astype(np.float64), np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(result), finite)
    assert_close(np.where(finite, result, 0), np.where(finite, expected, 0), dtype)


# Two and eight queries run the decode kernels, and 150 the prefill kernels. The caches reach each of those on a GPU.
@pytest.mark.parametrize("way", ["causal", "window", "boolean mask", "float mask", "all variants"])
@pytest.mark.parametrize(
    ("dtype", "head_dim", "value_dim"),
    [
        ("float32", 24, 24),
        ("bfloat16", 128, 128),
        ("float16", 64, 64),
        ("float16", 96, 40),
        ("int8", 64, 64),
        ("float8_e4m3", 128, 128),
        ("bfloat16", 320, 256),
    ],
)
def test_bad_numbers_reach_only_the_rows_that_see_them(store, rng, dtype, head_dim, value_dim, way):
    length, latent = 601, head_dim > 256
    seq = store.create(kv_heads=2, head_dim=head_dim, value_dim=value_dim, values_in_keys=latent, dtype=dtype)
    for tokens, bad in [(2, np.nan), (8, -np.inf), (150, np.inf), (150, np.nan)]:
        q, k, v = step_for(rng, seq, 4, length)
        q, options = q[-tokens:], hiding_options(rng, way, tokens, 4, length)
        for index, position in enumerate([100] if "window" in options else [length - 1, length - tokens // 2]):
            k[position, 0, 3] = bad
            (k if latent else v)[position, 1, 17 * index + 2] = bad
        seq.truncate(0)
        seq.append(k, v)
        stored = seq.read()
        expected, expected_lse = reference.attention(q, *stored, **options)
        out, lse = seq.attend(q, return_lse=True, **options)
        assert_close_where_finite(out, expected, dtype)
        np.testing.assert_allclose(lse, expected_lse, rtol=1e-5, atol=1e-4)
        assert_close_where_finite(seq.weights(q, **options), reference.weights(q, stored[0], **options), dtype)
        if way in ("causal", "window"):
            assert np.isfinite(out[0 if way == "causal" else -1].astype(np.float64)).all()
            assert latent or not np.isfinite(out[-1 if way == "causal" else 0, 2:, 2].astype(np.float64)).any()


@pytest.mark.parametrize("factor", [0, 1.02, np.nan])
def test_one_wrong_row_among_many_is_noticed(rng, factor):
    expected = rng.standard_normal((4096, 8, 64)) / np.sqrt(np.arange(1, 4097))[:, None, None]
    result = expected.copy()
    result[4000, 5] *= factor
    with pytest.raises(AssertionError, match=r"worst row is \(4000, 5\)"):
        assert_close(result, expected, "bfloat16")


def test_a_full_cache_changes_nothing(store, rng):
    seq = store.create(kv_heads=8, head_dim=128, dtype="float32")
    q, k, v = step_for(rng, seq, 8, 300)
    seq.append(k, v)
    before, use = seq.attend(q[:1]), used_bytes(store)
    flood = np.broadcast_to(np.float32(1), (1 << 20, 8, 128))
    for call in (
        lambda: seq.append(flood, flood),
        lambda: seq.decode(q[:1], flood, flood),
        lambda: seq.reserve(1 << 20),
    ):
        with refused(treedecode.CacheFull, naming="rank . needs .* cache_size"):
            call()
    assert (seq.length(), used_bytes(store)) == (300, use)
    assert np.array_equal(seq.attend(q[:1]), before)


def test_a_shared_prefix_is_not_overwritten(form):
    parent = form.flat(10)
    fork = parent.fork(6 * form.repeats)
    fork.append(*(form.padded(column([x] * form.repeats)) for x in (0, 100)))
    assert form.attend(fork, column([0]))[0][0, 0, 0] == form.near(16.428571)
    assert form.attend(parent, column([0]))[0][0, 0, 0] == form.near(4.5)


@pytest.mark.parametrize("tokens", [1, 3000])
def test_overflow_is_refused(store, rng, tokens):
    seq = store.create(kv_heads=8, head_dim=128, dtype="float16")
    k, v = normal(rng, (2, tokens, 8, 128))
    v[-1, -1, -1] = 1e6
    with refused(naming="v holds .* overflows float16.*bfloat16"):
        seq.append(k, v)
    assert seq.length() == 0
    assert not any(used_bytes(store))


def test_an_append_of_128_mib(store):
    seq = store.create(kv_heads=8, head_dim=128, dtype="float32")
    v = np.broadcast_to(column(range(16384)), (16384, 8, 128))
    seq.append(np.zeros_like(v), v)
    assert seq.attend(np.zeros((1, 8, 128))) == pytest.approx(8191.5, rel=1e-5)
