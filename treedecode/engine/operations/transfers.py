"""Saving and loading. A transfer advances in small steps, so that a service can answer clients in between."""

from typing import Any

from ...api.driver import Handle
from ...snapshot.transfer import Steps, Transfer
from ..rank import Rank, bookkeeping

POLL_SECONDS = 0.005


class Transfers(Rank):
    @bookkeeping
    def begin_transfer(self, steps: Steps) -> None:
        """`advance_transfer` must follow until it is done. Other operations may come between."""
        self.enter("a save or load")
        self.transfer = Transfer(steps, self.topology.gather)

    @bookkeeping
    def advance_transfer(self, patience: float) -> tuple[bool, Any]:
        """Returns whether it is done, and its result."""
        self.backend.enter(None)
        transfer = self.transfer
        assert transfer
        try:
            done = transfer.advance(patience)
        except BaseException:
            self.abandon_transfer()
            raise
        self.transfer = None if done else transfer
        return done, transfer.result

    def abandon_transfer(self) -> None:
        if self.transfer:
            self.transfer.abandon()
            self.transfer = None

    def finish_transfer(self) -> Any:
        result = None
        while self.transfer:
            result = self.advance_transfer(POLL_SECONDS)[1]
        return result

    def run_transfer(self, steps: Steps) -> Any:
        try:
            self.finish_transfer()  # A document may be being saved in the background.
            self.begin_transfer(steps)
            return self.finish_transfer()
        finally:
            self.abandon_transfer()  # Ctrl-C may have left it open.

    def saving(self, sequence: int, snapshot: str) -> Steps:
        yield from self.storage.save(self.record(sequence), snapshot)

    def checkpointing(self) -> Steps:
        self.captured.pull([record for record in self.captured.entries if record.name], report_failure=False)
        yield None  # A transfer needs one step, and there may be nothing to write.
        yield from self.storage.checkpoint()

    def save(self, sequence: int, snapshot: str) -> None:
        self.run_transfer(self.saving(sequence, snapshot))

    def load(self, snapshot: str, name: str | None) -> Handle:
        return self.catalog.handle(self.run_transfer(self.storage.load(snapshot, name)))
