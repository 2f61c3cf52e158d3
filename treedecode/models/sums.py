"""Sums a prefill's large activations over the GPUs that share a copy of the weights."""

from collections.abc import Callable
from typing import Any

import torch

from ..engine.partition import Partition
from .exchange import Exchange

LARGE_ITEMS = 1 << 17  # The engine's sum is built for latency, and sends up to 8 bytes for each item.
PIECE_TOKENS = 2048  # A product over fewer tokens would leave part of the GPU idle.


class LargeSums:
    """Uses NCCL, or else MPI. Small sums, and those in a CUDA graph, are left to the engine."""

    def __init__(self, partition: Partition) -> None:
        self._partition, self._exchange = partition, Exchange(partition.sharers, partition.engine.device)

    @staticmethod
    def suit(partition: Partition) -> bool:
        """Without NCCL, the engine's own sum is the faster one within a node."""
        channel = partition.sharers
        return partition.engine.device != "cpu" and (channel.nccl is not None or channel.nodes > 1)

    def __call__(self, tensor: Any) -> Any:
        return self._start(tensor)()

    def of_product(self, product: Callable[[Any], Any], x: Any) -> Any:
        """Each piece of the tokens is summed while the next is computed."""
        if x.ndim < 2 or x.shape[-2] < 2 * PIECE_TOKENS:
            return self(product(x))
        pending = [self._start(product(piece)) for piece in x.tensor_split(x.shape[-2] // PIECE_TOKENS, dim=-2)]
        return torch.cat([finish() for finish in pending], dim=-2)

    def _start(self, tensor: Any) -> Callable[[], Any]:
        if tensor.numel() < LARGE_ITEMS or torch.cuda.is_current_stream_capturing():
            return lambda: self._partition.sum(tensor)
        addends = tensor.detach().contiguous()
        total, nccl = torch.empty_like(addends), self._exchange.channel.nccl
        if nccl:
            fields = addends.data_ptr(), total.data_ptr(), total.numel(), str(total.dtype).removeprefix("torch.")
            finish = self._exchange.queue(lambda stream: nccl.sum(stream, *fields), keep=addends)
        else:
            finish = self._start_by_slices(addends.view(-1), total.view(-1))

        def result() -> Any:
            finish()
            return total

        return result

    def _start_by_slices(self, addends: Any, total: Any) -> Callable[[], None]:
        """Each rank adds up one slice and hands it to the others, so all get the same bits."""
        own, size = self._exchange.channel.rank, self._exchange.channel.size
        slices, totals = addends.tensor_split(size), total.tensor_split(size)
        others, terms = [rank for rank in range(size) if rank != own], addends.new_empty(size, len(slices[own]))
        terms[own] = slices[own]
        scattered = self._exchange.start([(n, slices[n]) for n in others], [(n, terms[n]) for n in others])

        def finish() -> None:
            scattered()
            torch.sum(terms, dim=0, out=totals[own])  # torch adds 16-bit numbers in float32.
            self._exchange.start([(n, totals[own]) for n in others], [(n, totals[n]) for n in others])()

        return finish
