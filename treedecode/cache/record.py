"""One sequence as a rank holds it."""

from dataclasses import dataclass
from typing import Any, Protocol

from ..api.geometry import Geometry
from ..kernels.abi import PAGE_TOKENS
from .shard import Shard


class LiveShards(Protocol):
    """A sequence's shards as CUDA graphs read and advance them."""

    def address(self, layer: int) -> int: ...
    def push(self) -> None: ...
    def retire(self) -> None: ...

    def pull(self) -> bool:
        """Takes over the lengths, and returns whether a replay overran its reservation."""


@dataclass(eq=False)
class Record:
    geometry: Geometry
    shards: list[Shard]  # by layer
    name: str | None
    metadata: str
    reservation: int = 0  # the tokens that `reserve` was last asked for
    live: LiveShards | None = None  # once a graph has captured it
    torn_at: int = 0  # if it was restored with its first layers ahead of the others, their length then

    def fork(self, length: int, name: str | None) -> "Record":
        shards = [shard.fork(min(shard.length, length)) for shard in self.shards]
        return Record(self.geometry, shards, name, self.metadata, torn_at=min(self.torn_at, length))

    def describe(self) -> dict[str, Any]:
        """`bytes` are those of its keys and values, on all ranks, whether or not forks share them."""
        geometry, kept = self.geometry, sum(shard.length - shard.kept_from for shard in self.shards)
        sizes = {
            "tokens": max(s.length for s in self.shards),
            "bytes": kept * geometry.layout.page_bytes // PAGE_TOKENS,
        }
        shape = {key: getattr(geometry, key) for key in ("layers", "kv_heads", "head_dim", "value_dim", "dtype")}
        return {"name": self.name, **sizes, **shape}

    def release(self) -> None:
        for shard in self.shards:
            shard.release_beyond(0)

    def drop_old_tokens(self, layer: int, undoable: bool = False) -> None:
        """With `undoable`, the pages stay until the last layer has had its tokens too, or this one gets more.
        A checkpoint taken in between can then still go back to where all layers agree."""
        retain, shard = self.geometry.retain, self.shards[layer]
        if not retain:
            return
        if tokens := retain[layer]:
            shard.keep_last(tokens, undoable and shard.length > self.shards[-1].length)
        if undoable and shard is self.shards[-1]:
            for earlier in self.shards:
                if earlier.held_from < earlier.kept_from and earlier.length <= shard.length:
                    earlier.release_before(earlier.kept_from)
