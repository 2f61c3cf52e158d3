"""A step of reproducible sequences, in which no sum depends on the ranks, the threads or the batch."""

import abc
from collections.abc import Callable, Iterator

from ..cache.placement import stripes_of
from ..errors import InvalidRequest
from ..kernels import abi, folding
from ..kernels.folding import Fold
from .backend import Backend
from .step import NO_ENTRY, Step

SLICE_BYTES = 32 << 20  # This bounds the states of all stripes.


class StripedAttention(abc.ABC):
    """Each device supplies its attention and its merge."""

    def __init__(self, backend: Backend) -> None:
        self._store, self._ranks = backend.store, backend.mesh.shard_counts[0]

    @abc.abstractmethod
    def attend(self, step: Step, stripes: int) -> int:
        """Returns the address of the states [stripes, rows]."""

    @abc.abstractmethod
    def merge(self, fold: Fold) -> int:
        """Folds this rank's states and merges them with the other shards'. Returns the address of the result."""

    def fold_all(self, batch: Step, finish: Callable[[Fold, int], None]) -> None:
        """Calls `finish` with the last fold of some rows, and the first of those rows in the result."""
        first_row, width = 0, batch.layout.state_width
        everyones = tuple(stripes_of(place, self._ranks) for place in range(self._ranks))
        for step in self._slices(batch):
            held, all_rows = step.slot.shard.placement.held, range(step.tokens * step.heads)
            states, (own, top) = self.attend(step, len(held)), folding.plan(held, everyones)
            size = abi.STEP_STATE_BYTES // (4 * width * own.slots)
            for rows in (all_rows[start : start + size] for start in all_rows[::size]):
                fold = Fold(states, len(all_rows), rows, width, step.signature, own)
                if self._ranks > 1:
                    fold = Fold(self.merge(fold), len(rows), range(len(rows)), width, step.signature, top)
                finish(fold, first_row + rows.start)
            first_row += len(all_rows)

    def _slices(self, batch: Step) -> Iterator[Step]:
        most_tokens = max(SLICE_BYTES // (4 * abi.STRIPES * batch.heads * batch.layout.state_width), 1)
        for step in batch.by_slot():
            slot = step.slot
            if step.tokens <= most_tokens:
                yield step
                continue
            if slot.entry != NO_ENTRY:
                raise InvalidRequest(
                    f"a CUDA graph holds at most {most_tokens} query tokens of this reproducible sequence"
                )
            if slot.work.k and slot.work.v:
                self._store(slot.shard, slot.row, slot.length, slot.work.k, slot.work.v)
            yield from (part for _, part in step.slices(most_tokens * step.heads))
