"""A mark keeps what a sequence needs to go back to a length: the tokens that `retain` drops later, and a state.

Forks and snapshots have the marks within their length. Only the transformers package uses them.
"""

from typing import NamedTuple

from .geometry import Geometry
from .sequence import Sequence

MOST_MARKS = 64


class Point(NamedTuple):
    """Describes a mark, or the end of a sequence."""

    length: int
    reach: int  # Its layers hold at least their `retain` tokens before any position from here to `length`.


def reach_of(geometry: Geometry, kept_from: list[int]) -> int:
    layers = zip(kept_from, geometry.retain or (), strict=False)
    return max((first + count for first, count in layers if first and count), default=0)


def mark(seq: Sequence, state: Sequence | None) -> None:
    """Marks the current length, with a fork of `state`."""
    with seq._lock:
        seq._driver.mark([each._number for each in (seq, state) if each])


def unmark(seq: Sequence, length: int) -> None:
    with seq._lock:
        seq._driver.unmark(seq._number, length)


def points(seq: Sequence) -> list[Point]:
    """Returns the marks in order, and then the sequence's own end."""
    with seq._lock:
        return [Point(*fields) for fields in seq._driver.marks(seq._number)]


def marked_state(seq: Sequence, length: int) -> Sequence:
    """Returns a fork, which the caller frees."""
    with seq._lock:
        return Sequence(seq._driver, seq._lock, seq._driver.marked_state(seq._number, length), None)
