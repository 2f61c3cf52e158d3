"""Plans a `Fold` of abi.h: merges along one fixed tree, whose leaves are the stripes of a reproducible sequence.

Merging with an empty state changes no bit. So a rank can fold each whole subtree that it holds into a slot of its own,
the ranks can exchange slots by an ordinary combine, and folding those gives what one rank alone would get.
"""

import functools
import struct
from typing import NamedTuple

from . import abi

FOLD = struct.Struct(abi.FOLD)
NONE = 255


class Leaves(NamedTuple):
    sources: bytes  # for each leaf, which of the given states it is
    targets: bytes  # and the slot that it goes into
    slots: int

    @classmethod
    def of(cls, sources: dict[int, int], starts: tuple[int, ...] = (0,)) -> "Leaves":
        """`starts` are the slots' first leaves."""
        targets = (sum(start <= leaf for start in starts) - 1 for leaf in range(abi.STRIPES))
        return cls(bytes(sources.get(leaf, NONE) for leaf in range(abi.STRIPES)), bytes(targets), len(starts))


ONE_STATE = Leaves.of({0: 0})


class Heads(NamedTuple):
    """The query heads that some states are of. Folded rows have all heads, and are empty for the others."""

    first: int
    own: int
    all: int


@functools.cache
def plan(held: range, everyones: tuple[range, ...]) -> tuple[Leaves, Leaves]:
    """How a rank folds its stripes into slots, and how all slots then fold into one."""
    starts = tuple(start for stripes in everyones for start in _subtrees(stripes))
    own = Leaves.of({leaf: leaf - held.start for leaf in held}, starts)
    return own, Leaves.of({start: slot for slot, start in enumerate(starts)})


def _subtrees(stripes: range) -> list[int]:
    """The first leaves of the fewest whole subtrees that make up the stripes."""
    starts, start = [], stripes.start
    while start < stripes.stop:
        starts.append(start)
        start += min(start & -start or abi.STRIPES, 1 << (stripes.stop - start).bit_length() - 1)
    return starts


def pack(
    states: int, state_rows: int, heads: Heads, leaves: Leaves, rows: range, width: int, signature: int, folded: int
) -> bytes:
    """`states` holds `state_rows` rows for each source. `folded` gets `rows`, counted with all heads, for each slot."""
    sizes = state_rows, rows.start, len(rows), width, *heads, leaves.slots, signature
    return FOLD.pack(states, folded, *sizes, leaves.sources, leaves.targets)
