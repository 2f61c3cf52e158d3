"""Creating, reading, cutting, forking and freeing sequences."""

import contextlib

import numpy as np

from ...api.driver import Handle, check_range
from ...api.geometry import MAX_TOKENS, Geometry
from ...cache.admission import Claim
from ...cache.pages import read_tokens
from ...errors import CacheFull, InvalidRequest
from ..preconditions import check_kept, check_within, claims_for
from ..rank import Rank, bookkeeping, operation


class Sequences(Rank):
    @bookkeeping
    def create(self, geometry: Geometry, name: str | None, metadata: str) -> int:
        self.catalog.check_room([name], geometry.layers)
        self.storage.check_not_stored(name)
        return self.catalog.add(self.catalog.new_record(geometry, name, metadata, self.catalog.next_number))

    @operation
    def open(self, name: str) -> Handle:
        return self.catalog.handle(self.catalog.find(name))

    @operation
    def names(self) -> list[str]:
        documents = self.storage.documents
        return sorted({*self.catalog.names(), *(documents.names() if documents else ())})

    @operation
    def length(self, sequence: int, layer: int) -> int:
        self.backend.enter(None)
        return self.record(sequence).by_layer[layer].length

    @operation
    def read(self, sequence: int, layer: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        self.enter("read")
        record = self.record(sequence)
        shard, shape = record.by_layer[layer], record.visible.shapes[layer]
        check_range(start, stop, layer, shard.length)
        check_kept("read from", start if start < stop else shard.length, shard)
        dims = shape.head_dim, shape.value_dim
        k, v = (np.zeros((stop - start, shape.kv_heads, dim), shape.read_dtype) for dim in dims)
        self.backend.memory.synchronize()
        read_tokens(shard, record.rows[layer], record.own_part(shape.kv_heads), start, k, v)
        self.holders(record).join_disjoint(k)
        self.holders(record).join_disjoint(v)
        return k, v

    @bookkeeping
    def truncate(self, sequence: int, length: int) -> None:
        self.enter("truncate")
        record = self.record(sequence)
        check_within("truncate to", length, record)
        record.prepare_truncation(length)
        # What was reserved stays usable, but shrinks to the amount asked for.
        longer = [shard for shard in record.shards if shard.length > length]
        claims = [Claim(shard, length, min(shard.reserved, length + record.reservation)) for shard in longer]
        for shard in longer:
            shard.truncate(length)
        record.torn_at = min(record.torn_at, length)
        with contextlib.suppress(CacheFull):  # Pages shared with a fork need copies. Without room the reservation ends.
            self.admission.admit([claim for claim in claims if claim.stop > length])
            for claim in claims:
                claim.shard.reserved = claim.stop

    @bookkeeping
    def fork(self, sequence: int, length: int | None, name: str | None, metadata: str | None, replace: bool) -> int:
        self.enter("fork")
        if replace and name is None:
            raise InvalidRequest("replace needs the name that the fork is to take over")
        record, replaced = self.record(sequence), self.catalog.number_of(name) if replace else None
        if replaced is None:
            self.catalog.check_room([name], record.geometry.layers)
            self.storage.check_not_stored(None if replace else name)
        else:
            self.catalog.check_room([], record.geometry.layers - self.record(replaced, pull=False).geometry.layers)
        if length is not None:
            check_within("fork at", length, record)
        fork = record.fork(MAX_TOKENS if length is None else length, name)
        fork.metadata = metadata or record.metadata
        if replaced is not None:
            self._release(replaced)
        return self.catalog.add(fork)

    @bookkeeping
    def reserve(self, sequence: int, tokens: int, at_once: int | None = None) -> None:
        self.enter("reserve")
        record = self.record(sequence)
        for shard in record.shards:
            record.drop_old_tokens(shard)  # Graph replays cannot do this.
        counts = dict.fromkeys(record.shards, tokens)
        for shard in record.shards:
            if at_once is not None and (retained := record.retained(shard)):
                counts[shard] = min(tokens, at_once + max(retained - (shard.length - shard.kept_from), 0))
        self.admission.admit([claim for shard, count in counts.items() for claim in claims_for(shard, count, None)])
        record.reservation = tokens
        for shard, count in counts.items():
            shard.reserved = shard.length + count
            shard.release_beyond(shard.reserved)
        self.backend.memory.synchronize()  # A replay on any stream may follow.

    @bookkeeping
    def free(self, sequence: int) -> None:
        self.enter("free")
        self._release(sequence)

    def _release(self, sequence: int) -> None:
        record = self.record(sequence, pull=False)
        self.catalog.remove(sequence)
        self.captured.forget(record)
        record.release()
