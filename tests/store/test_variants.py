"""Windows, caps, biases, sinks, masks and blocks: worked-out cases, then random combinations against float64."""

from math import log

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, OPTIONS, Form, assert_exact, column, forms, random_options, refused, step_for, tokens_for

import treedecode

form = forms
# One query takes the decode kernels, and many take the prefill kernels.
QUERIES = pytest.mark.parametrize("queries", [1, 300], ids=["decode", "prefill"])


def first(result):
    return result[0][0, 0, 0]


def test_a_window_is_global_and_counts_the_query(form):
    assert first(form.attend(form.flat(10), column([0]), window=4 * form.repeats)) == form.near(7.5)


def test_alibi_uses_global_positions(form):
    out = form.attend(form.flat(4), column([0]), alibi=[log(2) / form.repeats])
    assert first(out) == form.near(2.266667)


@QUERIES
def test_a_sink_counts_once(form, queries):
    seq = form.stored(column([0] * 4), column([1] * 4))
    out, lse = form.attend(seq, column([1] * queries), sinks=[log(form.repeats)], causal=False)
    assert out[:, 0, 0] == form.near(0.8)
    assert lse == form.near(log(5))


@QUERIES
def test_softcap_on_every_path(form, queries):
    out, _ = form.attend(
        form.stored(column([200, 100]), column([1, 0])), column([1] * queries), softcap=50, causal=False
    )
    assert out[:, 0, 0] == pytest.approx(0.8538, rel=max(form.tolerance, 1e-4))


def test_a_misspelt_option_is_refused(store):
    with refused(naming="did you mean softcap"):
        store.create(kv_heads=1, head_dim=1, dtype="float32").attend(column([1]), soft_cap=50)


@QUERIES
@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize(("visible", "expected", "expected_lse"), [([0, 1], 3, 0), ([0, 0], 0, -np.inf)])
def test_rows_with_few_keys_or_none(form, queries, additive, visible, expected, expected_lse):
    mask = np.tile(np.repeat(np.array(visible, bool), form.repeats), (queries, 1))
    mask = np.where(mask, 0, -np.inf) if additive else mask
    out, lse = form.attend(form.stored(column([0, 0]), column([1, 3])), column([1] * queries), mask=mask, causal=False)
    assert out[:, 0, 0] == form.near(expected)
    assert lse == pytest.approx(expected_lse, abs=1e-4)


@QUERIES
@pytest.mark.parametrize("dims", [None, 128])
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3"])
def test_8_bit_scales_on_every_path(store, dtype, dims, queries):
    form = Form(store, dtype, dims, 333)
    out, _ = form.attend(form.stored(column([0, 1]), column([0, 1000])), column([1] * queries), causal=False)
    assert out[:, 0, 0] == pytest.approx(731.06, rel=0.01)


GEOMETRIES = st.sampled_from(
    [(128, 128, False), (64, 64, False), (40, 24, False), (192, 128, False), (512, 512, False), (576, 512, True)]
)
CHOSEN = st.sets(st.sampled_from(OPTIONS))


def create(store, dtype, geometry, kv_heads):
    head_dim, value_dim, latent = geometry
    return store.create(kv_heads=kv_heads, head_dim=head_dim, value_dim=value_dim, values_in_keys=latent, dtype=dtype)


@settings(max_examples=40)
@given(
    dtype=st.sampled_from(DTYPES),
    geometry=GEOMETRIES,
    kv_heads=st.integers(1, 2),
    group=st.sampled_from([1, 4, 7]),
    cached=st.integers(0, 700),
    new=st.sampled_from([1, 3, 20, 150]),
    chosen=CHOSEN,
    seed=st.integers(0, 2**32),
)
def test_any_combination(store, dtype, geometry, kv_heads, group, cached, new, chosen, seed):
    rng, seq = np.random.default_rng(seed), create(store, dtype, geometry, kv_heads)
    seq.append(*tokens_for(rng, seq, cached))
    q, k, v = step_for(rng, seq, kv_heads * group, new)
    options = random_options(rng, chosen, new, kv_heads * group, cached + new)
    assert_exact(seq, q, seq.decode(q, k, v, return_lse=True, **options), **options)
    seq.free()


