"""Builds sequences from a manifest, and reads this rank's pages into them."""

import bisect
import contextlib

from ..cache.admission import Admission
from ..cache.lineage import Prefixes
from ..cache.record import Record
from ..cache.shard import Shard
from ..kernels.abi import PAGE_TOKENS
from . import parts
from .directory import Directory
from .manifest import Entry, Layer
from .saving import Saved, loading_order
from .transfer import Steps, Tick

Read = tuple[Shard, Layer, int]  # and the first token that the shard lacks


def load(entries: list[Entry], records: list[Record], directory: Directory, admission: Admission) -> Steps:
    """Fills empty `records`, one for each entry. Returns a `Saved`."""
    pending: dict[tuple[int, int], Read] = {}
    layers: Prefixes[Layer] = Prefixes()
    for index, number in loading_order(entries):
        layer, shards = entries[index].layers[number], records[index].shards
        start = layer.pages.start * PAGE_TOKENS
        if layer.shares:
            holder, start = layer.shares
            if (holder, number) in pending and start < layer.length:  # the fork will copy the block where they part
                yield from _read_pending(pending, directory)
            shards[number] = records[holder].shards[number].fork(start)
            shards[number].keep_last(start - layer.kept_from)
        else:
            shards[number].skip_to(layer.kept_from)
        shard = shards[number]
        admission.admit([(shard, start, layer.length)])
        shard.length = layer.length
        pending[index, number] = shard, layer, start
        layers.add(shard.branch, shard.length, layer)
    yield from _read_pending(pending, directory)
    return Saved(layers)


def _read_pending(pending: dict[tuple[int, int], Read], directory: Directory) -> Steps:
    def read(tick: Tick) -> None:
        for shard, layer, start in pending.values():
            _read(shard, layer, shard.local_page_range(start, layer.length), directory, tick)

    for shard, _, _ in list(pending.values())[:1]:
        shard.pool.memory.synchronize()  # the blocks' last users, and the copies that forks made
    yield read
    pending.clear()


def _read(shard: Shard, layer: Layer, local_pages: range, directory: Directory, tick: Tick) -> None:
    size, starts = shard.layout.chunk_pages, [run.start for run in layer.runs]
    room = shard.layout.new_pages(min(size, len(local_pages)))
    run, readers = None, dict[int, parts.PartReader]()
    with contextlib.ExitStack() as open_parts:
        for first in local_pages[::size]:
            positions = shard.positions.values[first : min(first + size, local_pages.stop)]
            chunk = {name: tensor[: len(positions)] for name, tensor in room.items()}
            for index, page in enumerate((positions // PAGE_TOKENS).tolist()):
                if (serving := layer.runs[bisect.bisect(starts, page) - 1]) is not run:
                    open_parts.close()
                    run, readers = serving, {}
                part = (page - run.start) % len(run.checksums)
                if part not in readers:
                    described = directory.path / run.file_name(part), shard.layout, run.pages_of(part)
                    readers[part] = open_parts.enter_context(parts.PartReader(*described, run.checksums[part]))
                readers[part].read(page, chunk, index)
            tick()
            shard.copy_pages_in(first, chunk)
