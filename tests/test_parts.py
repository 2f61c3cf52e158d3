"""Parts that can be checked without a store."""

import ml_dtypes
import numpy as np
import pytest
from support import OPTIONS, random_options, refused

import treedecode
from treedecode import reference
from treedecode.comm import spinning
from treedecode.comm.cliques import plan_rounds
from treedecode.engine import resources
from treedecode.sizes import parse_size


def test_the_reference_agrees_with_pytorch(rng):
    torch = pytest.importorskip("torch")
    q, k, v = rng.standard_normal((3, 6, 8)), rng.standard_normal((20, 2, 8)), rng.standard_normal((20, 2, 5))
    by_head = (torch.from_numpy(array).transpose(0, 1) for array in (q, k, v))
    visible = torch.ones(3, 20, dtype=torch.bool).tril(17)
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, visible, enable_gqa=True)
    np.testing.assert_allclose(reference.attention(q, k, v)[0], expected.transpose(0, 1), rtol=1e-12)


@pytest.mark.parametrize("seed", range(20))
def test_the_references_variants_agree_with_pytorch(seed):
    """Each option is written here entry by entry, from its definition in docs/api.md."""
    torch = pytest.importorskip("torch")
    rng, tokens, heads, length = np.random.default_rng(seed), 5, 4, 17
    chosen = [name for name in OPTIONS if rng.random() < 0.6]
    options = random_options(rng, chosen, tokens, heads, length)
    q, k, v = rng.standard_normal((tokens, heads, 8)), *rng.standard_normal((2, length, 2, 8))
    places = [*range(length - tokens), *(length - tokens + options.get("depths", np.arange(tokens)))]
    bias = np.zeros((heads, tokens, length + 1))
    for head, token, key in np.ndindex(heads, tokens, length):
        distance, added = places[length - tokens + token] - places[key], 0
        seen = ("causal" in options or key <= length - tokens + token) and distance < options.get("window", 99)
        if "blocks" in options:
            size, visible = options["blocks"]
            seen &= visible[token // size, key // size]
        if "mask" in options and (column := key - length + options["mask"].shape[-1]) >= 0:
            entry = np.broadcast_to(options["mask"], (heads, *options["mask"].shape[-2:]))[head, token, column]
            seen, added = (seen and entry, 0) if entry.dtype == bool else (seen, float(entry))
        slope = float(options["alibi"][head]) if "alibi" in options else 0
        bias[head, token, key] = added - slope * abs(distance) if seen else -np.inf
    bias[..., -1] = options["sinks"][:, None] if "sinks" in options else -np.inf

    queries, keys, values = (torch.from_numpy(array).transpose(0, 1) for array in (q, k, v))
    keys, values = (torch.nn.functional.pad(x, (0, 0, 0, 1)).repeat_interleave(2, 0) for x in (keys, values))
    if "softcap" in options:  # PyTorch has none, so what it changes goes into the bias
        scores = queries @ keys.mT / 8**0.5
        bias += (options["softcap"] * torch.tanh(scores / options["softcap"]) - scores).numpy()
    expected = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, torch.from_numpy(bias))
    np.testing.assert_allclose(reference.attention(q, k, v, **options)[0], expected.transpose(0, 1), atol=1e-9)


def test_a_draft_trees_mask_and_depths():
    mask, depths = treedecode.draft_tree([-1, 0, 0, 2])
    assert mask.astype(int).tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]
    assert depths.tolist() == [0, 1, 1, 2]
    with refused(naming=r"parents\[1\] must be an integer from -1 to 0"):
        treedecode.draft_tree([-1, 1])


def test_bigbirds_pattern():
    size, visible = treedecode.bigbird_blocks(20 * 64 - 3)
    assert (size, visible.shape) == (64, (20, 20))
    assert visible[:2].all()
    assert visible[:, :2].all()
    assert visible[10, 9:12].all()
    assert visible[10].sum() == 3 + 2 + 3
    assert np.array_equal(treedecode.bigbird_blocks(20 * 64 - 3, queries=125)[1], visible[-2:])


def test_fp8_rounding_agrees_with_ml_dtypes(rng):
    rows = (rng.choice([-1, 1], (64, 1, 256)) * 2 ** rng.uniform(-12, 8.8, (64, 1, 256))).astype(np.float32)
    rows[:, :, 0] = 448  # makes the scale 1
    with treedecode.Engine(device="cpu") as engine:
        seq = engine.create(kv_heads=1, head_dim=256, dtype=ml_dtypes.float8_e4m3fn)
        seq.append(rows, rows)
        assert np.array_equal(seq.read()[0], rows.astype(ml_dtypes.float8_e4m3fn).astype(np.float32))


@pytest.mark.parametrize(
    ("launched", "visible", "expected"),
    [
        ([0, 1], 1, 0),
        ([None, None], 4, 1),
        ([2, 3], 4, 3),  # the second half of a node
        ([0, 0], 4, 1),  # a variable left over from an outer launcher
        ([0, 4], 4, 1),  # Every fourth rank would share one GPU.
    ],
)
def test_the_gpu_of_the_second_rank_of_a_host(launched, visible, expected):
    assert resources.choose_gpu(1, launched, visible) == expected


def reaches(peers):
    return [[rank == other or str(other) in mine for other in range(len(peers))] for rank, mine in enumerate(peers)]


def test_eight_v100s_merge_in_two_rounds():
    cube_mesh = reaches(["1234", "0235", "0136", "0127", "0567", "1467", "2457", "3456"])
    assert plan_rounds(cube_mesh) == [[[0, 1, 2, 3], [4, 5, 6, 7]], [[0, 4], [1, 5], [2, 6], [3, 7]]]
    assert plan_rounds(reaches(["123", "023", "013", "012"])) == [[[0, 1, 2, 3]]]
    assert plan_rounds(reaches(["1", "0", "3", "2"])) is None


@pytest.mark.parametrize(
    ("everyones", "quota", "expected"),
    [
        ([[0]], None, 1),
        ([[0, 1], [2, 3]], None, 2),
        ([[*range(6)]] * 3, None, 2),
        ([[0]] * 4, None, 1),
        ([[*range(64)]], 4.0, 4),
    ],
)
def test_threads_fit_the_cores(everyones, quota, expected):
    assert resources.share_of_cores(everyones[0], everyones, quota) == expected


@pytest.mark.parametrize(
    ("cores", "policy", "spins"),
    [([[0], [1]], "", True), ([[0, 1]] * 2, "active", True), ([[0, 1]] * 3, "", False), ([[0], [1]], "PASSIVE", False)],
)
def test_ranks_spin_only_on_cores_of_their_own(monkeypatch, cores, policy, spins):
    monkeypatch.setattr(spinning.spin_seconds(), "value", 1.0)
    monkeypatch.setenv("OMP_WAIT_POLICY", policy)
    spinning.stop_spinning_if_crowded(cores)
    assert spinning.spin_seconds().value == spins


def test_sizes():
    assert [parse_size("size", text) for text in ("512MiB", "60GB", "1.5 kib", 7)] == [512 << 20, 60 * 10**9, 1536, 7]
    with refused(naming="512MiB or 60GB"):
        parse_size("size", "1G")
