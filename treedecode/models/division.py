"""Divides a chunk's tokens among the copies of a model's weights, so that no two compute the same products."""

import itertools
from typing import Any

import torch

from ..api.sequence import Sequence
from ..engine.partition import Partition
from .exchange import Exchange, Finish

FEWEST_TOKENS = 16  # A copy's time for fewer tokens is that of reading its weights.


class Division:
    """Each copy runs the model on its own span of the tokens. Only attention sees them all."""

    def __init__(self, partition: Partition) -> None:
        self._partition, self._exchange = partition, Exchange(partition.shards, partition.engine.device)
        self._rank, self._copy_of = partition.shards.rank, partition.copy_of_shard
        self._copy, self.copies = self._copy_of[self._rank], max(self._copy_of) + 1

    def suits(self, tokens: int) -> bool:
        return tokens >= FEWEST_TOKENS * self.copies

    def own(self, tokens: int) -> slice:
        return self._spans(tokens)[self._copy]

    def _spans(self, count: int) -> list[slice]:
        edges = (count * copy // self.copies for copy in range(self.copies + 1))
        return list(itertools.starmap(slice, itertools.pairwise(edges)))

    def gather(self, own: Any, count: int) -> Any:
        """Returns all `count` rows, given those of this copy."""
        whole = self._with_own(own, count)
        self._start_gather(range(self.copies), whole)()
        return whole

    def _with_own(self, own: Any, count: int) -> Any:
        whole = own.new_empty(count, *own.shape[1:])
        whole[self.own(count)] = own
        return whole

    def _start_gather(self, copies: range, whole: Any) -> Finish:
        """The first shard of each of these copies sends its span to the shards of all other copies."""
        spans, senders = self._spans(len(whole)), {self._copy_of.index(copy): copy for copy in copies}
        others = [rank for rank, copy in enumerate(self._copy_of) if copy != self._copy]
        sends = [(rank, whole[spans[self._copy]]) for rank in others if self._rank in senders]
        return self._exchange.start(sends, [(rank, whole[spans[senders[rank]]]) for rank in others if rank in senders])

    def attend(self, seq: Sequence, tokens: int, layer: int, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
        """The arrays are this copy's, as [1, tokens, heads, dim]. Every shard attends for all tokens to its own keys,
        and sends each copy only the rows of its span."""
        given = (q, k) if v is None else (q, k, v)  # A latent cache has its values in its keys.
        parts = [x[0].flatten(1) for x in given]
        whole = self._with_own(torch.cat(parts, dim=1), tokens)
        columns = whole.split([x.shape[1] for x in parts], dim=1)
        arrays = [x.unflatten(1, like.shape[2:]) for x, like in zip(columns, given, strict=True)]
        outs = whole.new_empty(len(self._copy_of), *q.shape[1:3], seq._shapes[layer].value_dim)
        lses = outs.new_empty(outs.shape[:3], dtype=torch.float32)
        # While one half of the tokens attends, the other half's inputs or results travel.
        halves, results = (range(self.copies // 2), range(self.copies // 2, self.copies)), []
        for copies, arrive in [(copies, self._start_gather(copies, whole)) for copies in halves]:
            arrive()
            results.append(self._attend_for(copies, seq, layer, arrays, options, (outs, lses)))
        for arrive in results:
            arrive()
        return (outs * lses.softmax(dim=0)[..., None]).sum(dim=0, keepdim=True).to(q.dtype)

    def _attend_for(
        self, copies: range, seq: Sequence, layer: int, arrays: list[Any], options: dict[str, Any], by_shard: Any
    ) -> Finish:
        spans = self._spans(len(arrays[0]))
        start, stop = spans[copies[0]].start, spans[copies[-1]].stop
        q, k, *v = (x[start:stop] for x in arrays)
        with self._partition.unmerged():
            results = seq.decode(q, k, v[0] if v else None, layer, return_lse=True, **options)
        sends, receives = [], []
        for rank, copy in enumerate(self._copy_of):
            for result, gathered in zip(results, by_shard, strict=True):
                if copy in copies:
                    rows = result[spans[copy].start - start : spans[copy].stop - start].contiguous()
                    if rank == self._rank:
                        gathered[rank] = rows
                    else:
                        sends.append((rank, rows))
                if self._copy in copies and rank != self._rank:
                    receives.append((rank, gathered[rank]))
        return self._exchange.start(sends, receives)
