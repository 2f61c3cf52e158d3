"""Chooses where a sequence keeps marks, and finds how far back it must go to drop its last tokens.

Keys and values can be cut anywhere. A recurrent state and a window that has moved on cannot, so they need a mark.
"""

from ..api import marks
from ..api.geometry import Geometry
from ..api.marks import MOST_MARKS, Point
from ..api.sequence import Sequence
from ..api.store import Store
from ..cache.footprint import MARK_SPACING, mark_bytes, mark_interval
from .states import States
from .traits import Traits

EXTRA_MARKS = 4  # Beyond one for each interval, a sequence has so many for the ends and forks of its prompts.
QUESTION_TOKENS = 1024  # A long prompt is marked this far before its end, where the next may differ.
FEWEST_SPARED = 16


class Resuming:
    """`geometry` has all heads."""

    def __init__(self, traits: Traits, store: Store, geometry: Geometry) -> None:
        self._traits, self._is_hybrid, numbers = traits, bool(traits.recurrence), sum(traits.recurrence.sizes)
        self.states = States(traits.recurrence, store, [shape.kv_heads for shape in geometry.shapes])
        self.uses_marks = self._is_hybrid or bool(geometry.retain)
        self.mark_bytes, self._interval = mark_bytes(geometry, numbers), mark_interval(geometry, numbers)
        self._worthwhile = min(max(self._interval // (8 * MARK_SPACING), FEWEST_SPARED), QUESTION_TOKENS // 4)

    def nearest(self, seq: Sequence, length: int) -> int:
        """Returns the most tokens, up to `length`, from which a fork of the sequence can go on."""
        if not (self.uses_marks or self._traits.rope_switch):
            return length
        return self.nearest_among(marks.points(seq), seq.retain, length)

    def nearest_among(self, points: list[Point], retain: tuple[int | None, ...] | None, length: int) -> int:
        *marked, end = points
        length = min(length, end.length)
        found = max((point.length for point in marked if point.length <= length), default=0)
        if not self._is_hybrid:
            # Layers that retain more than their window still hold that window for so many tokens before their reach.
            layers = ((retain and retain[layer], window) for layer, window in self._traits.reads)
            slack = min((kept - window for kept, window in layers if kept and window), default=0)
            if next(point for point in points if point.length >= length).reach - slack <= length:
                found = length
        return 0 if self._traits.crosses_switch(found, end.length) else found

    def nearest_in_place(self, seq: Sequence, length: int) -> int:
        """The sequence itself can also go on from its end."""
        return length if self.states.has(seq) and seq.length() == length else self.nearest(seq, length)

    def truncate(self, seq: Sequence, length: int) -> None:
        """`length` must come from `nearest_in_place`."""
        if self._is_hybrid and seq.length() != length:
            self.states.forget(seq)
        seq.truncate(length)

    def fork(self, seq: Sequence) -> Sequence:
        fork = seq.fork()
        self.states.copy(seq, fork)
        return fork

    def stops(self, cached: int, matched: int, total: int) -> set[int]:
        """Returns where to mark a prefill of `total` tokens, of which `matched` were known and `cached` are kept."""
        if not self.uses_marks:
            return set()
        wanted, margin = {total}, min((total - matched) // 4, QUESTION_TOKENS)
        if self._is_hybrid and margin >= self._worthwhile:
            wanted.add(total - margin)
        if matched - cached >= self._worthwhile or cached == matched:
            wanted.add(matched)
        return wanted - {0}

    def chunk_end(self, start: int, wanted: int, total: int, stops: set[int]) -> int:
        """A long text's first chunk passes the switch of its RoPE, so that the model rotates it as a long one."""
        stop = min(wanted, total, *(stop for stop in stops if stop > start))
        return max(stop, (self._traits.rope_switch or 0) + 1) if self._traits.crosses_switch(start, total) else stop

    def is_due(self, seq: Sequence, is_stop: bool) -> bool:
        """Whether the sequence's end should get a mark."""
        if not self.uses_marks:
            return False
        *marked, end = marks.points(seq)
        return end.length - (marked[-1].length if marked else 0) >= (1 if is_stop else self._interval)

    def mark(self, seq: Sequence) -> None:
        """Marks the sequence's end. If that exceeds the budget, the mark that spares the fewest tokens goes."""
        *lengths, end = (point.length for point in marks.points(seq))
        if len(lengths) >= min(EXTRA_MARKS + end // self._interval, MOST_MARKS):
            gaps = {length: length - before for before, length in zip([0, *lengths], lengths, strict=False)}
            marks.unmark(seq, min(gaps, key=gaps.__getitem__))
        self.states.mark(seq) if self._is_hybrid else marks.mark(seq, None)

    def unmark_all(self, seq: Sequence) -> bool:
        """Keeps only what the sequence needs to go on. Returns whether there was anything else."""
        *marked, end = marks.points(seq) if self.uses_marks else [Point(0, 0)]
        spare = [point.length for point in marked if point.length < end.length or self.states.has(seq)]
        for length in spare:
            marks.unmark(seq, length)
        return bool(spare)
