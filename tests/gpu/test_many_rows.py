"""The prefill kernels at every kind of shape: for one sequence, in graphs, and for the runs of a batch."""

import numpy as np
import pytest
from batches import Batch, Tracked
from support import OPTIONS, assert_close, assert_exact, random_options, refused, step_for, to_numpy, tokens_for
from test_planned_graphs import Graph

import treedecode
from treedecode import reference
from treedecode.cache import sharing
from treedecode.engine.engine import rank_of

pytestmark = pytest.mark.gpu
LATENT = {"values_in_keys": True}
SHAPES = [
    ("bfloat16", 128, 128, {}),
    ("float16", 64, 64, {}),
    ("bfloat16", 96, 96, {}),
    ("float16", 40, 72, {}),
    ("bfloat16", 192, 128, {}),
    ("float16", 256, 256, {}),
    ("bfloat16", 160, 208, {}),
    ("int8", 128, 128, {}),
    ("float8_e4m3", 80, 48, {}),
    ("int8", 256, 256, {}),
    ("bfloat16", 576, 512, LATENT),
    ("float16", 288, 64, LATENT),
    ("bfloat16", 192, 128, LATENT),
    ("float8_e4m3", 576, 512, LATENT),
    ("bfloat16", 512, 512, {}),
    ("float16", 64, 272, {}),
]


@pytest.fixture(autouse=True)
def any_sharing_pays(monkeypatch):
    monkeypatch.setattr(sharing, "LEAST_SAVED_BYTES", 1)


@pytest.fixture
def made():
    seqs = []
    yield seqs
    for seq in seqs:
        seq.free()


def grown(made, rng, seq, tokens):
    made.append(seq)
    seq.append(*tokens_for(rng, seq, tokens))
    return seq


@pytest.mark.parametrize(("dtype", "head_dim", "value_dim", "keywords"), SHAPES, ids=str)
def test_a_shape(engine, made, rng, dtype, head_dim, value_dim, keywords):
    seq = engine.create(kv_heads=2, head_dim=head_dim, value_dim=value_dim, dtype=dtype, **keywords)
    grown(made, rng, seq, 0)
    for cached, new in ((0, 5), (0, 330), (1500, 11), (70, 53)):
        seq.append(*tokens_for(rng, seq, cached))
        q, k, v = step_for(rng, seq, 8, new)
        assert_exact(seq, q, seq.decode(q, k, v, return_lse=True))
    forks = [grown(made, rng, seq.fork(length), more) for length, more in ((1969, 0), (1969, 400), (1000, 30))]
    q, k, v = zip(*(step_for(rng, seq, 8, count) for count in (1, 20, 3)), strict=True)
    for fork, queries, out in zip(forks, q, engine.decode(forks, q, k, v), strict=True):
        assert_exact(fork, queries, out)


@pytest.mark.parametrize("geometry", [{"head_dim": 128}, {"head_dim": 576, "value_dim": 512} | LATENT], ids=str)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_hidden_bad_value_in_a_run(engine, made, rng, geometry, bad):
    seqs = [grown(made, rng, engine.create(kv_heads=1, dtype="bfloat16", **geometry), 700) for _ in range(2)]
    k, v = tokens_for(rng, seqs[0], 300)
    (k if v is None else v)[5, 0, -100] = bad
    seqs[0].append(k, v)
    mask = np.ones((20, 315), bool)
    mask[:, 0] = False
    q, k, v = zip(*(step_for(rng, seq, 4, 20) for seq in seqs), strict=True)
    for seq, queries, out in zip(seqs, q, engine.decode(seqs, q, k, v, mask=[mask, mask]), strict=True):
        assert np.isfinite(out).all()
        assert_exact(seq, queries, out, mask=mask)


@pytest.mark.usefixtures("one_node")
@pytest.mark.parametrize("chosen", [(), [name for name in OPTIONS if name != "blocks"][:-1]], ids=["plain", "variants"])
def test_draft_tokens_in_a_graph(seq, library, rng, chosen):
    seq.append(*tokens_for(rng, seq, 900))
    seq.reserve(4 * 19)
    options = random_options(rng, chosen, 19, 8, 900)
    on_gpu = {name: library.array(value) if np.ndim(value) else value for name, value in options.items()}
    on_gpu |= {"depths": library.array(options["depths"].astype(np.int32))} if chosen else {}
    inputs = [library.array(x) for x in step_for(rng, seq, 8, 19)]
    replay, out = library.capture(lambda: seq.decode(*inputs, **on_gpu))
    for count in range(1, 5):
        replay()
        assert seq.length() == 900 + 19 * count
        assert_exact(seq, inputs[0], out, **options)
    replay()
    assert np.isnan(to_numpy(out)).all()
    with refused(treedecode.CacheFull, naming="reservation"):
        seq.length()


@pytest.mark.usefixtures("one_node")
def test_a_graph_of_forks_outlasts_their_sharing(engine, seq, made, library, rng):
    seq.append(*tokens_for(rng, seq, 2000))
    forks = [grown(made, rng, seq.fork(), tokens) for tokens in (0, 70, 200, 3)]
    for fork in forks:
        fork.reserve(10)
    q, k, v = (library.array(x[:, None]) for x in step_for(rng, seq, 8, 4))
    replay, out = library.capture(lambda: engine.decode(forks, q, k, v))
    for rewritten in forks[:3]:
        replay()
        for index, fork in enumerate(forks):
            assert_exact(fork, q[index], out[index])
        rewritten.truncate(1500)
        rewritten.append(*tokens_for(rng, seq, 600))
        rewritten.reserve(10)


@pytest.mark.usefixtures("one_node")
@pytest.mark.parametrize("tokens", [[1] * 40, [1, 30, 1, 9, 1]], ids=["decode", "mixed"])
def test_a_planned_graph_finds_the_prefixes_of_its_slots(engine, library, rng, tokens):
    batch = Batch(engine, rng, tokens, 8, kv_heads=2, head_dim=64, dtype="float16", layers=2)
    graph, document = Graph(batch, library, [None, 700]), Tracked.new(engine, rng, 2500, batch.geometry)
    for _ in range(25):
        for slot in rng.integers(len(tokens), size=3):
            length = int(rng.choice([2500, rng.integers(2500)]))
            batch.replace(slot, Tracked(document.seq.fork(length), document.first(length)))
        batch.change_at_random()
        graph.step()
    batch.free()
    document.seq.free()


def test_a_chunk_whose_last_wave_is_launched_apart(engine, made, library, rng):
    seq = grown(made, rng, engine.create(kv_heads=8, head_dim=128, dtype="float16"), 4800)
    q, k, v = step_for(rng, seq, 32, 590)
    out = seq.decode(*map(library.array, (q, k, v)))
    keys, values = seq.read()
    for last in (20, 520, 590):
        expected = reference.attention(q[last - 20 : last], keys[: 4800 + last], values[: 4800 + last])[0]
        assert_close(out[last - 20 : last], expected, "float16")


def test_a_prefill_in_a_pool_that_has_been_allocated_anew(rng):
    with treedecode.Engine(device="cuda", cache_size="1GiB") as engine:
        seq = engine.create(kv_heads=2, head_dim=128, dtype="bfloat16")
        rank_of(engine).backend.memory.shrink(rank_of(engine).backend.memory.capacity, 0)
        q, k, v = step_for(rng, seq, 8, 70)
        assert_exact(seq, q, seq.decode(q, k, v))
