"""A step of reproducible sequences, in which no sum depends on the ranks, the threads or the batch."""

import abc
import functools
from collections.abc import Callable

from ..api.driver import Work
from ..api.options import Options
from ..cache.placement import stripes_of
from ..errors import InvalidRequest
from ..kernels import abi, folding
from ..kernels.folding import Heads
from .backend import Backend, Placed

SLICE_BYTES = 32 << 20  # of the states of all stripes
FoldTo = Callable[[int], bytes]  # gives the `Fold` of abi.h that writes to an address
Finish = Callable[[FoldTo, int, int], None]  # also takes the first row of the result that it is for, and its rows


class StripedStep(abc.ABC):
    """Each device supplies its attention and its combine."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @abc.abstractmethod
    def attend(self, placed: Placed, options: Options, signature: int) -> int:
        """The address of the states [this rank's stripes, rows]."""

    @abc.abstractmethod
    def combine(self, fold_to: FoldTo, rows: int, width: int) -> int:
        """Folds into this rank's part of the tree, and returns the address of all ranks' merged rows."""

    def run(self, batch: list[Placed], options: Options, signature: int, finish: Finish) -> None:
        first_row = 0
        for index, placed in enumerate(batch):
            for piece, cut in self._slices(placed, options.only(index)):
                first_row += self._fold(piece, self.attend(piece, cut, signature), signature, finish, first_row)

    def _slices(self, placed: Placed, options: Options) -> list[tuple[Placed, Options]]:
        work, shard, length, live = placed
        (tokens, heads, _), groups = work.q.shape, self.backend.seat.head_groups
        size = max(SLICE_BYTES // (4 * abi.STRIPES * heads * groups * shard.layout.state_width), 1)
        if tokens <= size:
            return [(placed, options)]
        if live:
            raise InvalidRequest(f"a CUDA graph holds at most {size} query tokens of this reproducible sequence")
        if work.k and work.v:
            self.backend.store(shard, length, work.k, work.v)
            length += work.k.shape[0]
        slices = []
        for part in (range(tokens)[start : start + size] for start in range(0, tokens, size)):
            later = (work.later or 0) + tokens - part.stop
            piece = Work(work.sequence, work.layer, work.q.tokens(part.start, part.stop), later=later)
            sights = tuple(sight.tokens(part.start, part.stop) for sight in options.sights)
            slices.append(((piece, shard, length, 0), options._replace(sights=sights)))
        return slices

    def _fold(self, placed: Placed, states: int, signature: int, finish: Finish, first_row: int) -> int:
        """Returns the number of rows finished."""
        (tokens, own_heads, _), shard, seat = placed[0].q.shape, placed[1], self.backend.seat
        heads, width, ranks = self.backend.heads(own_heads), shard.layout.state_width, seat.group_sizes[0]
        own, top = folding.plan(shard.placement.held, tuple(stripes_of(turn, ranks) for turn in range(ranks)))
        all_rows, size = range(tokens * heads.all), abi.STEP_STATE_BYTES // (4 * width * own.slots)
        for rows in (all_rows[start : start + size] for start in all_rows[::size]):
            fold = functools.partial(folding.pack, states, tokens * own_heads, heads, own, rows, width, signature)
            if self.backend.tree.size > 1:
                merged, count = self.combine(fold, own.slots * len(rows), width), len(rows)
                fold = functools.partial(
                    folding.pack, merged, count, Heads(0, 1, 1), top, range(count), width, signature
                )
            finish(fold, first_row + rows.start, len(rows))
        return len(all_rows)
