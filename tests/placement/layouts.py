"""A fixed series of calls that reaches every path of a step, for stores that place their pages differently."""

import numpy as np
from support import assert_exact, grow, random_options, step_for, tokens_for

OPTION_SETS = [(), ("window", "sinks"), ("softcap", "alibi", "mask")]


def exercise(store, tokens=9000, check=assert_exact, **keywords):
    """Checks each result, by default against float64, and returns their bytes."""
    rng, results = np.random.default_rng(0), []
    seq = store.create(**{"kv_heads": 4, "head_dim": 64, "dtype": "float16"} | keywords)
    grow(seq, rng, tokens)
    for queries in (1, 3, 40):
        for chosen in OPTION_SETS:
            q, k, v = step_for(rng, seq, 16, queries)
            options = random_options(rng, chosen, queries, 16, seq.length() + queries)
            results += seq.decode(q.astype(np.float32), k, v, return_lse=True, **options)
            check(seq, q, tuple(results[-2:]), **options)
    forks = [seq.fork(length) for length in (0, 70, tokens - 5)]
    steps = [step_for(rng, seq, 16, queries) for queries in (2, 1, 1)]
    for fork, (q, _, _), out in zip(
        forks, steps, store.decode(forks, *map(list, zip(*steps, strict=True))), strict=True
    ):
        check(fork, q, out)
        results.append(out)
        fork.free()
    weights = seq.weights(q)
    np.testing.assert_allclose(weights.sum(axis=2, dtype=np.float64), 1, atol=1e-2)
    seq.truncate(100)
    q, k, v = step_for(rng, seq, 16, 1100)  # more than one step holds
    results.append(seq.decode(q, k, v))
    check(seq, q[-30:], results[-1][-30:])
    seq.append(*tokens_for(rng, seq, 1))
    seq.free()
    return [result.tobytes() for result in results]
