"""KV heads split over groups of ranks."""

import pytest
from layouts import exercise
from support import DEVICES, contents, filled, grow, refused, used_bytes

import treedecode


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("ranks", "groups", "per_node"), [(2, 2, 2), (4, 4, 1), (6, 2, 4)])
def test_results_are_exact_and_memory_is_shared_out(device, ranks, groups, per_node, rng):
    with treedecode.spawn(
        ranks, device=device, cache_size="64MiB", head_groups=groups, ranks_per_node=per_node
    ) as store:
        exercise(store, 1000)
        filled(store, rng, 3 * 1024, kv_heads=4, head_dim=128)
        assert used_bytes(store) == [(12 << 20) // ranks] * ranks
        with refused(naming="head_groups"):
            store.create(kv_heads=3, head_dim=8, dtype="float32")


def test_checkpoints_move_between_group_counts(tmp_path, rng):
    held = None
    for ranks, groups in [(4, 2), (3, 3), (2, 1), (6, 6), (1, 1)]:
        with treedecode.spawn(ranks, device="cpu", head_groups=groups, state_dir=tmp_path, restore=True) as store:
            seq = store.open("kept") if held else filled(store, rng, 500, kv_heads=6, dtype="int8", name="kept")
            assert held in (None, contents(seq))
            grow(seq, rng, 150)
            held = contents(seq)


def test_a_count_that_does_not_divide_the_ranks():
    for groups in (2, 0, "two"):
        with refused(naming="head_groups"):
            treedecode.Engine(device="cpu", head_groups=groups)
