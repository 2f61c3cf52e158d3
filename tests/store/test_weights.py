"""The softmax weights, normalised across all ranks."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, OPTIONS, assert_close, column, random_options, refused, step_for, tokens_for

from treedecode import reference


@settings(max_examples=20)
@given(
    dtype=st.sampled_from(DTYPES),
    latent=st.booleans(),
    length=st.integers(5, 600),
    queries=st.sampled_from([1, 2, 5, 11, 100]),
    chosen=st.sets(st.sampled_from(OPTIONS)),
)
def test_any_options(store, rng, dtype, latent, length, queries, chosen):
    queries = min(queries, length)
    seq = store.create(kv_heads=2, head_dim=72, value_dim=64, values_in_keys=latent, dtype=dtype)
    seq.append(*tokens_for(rng, seq, length))
    q, options = step_for(rng, seq, 6, queries)[0], random_options(rng, chosen, queries, 6, length)
    weights = seq.weights(q, **options)
    assert weights.dtype == q.dtype
    expected = reference.weights(q, seq.read()[0], **options)
    assert_close(weights, expected, dtype)
    largest, positions = seq.weights(q, top=3, **options)
    assert_close(largest, -np.sort(-expected)[..., :3], dtype)
    assert not largest[positions < 0].any()
    assert (positions[np.sort(-expected)[..., :3] < 0] >= 0).all()
    seq.free()


def test_rows_sum_to_one_whatever_the_queries_precision(store, rng):
    seq = store.create(kv_heads=1, head_dim=128, dtype="bfloat16")
    seq.append(*tokens_for(rng, seq, 300))
    assert seq.weights(5 * rng.standard_normal((2, 4, 128))).sum(axis=2) == pytest.approx(1, abs=1e-4)


def test_many_queries_and_many_keys(store, rng):
    seq = store.create(kv_heads=2, head_dim=16, dtype="float32")
    q, k, v = step_for(rng, seq, 32, 1100)
    seq.append(k, v)
    expected = reference.weights(q[-70:], k)
    assert_close(seq.weights(q[-70:]), expected, "float32")
    weights, positions = seq.weights(q[-70:], top=5)
    assert_close(weights, -np.sort(-expected)[..., :5], "float32")
    assert_close(weights, np.take_along_axis(expected, positions, 2), "float32")


@pytest.mark.parametrize("queries", [1, 20])
def test_dropped_tokens_and_reserved_pages_are_not_read(store, rng, queries):
    seq = store.create(kv_heads=1, head_dim=128, dtype="float32", retain=100)
    q, k, v = step_for(rng, seq, 4, 5000)
    seq.append(k, v)
    seq.reserve(500)
    store.create(kv_heads=1, head_dim=128, dtype="float32").append(k * np.nan, v)
    assert_close(seq.weights(q[:queries], window=70), reference.weights(q[:queries], k, window=70), "float32")


def test_more_weights_than_any_memory_holds(store):
    seq = store.create(kv_heads=1, head_dim=1, dtype="float32")
    seq.append(column([0] * 1000), column([1] * 1000))
    with refused(naming="no memory for .* pass top="):
        seq.weights(np.broadcast_to(np.float32(0), (1 << 30, 1024, 1)), causal=False)
    assert seq.weights(column([0])) == pytest.approx(1e-3)


def test_ties_go_by_position_and_hidden_keys_are_padding(store):
    seq = store.create(kv_heads=1, head_dim=1, dtype="float32")
    scores = np.zeros(300)
    scores[[250, 70]], scores[299] = 1, -1000
    seq.append(column(scores), column(scores))
    assert seq.weights(column([1]), top=4)[1].tolist() == [[[70, 250, 0, 1]]]
    weights, positions, lse = seq.weights(column([1]), top=4, window=2, return_lse=True)
    assert (weights.tolist(), positions.tolist(), lse.tolist()) == ([[[1, 0, 0, 0]]], [[[298, 299, -1, -1]]], [[0]])
    seq.truncate(0)
    assert seq.weights(column([1])).shape == (1, 1, 0)
    assert seq.weights(column([1]), top=2)[1].tolist() == [[[-1, -1]]]
