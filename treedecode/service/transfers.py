"""Saves, loads and checkpoints on rank 0: one at a time, in steps between which other requests are served."""

import collections
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..errors import Error, Unavailable
from . import commands
from .protocol import Frame
from .session import Request, Session, error_frame

if TYPE_CHECKING:
    from ..engine.core import Core

log = logging.getLogger(__name__)
POLL_SECONDS = 0.002
BUSY_POLL_SECONDS = 1  # while this rank is at work anyway, only to learn of another's failure


class Transfers:
    """`everywhere` runs a frame on all ranks."""

    def __init__(self, core: "Core", everywhere: Callable[[Frame], Frame], checkpoint_every: float | None) -> None:
        self._core, self._everywhere, self._period = core, everywhere, checkpoint_every
        self.queue: collections.deque[Request] = collections.deque()
        self._current: Request | None = None
        self._orphaned = False  # the client of the current one has gone
        self._polled_at = self._checkpoint_at = time.monotonic()
        self._itself = Session(self._checkpoint_ended)
        self._checkpoint_reply: Frame | None = Frame({}, [])  # None while one is queued or running
        self.checkpoint_wanted = False  # a signal handler sets this
        self.last_checkpoint_time = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._current or self.queue)

    @property
    def pins_pages(self) -> bool:
        """Whether pages that have been freed or overwritten may still be held, for writing them."""
        return self._current is not None and self._current[1].header["op"] != "load"

    def forget(self, session: Session) -> None:
        self.queue = collections.deque(request for request in self.queue if request[0] is not session)
        self._orphaned |= self._current is not None and self._current[0] is session

    def schedule_checkpoint(self) -> None:
        """If a signal or the period asks for one. What a running one has missed goes into the next."""
        due = self._period is not None and time.monotonic() - self._checkpoint_at > self._period
        if (due or self.checkpoint_wanted) and self._checkpoint_reply:
            signalled, self.checkpoint_wanted, self._checkpoint_at = self.checkpoint_wanted, False, time.monotonic()
            if not self._queue_checkpoint() and signalled:
                reason = "no sequence has a name" if self._core.storage.state_dir else "there is no --state-dir"
                log.warning("SIGUSR1 asks for a checkpoint, but %s", reason)

    def _queue_checkpoint(self) -> bool:
        if self._core.storage.wants_checkpoint:
            self._checkpoint_reply = None
            self.queue.append((self._itself, Frame({"op": "checkpoint"}, [])))
        return self._checkpoint_reply is None

    def _checkpoint_ended(self, reply: Frame) -> None:
        self._checkpoint_reply, self._checkpoint_at = reply, time.monotonic()
        if "error" in reply.header:
            log.error("the checkpoint failed, and the one before is kept: %s", reply.header["message"])
        else:
            self.last_checkpoint_time = time.time()

    def advance(self) -> None:
        """Begins the next one or takes the current one further, and never waits for the disk."""
        try:
            if self._current:
                self._poll(*self._current)
            elif self.queue:
                self._current, self._orphaned = self.queue.popleft(), False
                self._everywhere(self._current[1])
        except Unavailable:
            raise
        except Error as error:
            self._end(error_frame(error))

    def _poll(self, session: Session, request: Frame) -> None:
        assert self._core.transfer
        if time.monotonic() - self._polled_at < (BUSY_POLL_SECONDS if self._core.transfer.busy_here else POLL_SECONDS):
            return
        progress = self._everywhere(Frame({"op": "advance"}, [])).header
        self._polled_at = time.monotonic()
        if progress["done"] and request.header["op"] == "load":
            self._end_load(session, progress["result"], request.header.get("name"))
        elif progress["done"]:
            self._end(Frame({}, []))

    def _end_load(self, session: Session, sequence: int, name: str | None) -> None:
        self._end(commands.handle_frame(self._core.handle(sequence)))
        if name is None and self._orphaned:
            self._everywhere(Frame({"op": "free", "sequences": [sequence]}, []))
        elif name is None:
            session.unnamed.add(sequence)

    def _end(self, reply: Frame) -> None:
        assert self._current
        session, self._current = self._current[0], None
        if not self._orphaned:
            session.reply(reply)

    def finish(self, checkpoint: bool) -> str | None:
        """Waits for all that were asked for, and for a last checkpoint. Returns why that failed, if it did."""
        self._drain()
        if not (checkpoint and self._queue_checkpoint()):
            return None
        self._drain()
        assert self._checkpoint_reply
        return self._checkpoint_reply.header.get("message")

    def _drain(self) -> None:
        while self.busy:
            self.advance()
            time.sleep(POLL_SECONDS)
