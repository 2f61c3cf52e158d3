"""Leaves out of a checkpoint what is only cached there, if the new job has less room than the old one had."""

import bisect
from collections.abc import Callable

from ..comm.mesh import Mesh
from ..kernels.abi import PAGE_TOKENS
from ..kernels.layout import divide_up
from . import manifest
from .manifest import Entry

Worth = Callable[[Entry], int | None]  # The least goes first. None is for a sequence that must stay.


def fitting(entries: list[Entry], worth_of: Worth, mesh: Mesh, blocks: int) -> list[Entry]:
    """If not even the worthiest fits, its beginning stays."""
    worths = {entry.name: worth for entry in entries if (worth := worth_of(entry)) is not None}
    names = sorted(worths, key=worths.__getitem__, reverse=True)

    def with_first(count: int) -> list[Entry]:
        dropped = set(names[count:])
        return manifest.selected(entries, lambda entry: entry.name not in dropped)

    if not names or _blocks(entries, mesh) <= blocks:
        return entries
    count = bisect.bisect(range(1, len(names)), blocks, key=lambda count: _blocks(with_first(count), mesh))
    kept = with_first(count)
    if count:
        return kept
    best, room = next(entry for entry in entries if entry.name == names[0]), blocks - _blocks(kept, mesh)
    pages = range(PAGE_TOKENS, best.layers[0].length + PAGE_TOKENS, PAGE_TOKENS)
    lengths = [mark.length for mark in best.marks] if best.marks or best.reach else pages
    count = bisect.bisect(lengths, room, key=lambda tokens: _blocks([manifest.alone(best, tokens)], mesh))
    return [*kept, manifest.alone(best, lengths[count - 1])] if count else kept


def _blocks(entries: list[Entry], mesh: Mesh) -> int:
    """Returns the most that a rank needs. A layer that shares a prefix copies the block in which that ends."""
    total = 0
    for entry in manifest.with_marked(entries):
        groups = 1 if any(shape.kv_heads % mesh.head_groups for shape in entry.geometry.shapes) else mesh.head_groups
        shards = mesh.shard_counts[0] * mesh.head_groups // groups
        for shape, layer in zip(entry.geometry.shapes, entry.layers, strict=True):
            layout = shape.layout.with_heads(shape.kv_heads // groups)
            if tokens := layer.length - (layer.shares[1] if layer.shares else layer.kept_from):
                total += layout.blocks_for(divide_up(tokens, PAGE_TOKENS * shards))
                total += layout.blocks_for(1) if layer.shares or layer.kept_from else 0
    return total
