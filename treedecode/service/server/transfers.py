"""Runs saves, loads and checkpoints one at a time, in the background while other requests are served."""

import logging
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...errors import Error, Unavailable
from ..protocol.frames import Frame, error_frame
from .session import SERVER, Request, Session, server_request

if TYPE_CHECKING:
    from ...engine.core import Core

log = logging.getLogger(__name__)
LOADS = ("load", "open_document")
POLL_SECONDS = 0.002
BUSY_POLL_SECONDS = 1  # While rank 0 is still reading or writing, it polls only to learn of failures.


class Transfers:
    def __init__(self, core: "Core", run_on_all_ranks: Callable[[Request], Any], period: float | None) -> None:
        self._core, self._run, self._period = core, run_on_all_ranks, period or math.inf
        self.on_checkpoint: Callable[[bool], None] = lambda begins: None  # It is also called when one has ended.
        self.queue: list[Request] = []
        self._current: Request | None = None
        self._polled_at = self._checkpoint_at = time.monotonic()
        self._checkpoint_pending = self.checkpoint_wanted = False  # SIGUSR1 sets `checkpoint_wanted`.
        self._checkpoint_failure: str | None = None
        self.last_checkpoint_time = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._current or self.queue)

    @property
    def pins_pages(self) -> bool:
        """Whether pages that were freed or overwritten may still be held because they are being written to disk."""
        return self._current is not None and self._current.name not in LOADS

    def forget(self, session: Session) -> None:
        if self._current and self._current.session is session:
            self._current.session = SERVER

    def schedule_checkpoint(self) -> None:
        """Queues a checkpoint if a signal or the period asks for one, unless one is already queued or running."""
        due = self.checkpoint_wanted or time.monotonic() - self._checkpoint_at > self._period
        if due and not self._checkpoint_pending:
            signalled, self.checkpoint_wanted, self._checkpoint_at = self.checkpoint_wanted, False, time.monotonic()
            if not self._queue_checkpoint() and signalled:
                reason = "no sequence has a name" if self._core.storage.state_dir else "there is no --state-dir"
                log.warning("SIGUSR1 asks for a checkpoint, but %s", reason)

    def _queue_checkpoint(self) -> bool:
        if self._core.storage.state_dir:
            self.on_checkpoint(True)
            if self._core.storage.wants_checkpoint:
                self._checkpoint_pending = True
                self.queue.append(server_request("checkpoint"))
            else:
                self.on_checkpoint(False)
        return self._checkpoint_pending

    def advance(self) -> None:
        """Begins the next transfer or checks on the current one. It never waits for the disk."""
        request = self._current or self.queue.pop(0)
        try:
            reply = self._poll(request) if self._current else self._run(request)
        except Unavailable:
            raise
        except Error as error:
            reply = error_frame(error)
        self._current = None if reply else request
        if reply and request.name == "checkpoint":
            self._checkpoint_ended(reply.header.get("message"))
        elif reply:
            request.session.reply(reply)

    def _poll(self, request: Request) -> Frame | None:
        """Returns the reply once the transfer is done."""
        assert self._core.transfer
        if time.monotonic() - self._polled_at < (BUSY_POLL_SECONDS if self._core.transfer.busy_here else POLL_SECONDS):
            return None
        done, sequence = self._run(server_request("advance"))
        self._polled_at = time.monotonic()
        if not done or request.name not in LOADS:
            return Frame({}, []) if done else None
        reply = request.operation.encode_reply(self._core.catalog.handle(sequence))
        if request.arguments["name"] is None and request.session is SERVER:  # Its client has gone.
            self._run(server_request("free", sequence=sequence))
        elif request.arguments["name"] is None:
            request.session.unnamed.add(sequence)
        return reply

    def _checkpoint_ended(self, failure: str | None) -> None:
        self._checkpoint_pending, self._checkpoint_failure, self._checkpoint_at = False, failure, time.monotonic()
        self.on_checkpoint(False)
        if failure:
            log.error("the checkpoint failed, and the one before is kept: %s", failure)
        else:
            self.last_checkpoint_time = time.time()

    def finish(self, checkpoint: bool) -> str | None:
        """Waits for all queued transfers and for a last checkpoint. Returns why that failed, if it did."""
        self._drain()
        if not (checkpoint and self._queue_checkpoint()):
            return None
        self._drain()
        return self._checkpoint_failure

    def _drain(self) -> None:
        while self.busy:
            self.advance()
            time.sleep(POLL_SECONDS)
