"""The public face of a planned step."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from .. import checks
from ..api import slicing
from ..api.driver import Work, check_options, fits_one_step
from ..api.options import Options, parse_options
from ..api.sequence import Sequence
from ..api.tensors import as_tensor, empty_like
from ..errors import InvalidRequest

if TYPE_CHECKING:
    from .core import Core


class PlannedStep:
    """One step of a model for a batch of slots, which any sequences of one geometry can fill.

    Get one from `Engine.planned_step`. A CUDA graph of its `run` calls serves whichever sequences are planned later.
    """

    def __init__(self, core: "Core", like: Sequence, tokens: list[int], all_heads: bool = False) -> None:
        self._core, self._lock, self._geometry = core, like._lock, like._geometry
        with self._lock:
            self._plan = core.new_plan(like._number, tokens, all_heads)
        self._seqs: list[Sequence | None] = []  # Most plans are for the same ones as the last.
        self._numbers = self._numbers_of([])

    def heads(self, count: int) -> slice:
        """Returns which of `count` query or KV heads this rank passes to `run`. Without head groups that is all."""
        return self._plan.vacant.mesh.heads(count)

    @contextlib.contextmanager
    def plan(self, seqs: "list[Sequence | None] | list[Sequence]") -> Iterator[list[int]]:
        """Puts the sequences into the first slots, and gives each slot's length. None leaves a slot empty.

        Run every layer within the block, or replay a graph of that. The sequences grow when it ends without an error.
        """
        plan = self._plan
        if plan.is_open:
            raise InvalidRequest("this step has an open plan already: leave its `with` block first")
        try:
            with self._lock:
                if type(seqs) is not list or seqs != self._seqs:
                    self._numbers, self._seqs = self._numbers_of(seqs), list(seqs)
                self._core.open_plan(plan, self._numbers)
            yield list(plan.lengths)
            with self._lock:
                self._core.close_plan(plan, None)
        except BaseException as error:
            with self._lock:
                if plan.is_open and not self._core.lost:
                    self._core.close_plan(plan, error)
            raise

    def _numbers_of(self, seqs: Any) -> list[int | None]:
        slots = len(self._plan.tokens)
        if not isinstance(seqs, list | tuple) or len(seqs) > slots:
            raise InvalidRequest(f"seqs must be a list of at most {slots} sequences, not {checks.shown(seqs)}")
        given = [seq for seq in seqs if seq is not None]
        for seq in given:
            if not isinstance(seq, Sequence) or seq._driver is not self._core:
                raise InvalidRequest(f"a slot takes None or a sequence of this engine, not {checks.shown(seq)}")
            if seq._geometry is not self._geometry and seq._geometry != self._geometry:
                raise InvalidRequest(f"this step is for sequences of {self._geometry}, not {seq._geometry}")
        if len({seq._number for seq in given}) < len(given):
            raise InvalidRequest("a plan holds the same sequence twice: give its slot more tokens instead")
        return [seq and seq._number for seq in seqs] + [None] * (slots - len(seqs))

    def run(self, q: Any, k: Any, v: Any, layer: int = 0, **options: Any) -> Any:
        """`decode` for one layer of all slots. The arrays and the result are [tokens, this rank's heads, dim], with
        the slots' tokens end to end. The rows of an empty slot come out as zeros."""
        return self._run(*self._checked(q, k, v, layer, options))

    def _bind(self, q: Any, k: Any, v: Any, layer: int, options: dict[str, Any]) -> Callable[[], Any]:
        """Checks the arrays once, and returns a `run` for whatever they hold then. They must keep their memory."""
        return functools.partial(self._run, *self._checked(q, k, v, layer, options))

    def _checked(self, q: Any, k: Any, v: Any, layer: int, options: dict[str, Any]) -> tuple[list[Work], Options, bool]:
        layer, starts = self._geometry.check_layer(layer), self._plan.starts
        shape, parsed = self._plan.shapes[layer], parse_options(options, len(starts) - 1)
        whole = Work(0, layer, as_tensor("q", q), as_tensor("k", k), shape.values(k, v))
        whole.check(shape)
        if not whole.q.shape[0] == whole.new_tokens == starts[-1]:
            raise InvalidRequest(
                f"this step takes {starts[-1]} tokens: q has {whole.q.shape[0]}, and k {whole.new_tokens}"
            )
        works = [whole.part(slot, starts[slot], starts[slot + 1]) for slot in range(len(starts) - 1)]
        check_options(works, parsed)
        return works, parsed, fits_one_step(works, shape, parsed)

    def _run(self, works: list[Work], parsed: Options, is_one_step: bool) -> Any:
        layer = works[0].layer
        with self._lock:
            self._plan.ran_eagerly = True
            self._plan.layers_run.discard(layer)  # A call that fails may have overwritten its tokens.
            if is_one_step:
                out, lse = self._core.run_layer(self._plan, works, parsed)
            else:
                out, lse = self._run_in_slices(works, parsed)
            if not self._core.backend.capturing:
                self._plan.layers_run.add(layer)
        return (out, lse) if parsed.return_lse else out

    def _run_in_slices(self, works: list[Work], options: Options) -> tuple[Any, Any]:
        shape, starts = self._plan.shapes[works[0].layer], self._plan.starts
        for work in works:
            for start in range(0, work.new_tokens, shape.chunk_tokens):
                self._core.store_planned(self._plan, work, start, start + shape.chunk_tokens)
        results = slicing.attend_each(_StoredSlots(self), shape, works, options)
        if len(works) == 1:
            return results[0]
        like, rows = works[0].q.like, (starts[-1], works[0].q.shape[1])
        out, lse = empty_like(like, (*rows, shape.value_dim)), empty_like(like, rows, float32=True)
        for slot, (slot_out, slot_lse) in enumerate(results):
            out[starts[slot] : starts[slot + 1]] = slot_out
            if options.return_lse:
                lse[starts[slot] : starts[slot + 1]] = slot_lse
        return out, lse


class _StoredSlots:
    """Attends for slots whose new tokens have been stored."""

    def __init__(self, step: PlannedStep) -> None:
        self._core, self._plan = step._core, step._plan

    def takes_whole(self, work: Work, options: Options) -> bool:
        return self._core.layout_takes_whole(work, self._plan.shapes[work.layer].layout, options)

    def step(self, works: list[Work], options: Options) -> tuple[Any, Any]:
        return self._core.run_layer(self._plan, works, options)
