"""Decides which pages a save must write, and which it can leave in the files that hold them already."""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..cache.lineage import Prefixes
from ..cache.record import Record
from ..cache.shard import Shard
from ..kernels.abi import PAGE_TOKENS
from .manifest import Entry, Layer, MarkEntry, Run, loading_order, with_marked
from .transfer import Tick

FEW_RUNS = 16


class Piece(NamedTuple):
    """A layer's pages from `start` up to the next piece. `run` is None if they have yet to be written."""

    start: int
    run: Run | None = None


class Write(NamedTuple):
    shard: Shard
    run: Run


def plan_save(records: list[Record], stem: str, on_disk: Prefixes[Layer], intact: set[str], tick: Tick) -> "SavePlan":
    """`intact` names the parts on the disk that are undamaged and may be reused."""
    plan = SavePlan(records, stem, on_disk, lambda run: run.files() <= intact, tick)
    if wasteful := plan.mostly_unused_runs():
        plan = SavePlan(records, stem, on_disk, lambda run: run.stem not in wasteful and run.files() <= intact, tick)
    return plan


def _describe(records: list[Record]) -> tuple[list[Entry], list[Record]]:
    """Returns their entries, and the records that their marks hold, in the order of `with_marked`."""
    marks = dict.fromkeys(mark for record in records for mark in record.marks)
    described = {
        mark: MarkEntry(number, mark.length, *(Entry.of(x) if x else None for x in (mark.windows, mark.state)))
        for number, mark in enumerate(marks)
    }
    entries = [Entry.of(record) for record in records]
    for entry, record in zip(entries, records, strict=True):
        entry.marks = [described[mark] for mark in record.marks]
    return entries, [held for mark in marks for held in mark.records]


class SavePlan:
    """The new manifest's entries and the runs to write. Every rank computes the same plan."""

    def __init__(
        self, records: list[Record], stem: str, on_disk: Prefixes[Layer], reusable: Callable[[Run], bool], tick: Tick
    ) -> None:
        self._stem, self._on_disk, self._reusable = stem, on_disk, reusable
        self.entries, marked = _describe(records)
        records, entries = records + marked, with_marked(self.entries)
        self.writes: list[Write] = []
        self.layers: Prefixes[Layer] = Prefixes()
        holders: Prefixes[int] = Prefixes()
        for index, number in loading_order(entries):
            tick()
            shard, layer = records[index].by_layer[number], entries[index].layers[number]
            tokens, holder = holders.longest(shard.branches[0], shard.length)
            is_listed = index < len(self.entries)  # What a mark holds has no index by which it could share.
            if is_listed and holder is not None and tokens > layer.kept_from:
                layer.shares = holder, tokens
            for piece, following in itertools.pairwise([*self._pieces(shard, layer), Piece(layer.pages.stop)]):
                layer.runs += [piece.run] if piece.run else self._new_runs(shard, piece.start, following.start)
            if is_listed:
                holders.add(shard.branches[0], shard.length, index)
            self.layers.add(shard.branches[0], shard.length, layer)

    def _pieces(self, shard: Shard, layer: Layer) -> list[Piece]:
        pieces: list[Piece] = []
        covered, stop = layer.pages.start, layer.pages.stop
        for run, pages in self._candidates(shard, layer):
            if pages and pages.stop > covered:
                if run.start > covered:
                    pieces.append(Piece(covered))
                while pieces and max(run.start, layer.pages.start) <= pieces[-1].start:
                    pieces.pop()
                pieces.append(Piece(max(run.start, layer.pages.start), run))
                covered = pages.stop
        # Frequent checkpoints would leave ever more small files, so small trailing runs are merged into one.
        while covered < stop and len(pieces) > FEW_RUNS and covered - pieces[-1].start <= stop - covered:
            covered = pieces.pop().start
        return pieces + [Piece(covered)] * (covered < stop)

    def _candidates(self, shard: Shard, layer: Layer) -> Iterator[tuple[Run, range]]:
        """Yields the reusable runs of this save and the last one, each with the layer's pages that it holds."""
        for layers in (self.layers, self._on_disk):
            tokens, source = layers.longest(shard.branches[0], shard.length)
            stop = layer.pages.stop if tokens == layer.length else tokens // PAGE_TOKENS
            for run, pages in source.served_pages() if source else ():
                if layers is self.layers or self._reusable(run):
                    yield run, range(run.start, min(pages.stop, stop))

    def _new_runs(self, shard: Shard, start: int, stop: int) -> list[Run]:
        placement, groups, runs = shard.placement, shard.placement.mesh.head_groups, []
        spill = min(max(placement.spill_page, start), stop)
        for pages in filter(None, (range(start, spill), range(spill, stop))):  # Spilled pages get their own run.
            checksums = [""] * min(placement.period_at(pages.start), len(pages)) * groups
            runs.append(Run(f"{self._stem}-{len(self.writes)}", pages.start, len(pages), checksums, groups))
            self.writes.append(Write(shard, runs[-1]))
        return runs

    def mostly_unused_runs(self) -> set[str]:
        """Returns the stems of the runs in which over half of the pages were truncated or dropped. Rewriting their
        other pages keeps the directory within twice the size of the live data."""
        used: dict[tuple[str, int], set[range]] = collections.defaultdict(set)
        for entry in with_marked(self.entries):
            for layer in entry.layers:
                for run, pages in layer.served_pages():
                    used[run.stem, run.pages].add(pages)
        return {stem for (stem, pages), spans in used.items() if 2 * len(set().union(*spans)) < pages}
