"""Finds the pages that the sequences of a batch share on this rank, as hints for a GPU's kernels.

The sequences are ordered so that those with a common prefix are neighbours. A hint is a sequence's place in that order,
plus STEP_SEQUENCES times the pages that it shares with the one before it. The kernels check a hint before they use it.
"""

import itertools
from typing import NamedTuple

import numpy as np

from ..kernels.abi import PAGE_TOKENS, SHARED_LEVELS, STEP_SEQUENCES
from ..kernels.layout import Layout
from .shard import Shard

LEVEL_PAGES = 4  # A nested prefix is read apart only if it adds so many.
LEAST_SAVED_BYTES = 8 << 20  # Reading less again takes no longer than starting two more kernels.


class Prefix(NamedTuple):
    """The whole pages of a layer that all of a step's queries see."""

    blocks: np.ndarray
    pages: int

    @classmethod
    def of(cls, shard: Shard, row: int, length: int) -> "Prefix":
        pages = 0 if shard.kept_from else shard.placement.local_tokens(max(length, 0)) // PAGE_TOKENS
        return cls(shard.blocks.values[row, : shard.layout.blocks_for(pages)], pages)


def may_share(shards: list[Shard], rows: list[int]) -> bool:
    """A quick test that rules most batches out."""
    firsts = [shard.blocks.values.item(row, 0) for shard, row in zip(shards, rows, strict=True) if shard.blocks.size]
    return len(set(firsts)) < len(firsts)


def sharing_hints(prefixes: list[Prefix], layout: Layout) -> list[int] | None:
    """Returns None if too little is shared to gain from."""
    order = sorted(range(len(prefixes)), key=lambda index: prefixes[index].blocks.tobytes())
    common = [_common_pages(prefixes[a], prefixes[b], layout) for a, b in itertools.pairwise(order)]
    common = [0, *_in_levels(common, 0, SHARED_LEVELS)]
    if sum(common) * layout.page_tiles * layout.tile_bytes < LEAST_SAVED_BYTES:
        return None
    hints = [0] * len(order)
    for place, index in enumerate(order):
        hints[index] = place + STEP_SEQUENCES * min(common[place], (1 << 31) // STEP_SEQUENCES - 1)
    return hints


def _common_pages(a: Prefix, b: Prefix, layout: Layout) -> int:
    count = min(len(a.blocks), len(b.blocks))
    if not count or a.blocks[0] != b.blocks[0]:
        return 0
    blocks = int((a.blocks[:count] != b.blocks[:count]).argmax()) or count
    return min(blocks * layout.block_tiles // layout.page_tiles, a.pages, b.pages)


def _in_levels(common: list[int], floor: int, levels: int) -> list[int]:
    """Lowers the counts, which are `floor` or more, until they describe at most so many levels above that."""
    result: list[int] = []
    for is_deeper, group in itertools.groupby(common, lambda pages: levels > 0 and pages >= floor + LEVEL_PAGES):
        counts = list(group)
        result += _in_levels(counts, min(counts), levels - 1) if is_deeper else [floor] * len(counts)
    return result
