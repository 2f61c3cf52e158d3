"""Adding tokens without attending: in one call, or as an upload of several calls that take effect together."""

from ...api.tensors import Tensor
from ...cache.record import Record
from ...errors import InvalidRequest
from ..preconditions import check_not_torn, claims_for
from ..rank import Rank, bookkeeping, operation


class Uploads(Rank):
    @operation
    def append(self, sequence: int, layer: int, k: Tensor, v: Tensor, at: int | None) -> None:
        self.enter("append", k)
        record = self.record(sequence)
        shard = record.split()[layer]
        check_not_torn(record, shard, at)
        k, v = self._take_own_heads(record, k, v)
        self.admission.admit(claims_for(shard, k.shape[0], at))
        self.backend.store(shard, 0, shard.length, k, v)
        shard.length += k.shape[0]
        record.drop_old_tokens(shard, self.may_checkpoint)

    def _take_own_heads(self, record: Record, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        dtype, arrays, heads = record.geometry.dtype, self.backend.arrays, record.own_part(k.shape[1])
        return arrays.take_tokens("k", k, dtype).heads(heads), arrays.take_tokens("v", v, dtype).heads(heads)

    @bookkeeping
    def begin(self, sequences: list[int], layer: int, tokens: list[int], at: list[int | None]) -> None:
        self.enter("a call this large")
        shards, claims = [], []
        for record, count, length in zip(self.records(sequences), tokens, at, strict=True):
            shards.append((record.split() if count else record.by_layer)[layer])
            if count:
                check_not_torn(record, shards[-1], length)
            claims += claims_for(shards[-1], count, length)
        self.admission.admit(claims)
        for shard, count in zip(shards, tokens, strict=True):
            shard.filled, shard.promised = 0, count

    @operation
    def fill(self, sequence: int, layer: int, k: Tensor, v: Tensor) -> None:
        self.enter("append", k)
        record = self.catalog.get(sequence)
        shard = record.by_layer[layer]
        if shard.filled + k.shape[0] > shard.promised:
            raise InvalidRequest(f"the upload was opened for {shard.promised} tokens, and these would exceed that")
        self.backend.store(shard, 0, shard.length + shard.filled, *self._take_own_heads(record, k, v))
        shard.filled += k.shape[0]

    @bookkeeping
    def end(self, sequences: list[int], layer: int, commit: bool) -> None:
        self.backend.enter(None)
        records = self.records(sequences)
        shards = [record.by_layer[layer] for record in records]
        complete = all(shard.filled == shard.promised for shard in shards)
        for record, shard in zip(records, shards, strict=True):
            if commit and complete and shard.filled:
                shard.length += shard.filled
                record.drop_old_tokens(shard, self.may_checkpoint)
            elif shard.promised:
                shard.release_beyond(max(shard.length, shard.reserved))
            shard.filled = shard.promised = 0
        if commit and not complete:
            raise InvalidRequest("the upload was committed before all of its tokens had come, and has been dropped")
