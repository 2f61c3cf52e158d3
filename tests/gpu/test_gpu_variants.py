"""Attention variants and prefill with GPU arrays, eagerly and in CUDA graphs."""

import numpy as np
import pytest
from support import OPTIONS, assert_close, assert_exact, random_options, refused, step_for, to_numpy, tokens_for

import treedecode
from treedecode import reference

pytestmark = pytest.mark.gpu


def moved(library, options):
    def move(value):
        if isinstance(value, tuple):
            return value[0], library.array(value[1])
        return library.array(value) if np.ndim(value) else value

    return {name: move(value) for name, value in options.items()}


@pytest.mark.parametrize("new", [2, 1100])
@pytest.mark.parametrize("options_on_gpu", [True, False])
def test_every_option(seq, library, rng, new, options_on_gpu):
    seq.append(*tokens_for(rng, seq, 300))
    step, options = step_for(rng, seq, 8, new), random_options(rng, OPTIONS[:-1], new, 8, 300 + new)
    given = moved(library, options) if options_on_gpu else options
    assert_exact(seq, step[0], seq.decode(*map(library.array, step), return_lse=True, **given), **options)


def test_few_queries_over_many_keys(seq, library, rng):
    """Thread blocks then share a row tile's keys, and the sink must still count once."""
    seq.append(*tokens_for(rng, seq, 20_001))
    step, sinks = step_for(rng, seq, 4, 70), np.full(4, 9, np.float32)
    assert_exact(seq, step[0], seq.decode(*map(library.array, step), sinks=sinks, return_lse=True), sinks=sinks)


def test_stale_nan_beyond_a_prefill(seq, library, rng):
    seq.append(*(np.full_like(x, np.nan) for x in tokens_for(rng, seq, 1000)))
    seq.truncate(0)
    step = step_for(rng, seq, 8, 333)
    assert_exact(seq, step[0], seq.decode(*map(library.array, step)))


def test_weights(seq, library, rng):
    q, k, v = step_for(rng, seq, 8, 500)
    seq.append(k, v)
    weights = seq.weights(library.array(q[-3:]), window=200)
    assert type(weights) is type(library.array(q))
    assert_close(weights, reference.weights(q[-3:], k, window=200), "float16")


def test_a_graph_on_a_layer_that_drops_tokens(engine, library, rng, one_node):
    seq = engine.create(kv_heads=2, head_dim=128, dtype="float16", retain=100)
    q, k, v = step_for(rng, seq, 8, 700)
    options = {"window": 100, "sinks": rng.standard_normal(8, np.float32)}
    expected, on_gpu = reference.attention(q, k, v, **options)[0], moved(library, options)
    seq.append(k[:400], v[:400])
    seq.reserve(150)
    sources = [library.array(x) for x in (q, k, v)]
    inputs = [x[:1] * 0 for x in sources]

    def record():
        with refused(naming="sinks is in host memory"):
            seq.decode(*inputs, **options)
        return seq.decode(*inputs, **on_gpu)

    replay, out = library.capture(record)
    for i in range(400, 700):
        if i == 550:
            seq.reserve(150)
        for target, source in zip(inputs, sources, strict=True):
            target[...] = source[i : i + 1]
        replay()
        assert_close(out[0], expected[i], "float16")
    seq.truncate(451)  # the last `reserve` dropped the tokens before 450
    replay()
    assert np.isnan(to_numpy(out)).all()
    with refused(treedecode.CacheFull, naming="dropped"):
        seq.length()
    seq.free()
