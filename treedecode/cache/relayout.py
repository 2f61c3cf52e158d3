"""Copies a layer to another mesh, bit for bit."""

import numpy as np

from ..comm.topology import Topology
from ..kernels.abi import CHUNK_BYTES, PAGE_TOKENS
from .pages import copy_in, copy_out
from .shard import Shard


def copy_layer(source: Shard, target: Shard, topology: Topology) -> None:
    """Each shard has one layer, and the target's pages are writable. All ranks assemble each chunk, and keep a part."""
    kv_heads = source.layout.kv_heads * source.placement.mesh.head_groups
    whole = source.layout.with_heads(kv_heads)
    size = max(CHUNK_BYTES // whole.page_bytes, 1)
    for start in range(source.kept_from // PAGE_TOKENS * PAGE_TOKENS, source.length, size * PAGE_TOKENS):
        stop = min(start + size * PAGE_TOKENS, source.length)
        (held, held_at), (wanted, wanted_at) = (_pages_within(shard, start, stop) for shard in (source, target))
        own, chunk = source.layout.new_pages(len(held)), whole.new_pages(size)
        if held:
            copy_out(source, held.start, own)
        for name, pages in chunk.items():
            pages[...] = 0
            pages[held_at, :, source.placement.mesh.heads(kv_heads)] = own[name]
            topology.join_disjoint(pages)
            own[name] = np.ascontiguousarray(pages[wanted_at, :, target.placement.mesh.heads(kv_heads)])
        if wanted:
            copy_in(target, wanted.start, own)


def _pages_within(shard: Shard, start: int, stop: int) -> tuple[range, np.ndarray]:
    """Returns this rank's pages of those tokens, and their places counted from `start`."""
    local = shard.local_page_range(start, stop)
    return local, (shard.positions.values[0, local.start : local.stop] - start) // PAGE_TOKENS