@pytest.mark.parametrize("chosen", [OPTIONS[:-1], {"blocks", "causal"}, {"window"}], ids=["all", "blocks", "window"])
def test_a_call_that_takes_several_slices(store, rng, chosen):
    seq = store.create(kv_heads=2, head_dim=64, dtype="float16")
    seq.append(*tokens_for(rng, seq, 170))
    q, k, v = step_for(rng, seq, 64, 300)
    options = random_options(rng, chosen, 300, 64, 470)
    assert_exact(seq, q, seq.decode(q, k, v, return_lse=True, **options), **options)


def test_float32_slices_that_finish_in_place(store, rng):
    seq = store.create(kv_heads=1, head_dim=256, dtype="float32")
    seq.append(*tokens_for(rng, seq, 70))
    q, k, v = step_for(rng, seq, 64, 300)
    options = random_options(rng, {"window", "alibi", "sinks"}, 300, 64, 370)
    assert_exact(seq, q, seq.decode(q, k, v, return_lse=True, **options), **options)


def test_a_mask_too_large_for_one_step(store, rng):
    seq = store.create(kv_heads=1, head_dim=64, dtype="float16")
    q, k, v = step_for(rng, seq, 32, 20_000)
    seq.append(k, v)
    mask = rng.standard_normal((32, 6, 20_000), np.float32)
    assert_exact(seq, q[:6], seq.attend(q[:6], mask=mask), mask=mask)
    with refused(naming="for one query token.*make the mask boolean"):
        seq.decode(np.ones((1, 256, 64)), k[:1], v[:1], mask=np.broadcast_to(np.float32(0), (256, 1, 20_000)))
    assert seq.length() == 20_000


@pytest.mark.parametrize("geometry", [(64, 64, False), (576, 512, True)], ids=["plain", "latent"])
def test_a_batch_with_options_of_its_own_for_each(store, rng, geometry):
    shapes = [(0, 1), (500, 5), (130, 2)]
    seqs = [create(store, "bfloat16", geometry, 1) for _ in shapes]
    for seq, (cached, _) in zip(seqs, shapes, strict=True):
        seq.append(*tokens_for(rng, seq, cached))
    q, k, v = zip(*(step_for(rng, seq, 4, new) for seq, (_, new) in zip(seqs, shapes, strict=True)), strict=True)
    common = random_options(rng, {"window", "softcap", "alibi", "sinks"}, 1, 4, 300)
    own = [{}, *(random_options(rng, {"mask", "depths", "blocks"}, new, 4, cached + new) for cached, new in shapes[1:])]
    lists = {name: [options.get(name) for options in own] for name in ("mask", "depths", "blocks")}
    for seq, queries, out, options in zip(seqs, q, store.decode(seqs, q, k, v, **common, **lists), own, strict=True):
        assert_exact(seq, queries, out, **common, **options)


def test_a_draft_tree_equals_each_of_its_paths(store, rng):
    seq = store.create(kv_heads=2, head_dim=64, dtype="float32")
    seq.append(*tokens_for(rng, seq, 126))
    q, k, v = step_for(rng, seq, 4, 6)
    options = {"window": 3, "alibi": [0.1, 0.2, 0.4, 0.8]}
    mask, depths = treedecode.draft_tree([-1, -1, 0, 0, 1, 3])
    tree = seq.fork().decode(q, k, v, mask=mask, depths=depths, **options)
    for path in ([0, 2], [1, 4], [0, 3, 5]):
        np.testing.assert_allclose(seq.fork().decode(q[path], k[path], v[path], **options), tree[path], atol=1e-5)


@QUERIES
def test_what_is_wholly_hidden_is_not_read(store, rng, queries):
    """NaN there would get through a weight of zero."""
    seq = store.create(kv_heads=1, head_dim=64, dtype="float16")
    q, k, v = step_for(rng, seq, 4, 1024)
    clean = store.create(kv_heads=1, head_dim=64, dtype="float16")
    clean.append(k, v)
    v[128:256] = np.nan
    seq.append(k, v)
    for options in ({"window": 400}, {"blocks": (128, np.tile(np.arange(8) != 1, (-(-queries // 128), 1)))}):
        assert_exact(clean, q[:queries], seq.attend(q[:queries], **options), **options)


def test_latent_keys_are_stored_once(store, rng):
    seq = create(store, "bfloat16", (576, 512, True), 1)
    k, _ = tokens_for(rng, seq, 64 * 60)
    seq.append(k, None)
    assert sum(rank["used_bytes"] for rank in store.stats()["ranks"]) < 1.25 * k.nbytes
    assert np.array_equal(seq.read()[1], k[..., :512])
    with refused(naming="v must be None"):
        seq.append(k, k[..., :512])
