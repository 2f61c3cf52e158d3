"""Attention for a whole model step: planned once, then run for each layer with only this rank's heads."""

import weakref
from typing import Any

from ...api.driver import Work
from ...api.options import Options
from ...cache.record import Record
from ...errors import Error, InvalidRequest
from ...signals import deferred
from ..captured import ENTRY
from ..plan import Plan
from ..preconditions import check_capturable, check_kept, check_keys, claims_for
from ..rank import Rank, operation
from ..step import Slot, Step, keep_own_heads, signature_of


class Plans(Rank):
    """Here a `Work` names its slot in place of a sequence."""

    @operation
    def new_plan(self, like: int, tokens: list[int], all_heads: bool) -> Plan:
        record = self.catalog.get(like)
        vacant = self.catalog.new_record(record.geometry, None, "", 0, record.mesh)
        return Plan(vacant, tokens, all_heads and record.mesh.head_groups > 1 and not record.own_heads)

    @operation
    def open_plan(self, plan: Plan, sequences: list[int | None]) -> None:
        """Checks the sequences, admits their new tokens in all layers, and tells the graphs where those go."""
        self.enter("plan", plan.captured_array)
        if outdated := plan.vacate_outdated(sequences):
            self._fill_slots(plan, {slot: sequences[slot] for slot in outdated})
        plan.open()

    def _fill_slots(self, plan: Plan, sequences: dict[int, int | None]) -> None:
        given, claims = {slot: sequence for slot, sequence in sequences.items() if sequence is not None}, []
        records = dict(zip(given, self.records(given.values()), strict=True))
        for slot, record in records.items():
            if record.mesh is not plan.vacant.mesh:
                raise InvalidRequest("the sequences of a planned step must be laid out alike, and one is a cut model's")
            _align_layers(record)
            for layer, window in plan.captured_windows.items():  # A replay that fails could not say so in time.
                check_kept("attend to", max((shard := record.by_layer[layer]).length - window + 1, 0), shard)
            claims += [claim for shard in record.shards for claim in claims_for(shard, plan.tokens[slot], None)]
        if claims:
            self.admission.admit_generously(claims)
        for slot, sequence in sequences.items():
            record = records.get(slot, plan.vacant)
            plan.fill(slot, sequence, record, lasts=record not in self.captured.entries and not self.mesh.has_spares)

    @operation
    def run_layer(self, plan: Plan, works: list[Work], options: Options) -> tuple[Any, Any]:
        backend, layer = self.backend, works[0].layer
        backend.enter(works[0].q)
        slots = self._captured_slots(plan, works, options) if backend.capturing else _open_slots(plan, works, options)
        for slot in slots:
            slot.work = backend.arrays.take(slot.work, plan.geometry.dtype)
        if options.has_arrays:
            options = options.with_arrays(backend.arrays.take_option)
        if plan.gathers_heads:
            options = keep_own_heads(slots, options)
        signature = signature_of(options, (layer, 0 if backend.capturing else plan.signature, *works[0].q.shape))
        step = Step(slots, options, signature, plan.gathers_heads)
        step.planned_hints = plan.captures_sharing if backend.capturing else None
        result = backend.run(step)
        if backend.capturing:
            plan.layers_captured.add(layer)
            if plan.geometry.retain and options.window:
                plan.captured_windows[layer] = max(options.window, plan.captured_windows.get(layer, 0))
            plan.captured_array = works[0].q
        return result

    def _captured_slots(self, plan: Plan, works: list[Work], options: Options) -> list[Slot]:
        if plan.is_open:
            raise InvalidRequest("capture run() outside of plan(), and then replay the graph inside it")
        layer, vacant = works[0].layer, plan.vacant
        check_capturable(works, plan.geometry, plan.shapes[layer], options)
        if plan.geometry.reproducible and vacant.mesh.shard_counts[0] > 1:
            raise InvalidRequest(
                "a planned step of reproducible sequences can be captured only with one rank a head group"
            )
        if not plan.entries:
            plan.entries = self.backend.new_entries(len(works) * len(vacant.shards))
            weakref.finalize(plan, plan.entries.release)
        shard, row, stride = vacant.by_layer[layer], vacant.rows[layer], len(vacant.shards) * ENTRY.size
        first, owner = plan.entries.address + vacant.shards.index(shard) * ENTRY.size, plan.entries.owner
        return [Slot(work, shard, row, 0, (first + work.sequence * stride, row, owner)) for work in works]

    @operation
    def store_planned(self, plan: Plan, work: Work, start: int, stop: int) -> None:
        """Stores some of a slot's new tokens, for a call that is too large for one step."""
        self.enter("a call this large", work.q)
        assert work.k
        assert work.v
        slot, arrays, dtype = _open_slots(plan, [work], None)[0], self.backend.arrays, plan.geometry.dtype
        k, v = (arrays.take_tokens(what, x.tokens(start, stop), dtype) for what, x in (("k", work.k), ("v", work.v)))
        if plan.gathers_heads:
            k, v = (x.heads(plan.vacant.mesh.heads(x.shape[1])) for x in (k, v))
        if plan.records[work.sequence] is not plan.vacant:
            self.backend.store(slot.shard, slot.row, slot.length + start, k, v)

    @operation
    def close_plan(self, plan: Plan, error: BaseException | None) -> None:
        """`error` is what ended the `with` block early."""
        self.backend.enter(plan.captured_array)
        missing = plan.close()
        if plan.entries:
            self.backend.serve_replays()
        if self.captured.entries:
            self.captured.pulled += [record for record in plan.records if record in self.captured.entries]
        if error is None and missing is None:
            plan.commit()
            return
        plan.abandon()
        if error is None:
            raise InvalidRequest(f"layer {missing} was not run, so the planned step has added no tokens")
        if plan.vacant.mesh.head_groups > 1 and not isinstance(error, Error):
            raise error  # This loses the engine. The other head groups may have gone on, and no merge would show it.


def _align_layers(record: Record) -> None:
    """Leaves one shard for each group of alike layers."""
    groups = len(record.geometry.alike_layers)
    if len(record.shards) > groups:
        with deferred():
            record.join()
    if len(record.shards) > 1 and len(lengths := {shard.length for shard in record.shards}) > 1:
        raise InvalidRequest(
            f"a planned step needs layers of one length, and a sequence has {min(lengths)} tokens in some and "
            f"{max(lengths)} in others: truncate it, or finish those layers"
        )


def _open_slots(plan: Plan, works: list[Work], options: Options | None) -> list[Slot]:
    if not plan.is_open:
        raise InvalidRequest("run() must be called within `with step.plan(sequences)`, or in the capture of a graph")
    slots = []
    for index, work in enumerate(works):
        record, length = plan.records[work.sequence], plan.lengths[work.sequence]
        shard, stop = record.by_layer[work.layer], length + plan.tokens[work.sequence]
        if record is plan.vacant:
            slots.append(Slot(work.queries_only(work.q), shard, 0, 0))
            continue
        if options and (options.maskings or shard.kept_from):
            check_keys(work, options, index, shard, stop)
        slots.append(Slot(work, shard, record.rows[work.layer], length if work.later is None else stop))
    return slots
