"""What a sequence holds after appends, cuts and forks, and the memory that this takes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EXACT_DTYPES, assert_exact, filled, normal, refused, step_for, tokens_for, used_bytes

import treedecode
from treedecode.kernels.abi import PAGE_TOKENS

ACTIONS = st.tuples(
    st.sampled_from(["append", "append", "decode", "truncate", "fork", "reserve", "free"]),
    st.integers(0, 7),
    st.integers(0, 200),
)


@settings(max_examples=25)
@given(actions=st.lists(ACTIONS, min_size=5, max_size=25), kv_heads=st.sampled_from([1, 3, 8]))
def test_any_history_matches_plain_arrays(store, rng, actions, kv_heads):
    family = [(store.create(kv_heads=kv_heads, head_dim=40, dtype="float32"), np.zeros((2, 0, kv_heads, 40)))]
    for action, index, count in actions:
        seq, held = family.pop(index % len(family))
        new, cut = normal(rng, (2, count, kv_heads, 40)), max(held.shape[1] - count // 2, 0)
        if action in ("append", "decode"):
            seq.append(*new) if action == "append" else seq.decode(new[0, -1:], *new)
            held = np.concatenate([held, new], axis=1)
        elif action == "truncate":
            seq.truncate(cut)
            held = held[:, :cut]
        elif action == "fork":
            family.append((seq.fork(cut), held[:, :cut]))
        elif action == "reserve":
            seq.reserve(count)
        elif family:
            seq.free()
            continue
        family.append((seq, held))
    q = normal(rng, (1, kv_heads, 40))
    for seq, held in family:
        assert np.array_equal(seq.read(), held)
        assert_exact(seq, q, seq.attend(q))
        seq.free()
    assert not any(used_bytes(store))


@pytest.mark.parametrize("dtype", EXACT_DTYPES)
def test_read_returns_what_was_stored(store, rng, dtype):
    seq = store.create(kv_heads=8, head_dim=100, value_dim=72, dtype=dtype)
    k, v = tokens_for(rng, seq, 4000)
    seq.append(k, v)
    for start, stop in [(0, None), (63, 65), (4000, 4000), (777, 3999)]:
        for stored, given_rows in zip(seq.read(0, start, stop), (k, v), strict=True):
            assert stored.dtype == given_rows.dtype
            assert np.array_equal(stored, given_rows[start:stop])


def test_layers_are_separate(store, rng):
    seq = store.create(kv_heads=1, head_dim=8, dtype="float32", layers=3)
    for layer, count in enumerate([100, 0, 30]):
        seq.append(*tokens_for(rng, seq, count), layer)
    fork = seq.fork(50)
    seq.truncate(20)
    assert [fork.length(layer) for layer in range(3)] == [50, 0, 30]
    assert [seq.length(layer) for layer in range(3)] == [20, 0, 20]


def test_names(store, rng):
    seq = store.create(kv_heads=2, head_dim=8, value_dim=4, dtype="float16", layers=2, name="[b]notes ü")
    seq.append(*tokens_for(rng, seq, 5))
    seq.fork(name="a copy")
    assert store.names() == ["[b]notes ü", "a copy"]
    opened = store.open("[b]notes ü")
    assert (repr(opened), opened.length()) == (repr(seq), 5)
    with refused(treedecode.AlreadyExists, naming="a copy"):
        seq.fork(name="a copy")
    with refused(treedecode.AlreadyExists, naming="a copy"):
        store.create(kv_heads=1, head_dim=1, dtype="float32", name="a copy")
    opened.free()
    with refused(treedecode.NotFound, naming="notes"):
        store.open("[b]notes ü")
    with refused(treedecode.NotFound, naming="freed"):
        seq.length()


def test_a_rank_holds_its_shard_and_a_fork_holds_nothing(store, rng):
    seq = store.create(kv_heads=8, head_dim=128, dtype="bfloat16")
    seq.append(*tokens_for(rng, seq, 5000))
    use, token_bytes = used_bytes(store), 2 * 8 * 128 * 2
    assert max(use) <= (5000 / len(use) + PAGE_TOKENS) * token_bytes
    fork = seq.fork()
    assert used_bytes(store) == use
    fork.decode(*step_for(rng, seq, 8))
    assert 0 < sum(used_bytes(store)) - sum(use) <= PAGE_TOKENS * token_bytes


def test_traffic_does_not_grow_with_the_context(store, rng):
    seq = store.create(kv_heads=2, head_dim=64, dtype="bfloat16")

    def sent():
        return np.array([rank["sent_bytes"] for rank in store.stats()["ranks"]])

    traffic = []
    for count in (10, 20_000):
        seq.append(*tokens_for(rng, seq, count))
        before = sent()
        seq.decode(*step_for(rng, seq, 8))
        traffic.append(list(sent() - before))
    assert traffic[0] == traffic[1]
    nodes, state_bytes = store.stats()["nodes"], 8 * (64 + 4) * 4
    assert np.count_nonzero(traffic[0]) == (nodes if nodes > 1 else 0)
    assert max(traffic[0]) <= (nodes - 1).bit_length() * state_bytes


def test_a_fork_takes_over_a_name(store, rng):
    old = store.create(kv_heads=1, head_dim=8, dtype="float32", name="current", metadata={"version": 1})
    draft = old.fork()
    draft.append(*tokens_for(rng, draft, 100))
    with refused(naming="longest"):
        draft.fork(101, name="current", replace=True)
    with refused(naming="needs the name"):
        draft.fork(replace=True)
    assert (old.length(), draft.metadata) == (0, {"version": 1})
    draft.fork(70, name="current", metadata={"version": 2}, replace=True)
    assert (store.open("current").length(), store.open("current").metadata) == (70, {"version": 2})
    with refused(treedecode.NotFound, naming="freed"):
        old.length()


def test_layers_may_differ_in_heads_dims_and_window(store, rng):
    shapes = {"kv_heads": [2, 1, 2], "head_dim": [64, 128, 64], "value_dim": [64, 32, 64], "retain": [None, None, 50]}
    seq = filled(store, rng, 200, dtype="float16", layers=3, **shapes)
    assert (seq.kv_heads, seq.head_dim) == ((2, 1, 2), (64, 128, 64))
    fork = seq.fork()
    for layer in (0, 1):
        steps = [step_for(rng, seq, 4, count, layer) for count in (1, 3)]
        outs = store.decode([seq, fork], *map(list, zip(*steps, strict=True)), layer)
        for each, (q, _, _), out in zip((seq, fork), steps, outs, strict=True):
            assert_exact(each, q, out, layer)
    with refused(naming=r"k must have shape \[tokens, 1, 128\]"):
        seq.append(*tokens_for(rng, seq, 1), 1)
    with refused(naming="dropped"):
        seq.read(2)
    with refused(naming="one for each of 2 layers"):
        store.create(kv_heads=[1, 2, 3], head_dim=8, dtype="float32", layers=2)
