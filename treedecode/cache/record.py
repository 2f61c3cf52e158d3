"""A rank's record of one sequence: its geometry, its name and its shards."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..api.geometry import Geometry
from ..kernels.abi import PAGE_TOKENS
from .shard import Shard


@dataclass(eq=False)
class Mark:
    """What a sequence needs to go back to `length`. Forks share it, and it never changes."""

    length: int
    windows: "Record | None"  # The layers with `retain`, as they were then. Its other layers are empty.
    state: "Record | None"  # Whatever the caller keeps outside the cache, such as the state of recurrent layers.
    holders: int = 1

    @property
    def records(self) -> list["Record"]:
        return [record for record in (self.windows, self.state) if record]

    def share(self) -> "Mark":
        self.holders += 1
        return self

    def release(self) -> None:
        self.holders -= 1
        for record in () if self.holders else self.records:
            record.release()


class Record:
    """Layers that are alike share one shard while they grow together, so that a planned step or a fork costs the same
    for any number of layers. Writing to a single layer gives each layer its own shard, until `join` is called."""

    def __init__(self, geometry: Geometry, shards: list[Shard], name: str | None, metadata: str) -> None:
        self.geometry, self.name, self.metadata = geometry, name, metadata
        self.reservation = 0  # This is the token count of the last `reserve`.
        self.torn_at = 0  # If a checkpoint caught the first layers ahead of the rest, this is their length.
        self.plan: Any = None  # This is the planned step that holds it, until any other call touches it.
        self.own_heads, self.visible = False, geometry  # `visible` is the geometry of the arrays in its calls.
        self.marks: list[Mark] = []  # The shortest comes first.
        self.set_shards(shards)

    def keep_to_own_heads(self) -> None:
        """From now on each rank passes and gets only its own heads. Forks without a name inherit this."""
        self.own_heads, self.visible = True, self.geometry.with_heads(lambda heads: heads // self.mesh.head_groups)

    def own_part(self, heads: int) -> slice:
        """Returns which heads of a call's array belong to this rank."""
        return slice(0, heads) if self.own_heads else self.mesh.heads(heads)

    def set_shards(self, shards: list[Shard]) -> None:
        by_layer, rows = shards[:1] * self.geometry.layers, [0] * self.geometry.layers
        for shard in shards:
            for row, layer in enumerate(shard.layers):
                by_layer[layer], rows[layer] = shard, row
        self.shards, self.by_layer, self.rows, self.mesh = shards, by_layer, rows, shards[0].placement.mesh

    def split(self) -> list[Shard]:
        """Gives each layer a shard of its own, and returns them by layer."""
        if len(self.shards) < len(self.by_layer):
            self.set_shards(
                [
                    shard.regrouped((layer,), shard.blocks.values[row], [shard.branches[row]])
                    for layer, (shard, row) in enumerate(zip(self.by_layer, self.rows, strict=True))
                ]
            )
        return self.by_layer

    def join(self) -> None:
        """Merges the shards of layers that have the same shape, length and placement back into one."""
        joined = []
        for layers in self.geometry.alike_layers:
            shards = list(dict.fromkeys(self.by_layer[layer] for layer in layers))
            alike = len({(shard.length, shard.placement, shard.promised) for shard in shards}) == 1
            joined += [_join_shards(shards, layers)] if alike and len(shards) > 1 else shards
        self.set_shards(joined)

    def fork(self, length: int, name: str | None) -> "Record":
        shards = [shard.fork(min(shard.length, length)) for shard in self.shards_for(length)]
        fork = Record(self.geometry, shards, name, self.metadata)
        fork.torn_at = min(self.torn_at, length)
        fork.marks = [mark.share() for mark in self.marks if mark.length <= length]
        if self.own_heads and name is None:
            fork.own_heads, fork.visible = True, self.visible
        return fork

    def retained(self, shard: Shard) -> int | None:
        return self.geometry.retain[shard.layers[0]] if self.geometry.retain else None

    def shards_for(self, length: int) -> list[Shard]:
        """Returns the shards that reach furthest back from `length`. Those with `retain` may be a mark's."""
        windows = next((mark.windows for mark in self.marks if mark.length >= length), None)
        if not windows or length >= self.shards[0].length:
            return self.shards
        own = [shard for shard in self.shards if not self.retained(shard)]
        return sorted([*own, *filter(self.retained, windows.shards)], key=lambda shard: shard.layers)

    def prepare_truncation(self, length: int) -> None:
        """Gets back the dropped tokens that a mark has kept, and drops the later marks."""
        before, shards = self.shards, []
        for source in self.shards_for(length):
            starts_afresh = not length and source.kept_from
            shards.append(source if source in before and not starts_afresh else source.fork(length))
        if shards != before:
            self.set_shards(shards)
            for shard in (shard for shard in before if shard not in shards):
                shard.release_beyond(0)
        self.unmark([mark for mark in self.marks if mark.length > length])

    def unmark(self, marks: list[Mark]) -> None:
        self.marks = [mark for mark in self.marks if mark not in marks]
        for mark in marks:
            mark.release()

    def describe(self) -> dict[str, Any]:
        """Returns a summary in which `bytes` counts the keys and values on all ranks, even those that forks share."""
        kept = sum((s.length - s.kept_from) * len(s.layers) * s.layout.page_bytes for s in self.shards)
        sizes = {"tokens": max(s.length for s in self.shards), "bytes": kept * self.mesh.head_groups // PAGE_TOKENS}
        shape = {key: getattr(self.geometry, key) for key in ("layers", "kv_heads", "head_dim", "value_dim", "dtype")}
        return {"name": self.name, **sizes, **shape}

    def release(self) -> None:
        for shard in self.shards:
            shard.release_beyond(0)
        self.unmark(self.marks)

    def drop_old_tokens(self, shard: Shard, undoable: bool = False) -> None:
        """Applies `retain`. With `undoable`, the pages stay until the last layer has had its tokens too, or until this
        one gets more. A checkpoint taken in between can then still go back to where all layers agree."""
        last = self.by_layer[-1]
        if not self.geometry.retain:
            return
        if tokens := self.retained(shard):
            shard.keep_last(tokens, undoable and shard.length > last.length)
        if undoable and shard is last:
            for earlier in self.shards:
                if earlier.held_from < earlier.kept_from and earlier.length <= shard.length:
                    earlier.release_before(earlier.kept_from)


def _join_shards(shards: list[Shard], layers: tuple[int, ...]) -> Shard:
    kept_from, reserved = max(shard.kept_from for shard in shards), min(shard.reserved for shard in shards)
    for shard in shards:
        shard.kept_from, shard.reserved = kept_from, reserved
        shard.release_before(kept_from)
        shard.release_beyond(max(shard.length, reserved))
    branches = [branch for shard in shards for branch in shard.branches]
    least_writable = min(shards, key=lambda shard: shard.writable)
    return least_writable.regrouped(layers, np.vstack([shard.blocks.values for shard in shards]), branches)
