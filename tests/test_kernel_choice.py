"""Which kernels a GPU takes for a step, and the hints by which they find shared pages. Neither needs a GPU."""

import itertools

import numpy as np
import pytest

from treedecode.cache.sharing import LEVEL_PAGES, Prefix, sharing_hints
from treedecode.kernels.abi import SHARED_LEVELS, STEP_SEQUENCES
from treedecode.kernels.cuda.choice import Path, choose_path
from treedecode.kernels.cuda.variants import Gpu
from treedecode.kernels.layout import Layout

V100, A100, H100 = Gpu(70, 80, 96 << 10), Gpu(80, 108, 163 << 10), Gpu(90, 132, 227 << 10)
PLAIN, LATENT = Layout("bfloat16", 8, 128, 128), Layout("bfloat16", 1, 576, 512, values_in_keys=True)


@pytest.mark.parametrize(
    ("gpu", "layout", "head_rows", "shares_pages", "expected"),
    [
        (H100, PLAIN, (16,), False, Path.DECODE),
        (H100, PLAIN, (17,), False, Path.PREFILL),
        (H100, PLAIN, (4, 16), False, Path.DECODE),
        (H100, PLAIN, (4, 4), True, Path.RUNS),
        (A100, PLAIN, (4, 400), False, Path.RUNS),
        (V100, PLAIN, (4, 400), True, Path.DECODE),
        (H100, LATENT, (8,), False, Path.DECODE),
        (H100, LATENT, (16,), False, Path.PREFILL),
        (A100, LATENT, (128,), False, Path.DECODE),
        (H100, Layout("int8", 1, 576, 512, values_in_keys=True), (16,), False, Path.DECODE),
        (H100, Layout("float32", 8, 128, 128), (400,), False, Path.DECODE),
        (H100, Layout("bfloat16", 8, 128, 128, striped=True), (400,), False, Path.STRIPED),
    ],
)
def test_the_path_of_a_step(gpu, layout, head_rows, shares_pages, expected):
    assert choose_path({gpu}, False, layout, head_rows, shares_pages) is expected
    assert choose_path({gpu}, True, layout, head_rows, shares_pages) in (Path.DECODE, Path.STRIPED)


def test_ranks_with_unlike_gpus_take_the_path_that_all_have():
    assert choose_path({H100, A100}, False, LATENT, (128,), False) is Path.DECODE
    assert choose_path({H100, A100}, False, PLAIN, (128,), False) is Path.PREFILL


class Forks:
    """Makes the page tables of sequences and their forks. A page of PLAIN takes four blocks."""

    def __init__(self):
        self._blocks = itertools.count(1)

    def grown(self, parent, kept, added):
        new = np.fromiter(self._blocks, np.int32, 4 * added)
        return Prefix(np.concatenate([parent.blocks[: 4 * kept], new]) if parent else new, kept + added)


def found(prefixes):
    """Returns the sequences in the hints' order, and the pages that each shares with the one before."""
    common, places = zip(*(divmod(hint, STEP_SEQUENCES) for hint in sharing_hints(prefixes, PLAIN)), strict=True)
    order = np.argsort(places)
    assert sorted(places) == list(range(len(prefixes)))
    return order, np.array(common)[order]


def test_prefixes_at_several_levels_are_found_in_any_order(rng):
    forks = Forks()
    system = forks.grown(None, 0, 10)
    first, second = forks.grown(system, 10, 90), forks.grown(system, 10, 40)
    prefixes = [forks.grown(first, 100, 2), second, forks.grown(None, 0, 70), first, forks.grown(second, 50, 9)]
    shuffled = rng.permutation(5)
    order, common = found([prefixes[index] for index in shuffled])
    places = np.argsort(shuffled[order])

    def shared(a, b):
        return common[min(places[[a, b]]) + 1 : max(places[[a, b]]) + 1].min()

    assert [shared(0, 3), shared(1, 4), shared(0, 1), shared(2, 3)] == [100, 50, 10, 0]


def test_a_long_chain_of_forks_is_cut_to_a_few_levels():
    forks = Forks()
    document = forks.grown(None, 0, 1000)
    _, common = found([forks.grown(document, 100 + LEVEL_PAGES * index, 1) for index in range(50)])
    assert set(common) == {0, *range(100, 100 + LEVEL_PAGES * SHARED_LEVELS, LEVEL_PAGES)}


def test_a_short_prefix_is_not_worth_two_more_kernels():
    forks = Forks()
    system = forks.grown(None, 0, 8)
    assert sharing_hints([system, forks.grown(system, 8, 500)], PLAIN) is None
