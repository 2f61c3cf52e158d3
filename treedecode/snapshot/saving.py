"""Decides which pages a save must write, and writes this rank's."""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..cache.lineage import Prefixes
from ..cache.record import Record
from ..cache.shard import Shard
from ..errors import Error
from ..kernels.abi import PAGE_TOKENS
from . import parts
from .directory import Directory
from .manifest import Entry, Layer, Run
from .transfer import Steps, Tick

FEW_RUNS = 16


@dataclass
class Saved:
    """What a directory is known to hold."""

    layers: Prefixes[Layer] = field(default_factory=Prefixes)
    written_bytes: int = 0  # by the save that left it so


def save(records: list[Record], directory: Directory, rank: int, before: Saved) -> Steps:
    """`records` must not change meanwhile, and `directory` is locked. Returns a `Saved`."""

    def prepare(_: Tick) -> tuple[str, list[str]]:
        directory.tidy()
        return secrets.token_hex(8), list(directory.parts())

    stem, present = (yield prepare if rank == 0 else None)[0]
    plan = Plan(records, stem, before.layers, set(present))
    try:
        for checksums in (yield lambda tick: _write(plan.writes, directory, tick)):
            for index, part, checksum in checksums:
                plan.writes[index][1].checksums[part] = checksum
        yield (lambda _: directory.publish(plan.entries)) if rank == 0 else None
    except Error:
        with contextlib.suppress(Error):
            yield (lambda _: directory.tidy()) if rank == 0 else None
        raise
    return Saved(plan.layers, sum(run.pages * run.head_groups * shard.layout.page_bytes for shard, run in plan.writes))


class Plan:
    def __init__(self, records: list[Record], stem: str, on_disk: Prefixes[Layer], present: set[str]) -> None:
        self._stem, self._on_disk, self._present = stem, on_disk, present
        self.entries = [
            Entry(
                record.name,
                record.geometry,
                record.metadata,
                record.shards[0].placement.first_rank,
                [Layer(shard.length, shard.held_from, []) for shard in record.shards],
            )
            for record in records
        ]
        self.writes: list[tuple[Shard, Run]] = []
        self.layers: Prefixes[Layer] = Prefixes()
        holders: Prefixes[int] = Prefixes()
        for index, number in loading_order(self.entries):
            shard, layer = records[index].shards[number], self.entries[index].layers[number]
            tokens, holder = holders.longest(shard.branch, shard.length)
            if holder is not None and tokens > layer.kept_from:
                layer.shares = holder, tokens
            self._find_runs(shard, layer)
            holders.add(shard.branch, shard.length, index)
            self.layers.add(shard.branch, shard.length, layer)

    def _find_runs(self, shard: Shard, layer: Layer) -> None:
        tokens, source = self.layers.longest(shard.branch, shard.length)
        old_tokens, old = self._on_disk.longest(shard.branch, shard.length)
        if old and old_tokens > tokens and old.kept_from <= layer.kept_from and old.files() <= self._present:
            tokens, source = old_tokens, old
        first, stop = layer.pages.start, layer.pages.stop
        start = stop if tokens == layer.length else max(tokens // PAGE_TOKENS, first)
        runs = [run for run in source.runs if run.start < start] if source and start > first else []
        while runs[1:] and runs[1].start <= first:
            del runs[0]
        # Frequent checkpoints would leave ever more small files, so those are written again, joined.
        while start < stop and len(runs) > FEW_RUNS and start - runs[-1].start <= stop - start:
            start = runs.pop().start
        placement, groups = shard.placement, shard.placement.seat.head_groups
        spill = min(max(placement.spill_page, start), stop)
        for pages in filter(None, (range(start, spill), range(spill, stop))):  # each part is one rank's
            checksums = [""] * min(placement.period_at(pages.start), len(pages)) * groups
            runs.append(Run(f"{self._stem}-{len(self.writes)}", pages.start, len(pages), checksums, groups))
            self.writes.append((shard, runs[-1]))
        layer.runs = runs


def loading_order(entries: list[Entry]) -> list[tuple[int, int]]:
    """Every layer, as the index of its sequence and its number."""
    keyed = [(layer.order, i, number) for i, entry in enumerate(entries) for number, layer in enumerate(entry.layers)]
    return [(index, number) for _, index, number in sorted(keyed)]


def _write(writes: list[tuple[Shard, Run]], directory: Directory, tick: Tick) -> list[tuple[int, int, str]]:
    checksums = []
    for index, (shard, run) in enumerate(writes):
        first_part = shard.placement.seat.head_group * run.period
        for part in (first_part + turn for turn in range(run.period) if shard.placement.holds(run.start + turn)):
            pages, path = run.pages_of(part), directory.path / run.file_name(part)
            try:
                checksums.append(
                    (index, part, parts.write_part(path, shard.layout, pages, _chunks(shard, pages, tick)))
                )
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from error
    return checksums


def _chunks(shard: Shard, pages: range, tick: Tick) -> Iterator[parts.Pages]:
    size = shard.layout.chunk_pages if len(shard.placement.held) == 1 else 1  # a stripe's pages are not adjacent
    room = shard.layout.new_pages(min(size, len(pages)))
    for done in range(0, len(pages), size):
        tick()
        wanted = pages[done : done + size]
        chunk = {name: tensor[: len(wanted)] for name, tensor in room.items()}
        shard.copy_pages_out(shard.placement.local_pages(wanted[0] * PAGE_TOKENS), chunk)
        for tensor in chunk.values():  # what lies beyond the length may once have been another client's
            tensor[-1, shard.length - wanted[-1] * PAGE_TOKENS :] = 0
        yield chunk
