"""Builds sequences from a manifest, and reads this rank's pages into them."""

import bisect
import contextlib
import functools
import os

from ..cache.admission import Admission, Claim
from ..cache.lineage import Prefixes
from ..cache.pages import copy_in
from ..cache.record import Record
from ..cache.shard import Shard
from ..kernels.abi import PAGE_TOKENS
from ..kernels.layout import divide_up
from . import parts
from .directory import Directory
from .manifest import Entry, Layer, Run, loading_order
from .saving import Saved
from .transfer import Steps, Task, Tick, run_on_threads

MOST_READERS = 3  # One thread checks and rearranges pages more slowly than a fast file system delivers them.
CHUNKS_AT_ONCE = 4  # With smaller copies, the readers spend their time waiting for Python's lock.
MOST_OPEN_PARTS = 512  # A process may usually open 1,024 files.
Read = tuple[Shard, Layer, int]  # The integer is the first token that has to be read from disk.


def load(entries: list[Entry], records: list[Record], directory: Directory, admission: Admission) -> Steps:
    """Fills empty `records`, one for each entry. Returns a `Saved`."""
    pending: dict[tuple[int, int], Read] = {}
    layers: Prefixes[Layer] = Prefixes()
    filled: dict[int, int] = {}  # For each block, the local length of the longest layer that has written to it.
    for index, number in loading_order(entries):
        layer, shards = entries[index].layers[number], records[index].split()
        start = layer.pages.start * PAGE_TOKENS
        if layer.shares:
            holder, start = layer.shares
            if (holder, number) in pending and start < layer.length:  # The fork copies the block where they diverge.
                yield from _read_pending(pending, directory)
            shards[number] = records[holder].by_layer[number].fork(start)
            records[index].set_shards(shards)
            shards[number].keep_last(start - layer.kept_from)
        else:
            shards[number].skip_to(layer.kept_from)
        shard = shards[number]
        # A layer that starts after all other tokens of a shared block needs no copy of it, just as before the save.
        local_start, local_stop = (shard.placement.local_tokens(stop) for stop in (start, layer.length))
        unfilled = [block for block in shard.blocks_of(start, layer.length) if filled.get(block, 0) <= local_start]
        with shard.pool.as_sole_holder(unfilled):
            admission.admit([Claim(shard, start, layer.length)])
        filled.update(dict.fromkeys(shard.blocks_of(start, layer.length), local_stop))
        shard.length = shard.writable = layer.length  # A layer loaded later may fill the rest of the last page.
        pending[index, number] = shard, layer, start
        layers.add(shard.branches[0], shard.length, layer)
    yield from _read_pending(pending, directory)
    return Saved(layers)


def _read_pending(pending: dict[tuple[int, int], Read], directory: Directory) -> Steps:
    def read(number: int, tick: Tick) -> None:
        """Forks share the blocks of a layer, so one thread reads that layer of them all."""
        for shard, layer, start in by_number[number]:
            _read(shard, layer, shard.local_page_range(start, layer.length), directory, tick)

    by_number: dict[int, list[Read]] = {}
    for (_, number), wanted in pending.items():
        by_number.setdefault(number, []).append(wanted)
    tasks: list[Task] = [functools.partial(read, number) for number in by_number]
    for shard, _, _ in list(pending.values())[:1]:
        shard.pool.memory.synchronize()  # This waits for earlier uses of the blocks, and for the forks' copies.
    yield functools.partial(run_on_threads, tasks, _readers_for([layer for _, layer, _ in pending.values()]))
    pending.clear()


def _readers_for(layers: list[Layer]) -> int:
    """Each thread keeps all parts of a run open."""
    parts_of_a_run = max((len(run.checksums) for layer in layers for run in layer.runs), default=1)
    return min(MOST_READERS, len(os.sched_getaffinity(0)), max(MOST_OPEN_PARTS // parts_of_a_run, 1))


def _read(shard: Shard, layer: Layer, local_pages: range, directory: Directory, tick: Tick) -> None:
    size, starts = CHUNKS_AT_ONCE * shard.layout.chunk_pages, [run.start for run in layer.runs]
    room = shard.layout.new_pages(min(size, len(local_pages)))
    reader = None
    with contextlib.ExitStack() as open_parts:
        for first in local_pages[::size]:
            positions = shard.positions.values[0, first : min(first + size, local_pages.stop)]
            chunk = {name: tensor[: len(positions)] for name, tensor in room.items()}
            for index, page in enumerate((positions // PAGE_TOKENS).tolist()):
                run = layer.runs[bisect.bisect(starts, page) - 1]
                if not reader or reader.run is not run:
                    open_parts.close()
                    reader = RunReader(run, shard, directory, open_parts)
                reader.read(page, chunk, index)
            tick()
            copy_in(shard, first, chunk)


class RunReader:
    """Reads a shard's heads from a run, which may have been saved with a different number of head groups."""

    def __init__(self, run: Run, shard: Shard, directory: Directory, open_parts: contextlib.ExitStack) -> None:
        self.run, self._directory, self._open_parts, mesh = run, directory, open_parts, shard.placement.mesh
        kv_heads = shard.layout.kv_heads * mesh.head_groups
        self._layout, self._heads = shard.layout.with_heads(kv_heads // run.head_groups), mesh.heads(kv_heads)
        self._room = None if run.head_groups == mesh.head_groups else self._layout.new_pages(1)
        self._readers: dict[int, parts.PartReader] = {}

    def read(self, page: int, into: parts.Pages, index: int) -> None:
        size, first, stop = self._layout.kv_heads, self._heads.start, self._heads.stop
        for group in range(first // size, divide_up(stop, size)):
            reader = self._reader(group * self.run.period + (page - self.run.start) % self.run.period)
            if self._room is None:
                reader.read(page, into, index)
                continue
            reader.read(page, self._room, 0)
            low, high, theirs = max(first, group * size), min(stop, (group + 1) * size), group * size
            for name, tensor in self._room.items():
                into[name][index, :, low - first : high - first] = tensor[0, :, low - theirs : high - theirs]

    def _reader(self, part: int) -> parts.PartReader:
        if part not in self._readers:
            if len(self._readers) == MOST_OPEN_PARTS:
                self._open_parts.close()
                self._readers.clear()
            described = self._directory.path / self.run.file_name(part), self._layout, self.run.pages_of(part)
            self._readers[part] = self._open_parts.enter_context(parts.PartReader(*described, self.run.checksums[part]))
        return self._readers[part]
