"""Moves a prefill's large tensors between ranks, on streams of their own, so that a GPU can compute meanwhile."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from ..engine.partition import Channel

PIECE_BYTES = 4 << 20  # While MPI carries one piece, the next comes from the GPU and the last goes to it.
Parcels = list[tuple[int, Any]]  # Each is another rank and a contiguous tensor.
Finish = Callable[[], None]


def _bytes(tensor: Any) -> Any:
    return tensor.view(-1).view(torch.uint8)


class Exchange:
    """All ranks of the channel must start the same transfers, and finish them in the same order."""

    def __init__(self, channel: Channel, device: Any) -> None:
        self.channel, self._on_gpu = channel, torch.device(device).type == "cuda"
        if self._on_gpu:
            self._outward, self._inward = (torch.cuda.Stream(device, priority=-1) for _ in range(2))

    def start(self, sends: Parcels, receives: Parcels) -> Finish:
        """The tensors must be left alone until the function that this returns has been called."""
        sends, receives = ([(rank, _bytes(x)) for rank, x in parcels if x.numel()] for parcels in (sends, receives))
        if not self._on_gpu:
            return lambda: self._swap(sends, receives)
        if not (nccl := self.channel.nccl):
            return self._through_host(sends, receives)
        spans = [[(rank, x.data_ptr(), len(x)) for rank, x in parcels] for parcels in (sends, receives)]
        return self.queue(lambda stream: nccl.swap(stream, *spans), keep=(sends, receives))

    def queue(self, call: Callable[[int], None], keep: Any) -> Finish:
        """Queues a call of NCCL behind the current stream's work. `keep` has the tensors that it uses."""
        self.channel.meet()
        self._outward.wait_stream(torch.cuda.current_stream())
        call(self._outward.cuda_stream)
        done = self._outward.record_event()
        return lambda _=keep: done.wait()  # type: ignore[misc]

    def _swap(self, sends: Parcels, receives: Parcels) -> None:
        self.channel.swap(*([(rank, x.numpy()) for rank, x in parcels] for parcels in (sends, receives)))

    def _through_host(self, sends: Parcels, receives: Parcels) -> Finish:
        ready, staged = torch.cuda.current_stream().record_event(), []
        self._outward.wait_event(ready)
        with torch.cuda.stream(self._outward):
            for pieces in _rounds(sends):
                copies = {piece.data_ptr(): piece for _, piece in pieces}  # Several ranks may get the same one.
                copies = {key: _pinned(piece).copy_(piece, non_blocking=True) for key, piece in copies.items()}
                staged.append(([(rank, copies[x.data_ptr()]) for rank, x in pieces], self._outward.record_event()))

        def finish(_: Parcels = sends) -> None:
            self._inward.wait_event(ready)  # Until then the targets' memory may still have another use.
            with torch.cuda.stream(self._inward):
                for outgoing, targets in itertools.zip_longest(staged, _rounds(receives)):
                    parcels, on_host = outgoing or ([], ready)
                    self._carry(parcels, on_host, targets or [])
            torch.cuda.current_stream().wait_stream(self._inward)

        return finish

    def _carry(self, outgoing: Parcels, on_host: Any, targets: Parcels) -> None:
        incoming = [(rank, _pinned(target)) for rank, target in targets]
        on_host.synchronize()
        self._swap(outgoing, incoming)
        for (_, target), (_, arrived) in zip(targets, incoming, strict=True):
            target.copy_(arrived, non_blocking=True)


def _pinned(like: Any) -> Any:
    return torch.empty(len(like), dtype=torch.uint8, pin_memory=True)


def _rounds(parcels: Parcels) -> list[Parcels]:
    """Round i has piece i of each tensor."""
    starts = range(0, max((len(x) for _, x in parcels), default=0), PIECE_BYTES)
    return [[(rank, x[start : start + PIECE_BYTES]) for rank, x in parcels if start < len(x)] for start in starts]
