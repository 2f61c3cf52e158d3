"""Attention for a single layer, which is planned and run in one call. Every rank passes and gets all heads."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...api.driver import Work, check_range
from ...api.options import DEFAULTS, Options
from ...api.tensors import HostTensor, Tensor
from ...api.weights import largest
from ...cache.admission import Claim
from ...cache.placement import NEVER
from ...cache.record import Record
from ...errors import InvalidRequest
from ...kernels.layout import Layout
from ..preconditions import check_capturable, check_keys, check_not_torn, check_reserved, claims_for
from ..rank import Rank, operation
from ..step import Slot, Step, keep_own_heads, signature_of

_sequence_of = operator.attrgetter("sequence")


class Attention(Rank):
    @operation
    def step(self, works: list[Work], options: Options) -> tuple[Any, Any]:
        self.backend.enter(works[0].q)
        records = self.records(map(_sequence_of, works))
        step = self._plan(works, records, options)
        result = self.backend.run(step)
        if works[0].k and not self.backend.capturing:
            try:
                self._commit(step, records)
            except BaseException:  # After Ctrl-C the whole batch still grows. Deferring signals would cost every step.
                self._commit(step, records)
                raise
        return result

    def _plan(self, works: list[Work], records: list[Record], options: Options) -> Step:
        arrays, capturing = self.backend.arrays, self.backend.capturing
        slots: list[Slot] = []
        claims: list[Claim] = []
        call: tuple[int, ...] = ()
        for index, work in enumerate(works):
            record, new_tokens = records[index], work.k.shape[0] if work.k else 0
            shard = (record.split() if new_tokens and not capturing else record.by_layer)[work.layer]
            length = shard.length if work.later is None else shard.length + shard.filled
            if index and (record.mesh, record.own_heads) != (records[0].mesh, records[0].own_heads):
                raise InvalidRequest("the sequences of a batch must be laid out alike, and one is a cut model's")
            if record.torn_at and new_tokens:
                check_not_torn(record, shard, work.at)
            if work.at is not None or length + new_tokens > shard.writable:
                claims += claims_for(shard, new_tokens, work.at)
            if work.q.shape[0] > new_tokens or work.later or options.maskings or shard.kept_from:
                check_keys(work, options, index, shard, length + new_tokens)
            slots.append(Slot(arrays.take(work, shard.layout.dtype), shard, record.rows[work.layer], length))
            if capturing:
                if self.topology.nodes > 1:
                    raise InvalidRequest("with ranks on several nodes, only a planned step can be part of a CUDA graph")
                check_capturable([work], record.geometry, record.visible.shapes[work.layer], options)
                check_reserved(work, shard)
                slots[-1].entry = self.captured.entry(record, work.layer)
            call += work.sequence, work.layer, length, new_tokens, *work.q.shape
        if options is not DEFAULTS and options.has_arrays:
            options = options.with_arrays(arrays.take_option)
        if claims:
            self.admission.admit(claims)
        if gathers_heads := record.mesh.head_groups > 1 and not record.own_heads:
            options = keep_own_heads(slots, options)
        return Step(slots, options, signature_of(options, call), gathers_heads)

    def _commit(self, step: Step, records: list[Record]) -> None:
        for index, slot in enumerate(step.slots):
            if new_tokens := slot.work.new_tokens:
                slot.shard.length = slot.length + new_tokens
                if records[index].geometry.retain:
                    records[index].drop_old_tokens(slot.shard, self.may_checkpoint)

    def takes_whole(self, work: Work, options: Options) -> bool:
        record = self.catalog.records.get(work.sequence)
        return record is not None and self.layout_takes_whole(work, record.visible.shapes[work.layer].layout, options)

    def layout_takes_whole(self, work: Work, layout: Layout, options: Options) -> bool:
        return not (layout.striped or self.mesh.has_spares) and self.backend.takes_whole(work, layout, options)

    def steps_alone(self, works: list[Work]) -> bool:
        """Whether a service's only main rank can take this step without a word from the spare ones."""
        if self.backend.topology.size > 1:
            return False
        for work in works:
            if not (record := self.catalog.records.get(work.sequence)):
                return False
            shard = record.by_layer[work.layer]
            if shard.placement.spill_page < NEVER or shard.length + shard.filled + work.new_tokens > shard.writable:
                return False
        return True

    @operation
    def weights(
        self, work: Work, options: Options, lse: Tensor, start: int, stop: int, top: int | None
    ) -> tuple[np.ndarray, ...]:
        step, record = self._plan_weights(work, options, start, stop), self.catalog.get(work.sequence)
        heads = record.own_part(lse.shape[1])
        own_lse = np.ascontiguousarray(lse.to_host()[:, heads])
        hidden = 0 if top is None else -1  # A masked key must come after every key that is seen.
        found = self.backend.weights(step, HostTensor(own_lse, own_lse), start, stop, hidden)
        if step.gathers_heads:
            found = np.pad(found, [(0, 0), (heads.start, lse.shape[1] - heads.stop), (0, 0)])
        self.holders(record).join_disjoint(found)
        if top is None:
            return (found,)
        return largest(found, np.broadcast_to(np.arange(start, stop, dtype=np.int32), found.shape), top)

    @operation
    def weights_writer(self, work: Work, options: Options) -> Callable[[Tensor, Tensor], None] | None:
        self.enter("weights", work.q)
        layout = self.catalog.get(work.sequence).geometry.shapes[work.layer].layout
        if self.topology.size == 1 and not layout.striped and self.backend.writes_weights(work, layout, options):
            return functools.partial(self._write_weights, work, options)
        return None

    @operation
    def _write_weights(self, work: Work, options: Options, lse: Tensor, out: Tensor) -> None:
        self.backend.write_weights(self._plan_weights(work, options, 0, out.shape[2]), lse, out)

    def _plan_weights(self, work: Work, options: Options, start: int, stop: int) -> Step:
        self.enter("weights", work.q)
        record = self.record(work.sequence)
        check_range(start, stop, work.layer, record.by_layer[work.layer].length)
        return self._plan([work], [record], options)
