"""`save` and `load`."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from support import DTYPES, ROOT, assert_exact, contents, filled, grow, refused, step_for, tokens_for, used_bytes

import treedecode
from treedecode.api import marks

SHAPES = [
    *({"dtype": dtype, "layers": 2} for dtype in DTYPES),
    {"dtype": "bfloat16", "kv_heads": 8, "head_dim": 128, "metadata": {"model": "é\n", "sizes": [1, 2.5, None]}},
    {"dtype": "int8", "kv_heads": 3, "head_dim": 80, "value_dim": 40},
    {"dtype": "float16", "kv_heads": 1, "head_dim": 576, "value_dim": 512, "values_in_keys": True},
    {"layers": 3, "retain": [100, None, 1]},
    {"layers": 3, "kv_heads": [2, 1, 2], "head_dim": [24, 40, 24], "value_dim": [8, 40, 16]},
]


def test_a_snapshot_loads_bit_for_bit_on_any_rank_count_and_device(start, device, rng):
    with start(3, device=device, ranks_per_node=2) as store:
        expected = []
        for tokens in (0, 1, 64, 1000):
            for shape in SHAPES:
                seq = filled(store, rng, tokens, **shape)
                seq.append(*tokens_for(rng, seq, tokens % 7))
                seq.save(f"number {len(expected)}")
                expected.append(contents(seq))
                seq.free()
    for ranks, reader in ((None, device), (2, "cpu"), (5, "cpu")):
        with start(ranks, device=reader) as store:
            for number, content in enumerate(expected):
                seq = store.load(f"number {number}")
                assert contents(seq) == content
                seq.save(f"number {number}")  # so the next reader gets this store's parts
                q, k, v = step_for(rng, seq, 24)
                if not seq.retain and ranks != 5:
                    assert_exact(seq, q, seq.decode(q, k, v))
                seq.free()
            assert not any(used_bytes(store))


@pytest.mark.parametrize("ranks", [None, 3])
def test_format_1_still_opens(start, state, ranks):
    """The files in tests/data/format-1 are never written again."""
    shutil.copytree(ROOT / "tests" / "data" / "format-1", state)
    values = (np.arange(70 * 4, dtype=np.float32).reshape(70, 1, 4) % 127) - 63
    with start(ranks, restore=True) as store:
        assert store.names() == ["fork", "parent", "windowed"]
        for seq in (store.load("tiny"), store.open("parent")):
            assert (seq.layers, seq.dtype, seq.metadata) == (2, "float16", {"title": "tiny"})
            np.testing.assert_array_equal(seq.read(0), [values, -values])
            np.testing.assert_array_equal(seq.read(1), [2 * values, values])
        np.testing.assert_array_equal(store.open("fork").read(0)[0], np.concatenate([values[:66], values[:2]]))
        np.testing.assert_allclose(store.open("windowed").read(0, 67), [values[67:], -values[67:]], atol=0.25)


def test_format_2_still_opens(start, state):
    """The files in tests/data/format-2 are never written again."""
    shutil.copytree(ROOT / "tests" / "data" / "format-2", state)
    values = (np.arange(70 * 2 * 4, dtype=np.float32).reshape(70, 2, 4) % 127) - 63
    with start() as store:
        seq = store.load("mixed")
        assert (seq.kv_heads, seq.head_dim) == ((2, 1), (4, 2))
        np.testing.assert_array_equal(seq.read(0), [values, -values])
        np.testing.assert_array_equal(seq.read(1), [values[:, :1, :2], values[:, 1:, 2:]])


def test_parts_are_safetensors_and_hold_no_stale_tokens(start, state):
    with start() as store:
        seq = store.create(kv_heads=2, head_dim=5, dtype="float16")
        seq.append(np.ones((100, 2, 5)), np.full((100, 2, 5), 2.0))
        seq.truncate(70)
        seq.save("plain")
    (part,) = (state / "plain").glob("*.safetensors")
    values = safetensors.numpy.load_file(part)["v"].reshape(128, 2, 5)
    assert (values[:70] == 2).all()
    assert not values[70:].any()


def test_saving_again_replaces_the_snapshot_whole(start, state, rng):
    with start() as store:
        filled(store, rng, 500, layers=3).save("s")
        (seq := filled(store, rng, 10)).save("s")
        assert contents(store.load("s")) == contents(seq)
    assert len(list((state / "s").glob("*.safetensors"))) == 1


@pytest.mark.parametrize("name", ["../out", "/tmp/out", "a/b", "..", ".", "", "@checkpoint", "a\0", "é" * 200, None])
def test_names_stay_inside_the_state_directory(start, state, rng, name):
    with start() as store:
        with refused(naming="snapshot"):
            filled(store, rng, 1).save(name)
        with refused(naming="snapshot"):
            store.load(name)
    assert list(state.parent.rglob("*")) == [state]


def test_a_link_does_not_lead_out(start, state, rng):
    (outside := state.parent / "outside").mkdir()
    with start() as store:
        (state / "link").symlink_to(outside)
        with refused(naming="symbolic link"):
            filled(store, rng, 1).save("link")
    assert not list(outside.iterdir())


def test_refusals_change_nothing(start, rng):
    with start(2, cache_size="4MiB") as store:
        seq = filled(store, rng, 10_000, name="taken")
        seq.save("large")
        before = used_bytes(store)
        with refused(treedecode.CacheFull, naming="cache_size|cache-size"):
            store.load("large")
        with refused(treedecode.AlreadyExists, naming="taken"):
            store.load("large", name="taken")
        with refused(treedecode.NotFound, naming="no snapshot .*absent"):
            store.load("absent")
        assert used_bytes(store) == before
        grow(seq, rng, 1)
    with treedecode.Engine(device="cpu") as store, refused(naming="state_dir"):
        filled(store, rng, 1).save("nowhere")


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ([], "dict"),
        ({"a": {1}}, "JSON"),
        ({1: 2}, "keys"),
        ({"a": "x" * 70_000}, "limit"),
        ({"a": json.loads("[" * 20 + "]" * 20)}, "nest"),
    ],
)
def test_metadata_that_would_not_come_back_is_refused(start, rng, metadata, cause):
    with start() as store, refused(naming=cause):
        filled(store, rng, 0, metadata=metadata)


def assert_has_the_marks_of_format_3(seq):
    values = (np.arange(200 * 4, dtype=np.float32).reshape(200, 1, 4) % 127) - 63
    assert [point.length for point in marks.points(seq)] == [70, 140, 200]
    for length in (70, 140):
        fork, state = seq.fork(length), marks.marked_state(seq, length)
        np.testing.assert_array_equal(fork.read(0)[0], values[:length])
        np.testing.assert_array_equal(fork.read(1, length - 5)[1], -values[length - 5 : length])
        np.testing.assert_array_equal(state.read()[0], values[:3] + length)
        fork.free()
        state.free()


def test_format_3_still_opens_and_its_marks_are_shared(start, state):
    """The files in tests/data/format-3 are never written again."""
    shutil.copytree(ROOT / "tests" / "data" / "format-3", state)
    with start(3) as store:
        seq = store.load("marked", name="first")
        assert_has_the_marks_of_format_3(seq)
        seq.fork(name="second")
        used = sum(used_bytes(store))
    with start(restore=True) as store:
        assert sum(used_bytes(store)) <= used
        for name in store.names():
            assert_has_the_marks_of_format_3(seq := store.open(name))
            seq.free()
        assert not any(used_bytes(store))
