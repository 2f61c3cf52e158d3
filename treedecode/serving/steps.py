"""Keeps the ranks' schedulers in step. Rank 0 samples and times, and tells the others what it has found."""

import time
from collections.abc import Callable

import msgspec

from ..service.protocol.frames import RELAYED, Frame
from ..service.tenant import TENANT_OP
from ..transformers.batching.copies import download
from ..transformers.batching.messages import Event, Logprobs, Order
from ..transformers.batching.sampling import Sampler
from ..transformers.batching.scheduler import Scheduler
from .pace import Pace
from .saved_prefixes import SavedPrefixes
from .stored_documents import StoredDocuments

PIECE_BYTES = RELAYED.header_bytes // 2  # Long prompts take several frames.


class Turn(msgspec.Struct, array_like=True):
    """All that a step depends on. With `saving`, it only prepares for a checkpoint or clears up after one."""

    tokens: list[int]
    orders: list[Order] = []
    budget: float = 0
    saving: bool | None = None


class Steps:
    def __init__(self, scheduler: Scheduler, saved: SavedPrefixes, documents: StoredDocuments) -> None:
        self.scheduler, self._saved, self._documents = scheduler, saved, documents
        self._decoder, self._received = msgspec.msgpack.Decoder(Turn), bytearray()

    def follow(self, frame: Frame) -> None:
        self._received += frame.header["piece"]
        if not frame.header["more"]:
            turn, self._received = self._decoder.decode(self._received), bytearray()
            if self._begin(turn):
                self.scheduler.prefill(turn.budget)
                if (logits := self.scheduler.decode()) is not None:
                    wait_for_step = download(logits[0, :1])
                    self.scheduler.run_ahead(None)
                    wait_for_step()  # Waiting for rank 0 instead, it would fall asleep.
            self.scheduler.events.clear()

    def _begin(self, turn: Turn, logprobs: list[Logprobs | None] | None = None) -> bool:
        """Returns whether the model is to run."""
        self.scheduler.accept(turn.tokens, logprobs)
        if turn.saving is None:
            self.scheduler.take(self._documents.admit(turn.orders))
        elif turn.saving:
            self.scheduler.reservations.prepare_for_checkpoint()
            self._saved.name_all()
        else:
            self._saved.free_names()
            self.scheduler.reservations.retry_waiting()
        return turn.saving is None


class LeadingSteps(Steps):
    def __init__(
        self,
        scheduler: Scheduler,
        saved: SavedPrefixes,
        documents: StoredDocuments,
        sampler: Sampler,
        broadcast: Callable[[Frame], None] | None,
        report: Callable[[list[Event]], None],
    ) -> None:
        super().__init__(scheduler, saved, documents)
        self._sampler, self._broadcast, self._report, self._pace = sampler, broadcast, report, Pace()
        self._decoding_since = 0.0

    def wait(self) -> None:
        """Waits for the last step's tokens. Orders that arrive until then still join the next."""
        self._tokens, self._logprobs = self._sampler.finish()
        if self._tokens:
            self._pace.decoded(time.monotonic() - self._decoding_since)

    def run(self, orders: list[Order], saving: bool | None = None) -> bool:
        """`wait` must come first. Returns whether anything has happened."""
        scheduler, turn = self.scheduler, Turn(self._tokens, orders, self._pace.budget(bool(self._tokens)), saving)
        if self._broadcast:
            data = msgspec.msgpack.encode(turn)
            for start in range(0, len(data), PIECE_BYTES):
                stop = start + PIECE_BYTES
                self._broadcast(Frame({"op": TENANT_OP, "piece": data[start:stop], "more": stop < len(data)}, []))
        runs_model = self._begin(turn, self._logprobs)
        has_news = self._flush()
        if not runs_model:
            return has_news
        started = time.monotonic()
        if work := scheduler.prefill(turn.budget):
            self._pace.prefilled(work, turn.budget, time.monotonic() - started)
        self._decoding_since = time.monotonic()
        if (logits := scheduler.decode()) is not None:
            scheduler.run_ahead(self._sampler.start(scheduler.decoding, logits))
        return self._flush() or has_news or bool(work or scheduler.decoding) or self._documents.is_busy

    def _flush(self) -> bool:
        events, self.scheduler.events = self.scheduler.events, []
        if events:
            self._report(events)
        return bool(events)
