"""What a model with cut weights needs: a mesh of its own, sums, and room for the weights."""

from typing import Any

from ...api.driver import Handle
from ...api.geometry import MAX_TOKENS, Geometry
from ...api.tensors import Tensor
from ...cache.admission import Claim
from ...cache.record import Mark, Record
from ...cache.relayout import copy_layer
from ...comm.groups import Axes
from ...comm.host import HostGroup
from ...comm.mesh import Mesh
from ...comm.shares import Share
from ...comm.topology import Parcels
from ...kernels.abi import BLOCK_BYTES, PAGE_TOKENS
from ..rank import Rank, bookkeeping, operation


class Partitions(Rank):
    @operation
    def open_partition(self, shares: list[Share]) -> tuple[Mesh, HostGroup, Axes[HostGroup]]:
        """Returns the cache's mesh, the ranks that share this copy of the weights, and axes that merge with nobody."""
        self.enter("load")
        head_group_of, backend = tuple(share.head_group for share in shares), self.backend
        mesh = next((mesh for mesh in backend.axes if mesh.head_group_of == head_group_of), None)
        mesh = mesh or Mesh(self.topology.rank, head_group_of, self.mesh.spare_of)
        copy, alone = self.groups.split(share.copy for share in shares), self.groups.split(range(len(shares)))
        backend.axes[mesh] = axes = self.groups.axes(mesh, mixed=False)
        backend.open_group(axes.shards, for_prefill=any(share.copy for share in shares))
        backend.open_group(copy, for_prefill=True)
        backend.open_group(alone)
        return mesh, copy, Axes(alone, axes.ranks)

    @operation
    def swap(self, group: HostGroup, sends: Parcels, receives: Parcels) -> None:
        group.topology.swap(sends, receives)

    @operation
    def sum(self, group: HostGroup, addends: Tensor) -> Any:
        """`addends` is a contiguous matrix."""
        self.backend.enter(addends)
        return self.backend.sum(group, addends)

    @bookkeeping
    def create_own_heads(self, geometry: Geometry, mesh: Mesh) -> Handle:
        self.catalog.check_room([None], geometry.layers)
        record = self.catalog.new_record(geometry, None, "{}", self.catalog.next_number, mesh)
        record.keep_to_own_heads()
        return self.catalog.handle(self.catalog.add(record))

    @bookkeeping
    def adopt(self, sequence: int, mesh: Mesh) -> Handle:
        """Makes an unnamed sequence one whose ranks pass only their own heads, on that mesh."""
        self.enter("adopt")
        record = self.record(sequence)
        if record.mesh is not mesh:
            self._move(record, mesh, sequence)
        record.keep_to_own_heads()
        return self.catalog.handle(sequence)

    def _move(self, record: Record, mesh: Mesh, first_rank: int) -> None:
        sources = [record, *(mark.windows for mark in record.marks if mark.windows)]
        moved = {old: self.catalog.new_record(old.geometry, None, "{}", first_rank, mesh) for old in sources}
        pairs = [pair for old, new in moved.items() for pair in zip(old.split(), new.split(), strict=True)]
        for source, target in pairs:
            target.skip_to(source.kept_from)
        self.admission.admit([Claim(new, old.kept_from // PAGE_TOKENS * PAGE_TOKENS, old.length) for old, new in pairs])
        self.backend.memory.synchronize()
        for source, target in pairs:
            copy_layer(source, target, self.topology)
            target.length = source.length
        marks = [
            Mark(mark.length, mark.windows and moved[mark.windows], mark.state and mark.state.fork(MAX_TOKENS, None))
            for mark in record.marks
        ]
        record.release()
        record.set_shards(moved[record].shards)
        record.marks = marks

    def spare_cache_bytes(self) -> int:
        """A cache whose size was left to the engine can give up the part beyond its last block in use."""
        return (self.pool.capacity - self.pool.blocks_spanned()) * BLOCK_BYTES if self.backend.can_shrink() else 0

    @bookkeeping
    def shrink_cache(self, size: int) -> None:
        """Each rank gives up its own number of bytes, at most `spare_cache_bytes`."""
        self.enter("load")
        if blocks := size // BLOCK_BYTES:
            self.backend.shrink(self.pool.capacity - blocks, self.pool.blocks_spanned())
            self.pool.shrink(self.pool.capacity - blocks)
        self.admission.forget_bound()
