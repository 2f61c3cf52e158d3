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
    sources: bytes  # This gives each leaf's index among the input states.
    targets: bytes  # This gives the slot that each leaf is merged into.
    slots: int

    @classmethod
    def of(cls, sources: dict[int, int], starts: tuple[int, ...] = (0,)) -> "Leaves":
        """`starts` are the slots' first leaves."""
        targets = (sum(start <= leaf for start in starts) - 1 for leaf in range(abi.STRIPES))
        return cls(bytes(sources.get(leaf, NONE) for leaf in range(abi.STRIPES)), bytes(targets), len(starts))


@functools.cache
def plan(held: range, everyones: tuple[range, ...]) -> tuple[Leaves, Leaves]:
    """Returns two folds: one of this rank's stripes into slots, and one of all slots into the result."""
    starts = tuple(start for stripes in everyones for start in _subtrees(stripes))
    own = Leaves.of({leaf: leaf - held.start for leaf in held}, starts)
    return own, Leaves.of({start: slot for slot, start in enumerate(starts)})


def _subtrees(stripes: range) -> list[int]:
    """Covers the stripes with the fewest whole subtrees, and returns the first leaf of each."""
    starts, start = [], stripes.start
    while start < stripes.stop:
        starts.append(start)
        start += min(start & -start or abi.STRIPES, 1 << (stripes.stop - start).bit_length() - 1)
    return starts


class Fold(NamedTuple):
    """`states` holds `state_rows` rows for each source, of which `rows` are folded."""

    states: int
    state_rows: int
    rows: range
    width: int
    signature: int
    leaves: Leaves

    def pack(self, folded: int) -> bytes:
        """Returns the `Fold` of abi.h that writes each slot's rows to the address `folded`."""
        sizes = self.state_rows, self.rows.start, len(self.rows), self.width, self.leaves.slots, self.signature
        return FOLD.pack(self.states, folded, *sizes, self.leaves.sources, self.leaves.targets)
