"""A batch of forks gives what each would give alone, however their pages are shared."""

import numpy as np
import pytest
from support import assert_exact, random_options, step_for, tokens_for

PER_SEQUENCE = {"mask", "depths", "blocks"}


def tree_of_forks(store, rng, geometry):
    """Returns, in no order, a system prompt, documents that follow it, conversations about those, and strangers."""

    def grown(seq, tokens):
        seq.append(*tokens_for(rng, seq, tokens))
        return seq

    system = grown(store.create(**geometry), 900)
    documents = [grown(system.fork(), 700), grown(system.fork(640), 500)]
    talks = [grown(document.fork(), tokens) for document in documents for tokens in (0, 1, 400)]
    rewritten = documents[0].fork()
    rewritten.truncate(1000)
    others = [talks[2].fork(), system.fork(63), grown(rewritten, 600), store.create(**geometry)]
    seqs = [system, *documents, *talks, *others, grown(store.create(**geometry), 900)]
    return [seqs[index] for index in rng.permutation(len(seqs))]


@pytest.mark.parametrize(
    ("geometry", "q_heads", "chosen"),
    [
        ({"kv_heads": 2, "head_dim": 128, "dtype": "bfloat16"}, 8, set()),
        ({"kv_heads": 3, "head_dim": 80, "dtype": "float32"}, 3, {"alibi", "sinks", "softcap"}),
        ({"kv_heads": 2, "head_dim": 64, "dtype": "int8"}, 14, {"alibi", "causal"}),
        ({"kv_heads": 1, "head_dim": 128, "dtype": "float16"}, 4, {"alibi", "mask", "depths", "window"}),
        ({"kv_heads": 2, "head_dim": 64, "dtype": "float32"}, 4, {"blocks"}),
        ({"kv_heads": 1, "head_dim": 576, "value_dim": 512, "values_in_keys": True, "dtype": "bfloat16"}, 16, set()),
    ],
    ids=["plain", "biases", "not-causal", "masks", "blocks", "latent"],
)
def test_forks_at_several_levels(store, rng, geometry, q_heads, chosen):
    seqs = tree_of_forks(store, rng, geometry)
    counts = rng.choice([1, 1, 2, 5, 12], len(seqs)).tolist()
    q, k, v = zip(*(step_for(rng, seq, q_heads, count) for seq, count in zip(seqs, counts, strict=True)), strict=True)
    common = random_options(rng, chosen - PER_SEQUENCE, 1, q_heads, 1)
    common |= {"window": 1500} if "window" in chosen else {}  # Only the shorter sequences see their start.
    own = [
        random_options(rng, chosen & PER_SEQUENCE, count, q_heads, seq.length() + count) if index % 2 else {}
        for index, (seq, count) in enumerate(zip(seqs, counts, strict=True))
    ]
    lists = {name: [options.get(name) for options in own] for name in chosen & PER_SEQUENCE}
    outs, lses = store.decode(seqs, q, k, v, return_lse=True, **common, **lists)
    for seq, queries, out, lse, options in zip(seqs, q, outs, lses, own, strict=True):
        assert_exact(seq, queries, (out, lse), **common, **options)


def test_a_fork_that_is_not_finite_spoils_no_other(store, rng):
    parent = store.create(kv_heads=2, head_dim=128, dtype="float32")
    parent.append(*tokens_for(rng, parent, 600))
    forks = [parent.fork() for _ in range(70)]  # Their rows fill more than one task.
    q, k, v = (array[:, None] for array in step_for(rng, parent, 8, len(forks)))
    q[3] = v[40] = np.nan
    out = store.decode(forks, q, k, v)
    assert np.isnan(out[[3, 40]]).all()
    for index in (2, 4, 39, 41, 69):
        assert_exact(forks[index], q[index], out[index])


def test_decode_steps_beside_a_long_prefill_share_one_step(store, rng, monkeypatch):
    seqs = [store.create(kv_heads=2, head_dim=64, dtype="float16") for _ in range(5)]
    q, k, v = zip(*(step_for(rng, seqs[0], 8, count) for count in (1, 2100, 2, 1, 9)), strict=True)
    sizes, step = [], type(store._driver).step
    monkeypatch.setattr(type(store._driver), "step", lambda *given: (sizes.append(len(given[1])), step(*given))[1])
    masks = [None, None, np.array([[True, False], [False, True]]), None, None]
    outs, lses = store.decode(seqs, q, k, v, mask=masks, return_lse=True)
    assert max(sizes) == 4
    for seq, queries, out, lse, mask in zip(seqs, q, outs, lses, masks, strict=True):
        assert_exact(seq, queries, (out, lse), mask=mask)
