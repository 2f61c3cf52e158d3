"""Writes this rank's pages of some sequences, and then has rank 0 write the manifest."""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..api.geometry import MAX_TOKENS
from ..cache.lineage import Prefixes
from ..cache.pages import copy_out
from ..cache.record import Record
from ..cache.shard import Shard
from ..errors import Error
from ..kernels.abi import PAGE_TOKENS
from . import parts
from .directory import Directory
from .manifest import Layer
from .planning import SavePlan, Write, plan_save
from .transfer import Steps, Tick


@dataclass
class Saved:
    """The layers that a directory holds after a save or load, which the next save need not write again."""

    layers: Prefixes[Layer] = field(default_factory=Prefixes)
    written_bytes: int = 0  # The last save wrote this many.


def frozen_fork(record: Record) -> Record:
    """Saving from a fork lets writers carry on. Snapshots are written layer by layer."""
    frozen = record.fork(MAX_TOKENS, record.name)
    for each in (frozen, *(held for mark in frozen.marks for held in mark.records)):
        each.split()
    return frozen


def save(records: list[Record], directory: Directory, rank: int, before: Saved) -> Steps:
    """`records` must be split by layer and must not change, and `directory` must be locked. Returns a `Saved`."""
    plan: SavePlan

    def prepare(_: Tick) -> tuple[str, list[str]]:
        directory.tidy()
        return secrets.token_hex(8), directory.intact_parts()

    def write(tick: Tick) -> list[tuple[int, int, str]]:
        nonlocal plan
        plan = plan_save(records, stem, before.layers, set(intact), tick)
        return _write(plan.writes, directory, tick)

    stem, intact = (yield prepare if rank == 0 else None)[0]
    try:
        for checksums in (yield write):
            for index, part, checksum in checksums:
                plan.writes[index].run.checksums[part] = checksum
        yield (lambda _: directory.publish(plan.entries)) if rank == 0 else None
    except Error:
        with contextlib.suppress(Error):
            yield (lambda _: directory.tidy()) if rank == 0 else None
        raise
    return Saved(plan.layers, sum(run.pages * run.head_groups * shard.layout.page_bytes for shard, run in plan.writes))


def _write(writes: list[Write], directory: Directory, tick: Tick) -> list[tuple[int, int, str]]:
    checksums = []
    for index, (shard, run) in enumerate(writes):
        first_part = shard.placement.mesh.head_group * run.period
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
    size = shard.layout.chunk_pages if len(shard.placement.held) == 1 else 1  # A stripe's pages are not adjacent.
    room = shard.layout.new_pages(min(size, len(pages)))
    for done in range(0, len(pages), size):
        tick()
        wanted = pages[done : done + size]
        chunk = {name: tensor[: len(wanted)] for name, tensor in room.items()}
        copy_out(shard, shard.placement.local_pages(wanted[0] * PAGE_TOKENS), chunk)
        for tensor in chunk.values():  # The unused end of the last page may hold another client's old data.
            tensor[-1, shard.length - wanted[-1] * PAGE_TOKENS :] = 0
        yield chunk
