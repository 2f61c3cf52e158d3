"""The server's end of one client's socket."""

import contextlib
import select
import socket
import threading
import time
from collections.abc import Callable

from ...errors import Error, InvalidRequest
from ..protocol import frames, sockets
from ..protocol.frames import Frame, ProtocolError, error_frame
from .budget import MemoryBudget
from .session import Session

WORKING = frames.encode(Frame({"working": True}, []))


class Connection:
    """Never blocks: bytes that the socket cannot take yet wait in the outbox. `authenticate` raises on a bad hello."""

    def __init__(
        self,
        accepted: socket.socket,
        poller: select.epoll,
        authenticate: Callable[["Connection", frames.Header], None],
        request_budget: MemoryBudget,
        reply_budget: MemoryBudget,
    ) -> None:
        sockets.configure(accepted)
        self.socket, self._poller, self._authenticate = accepted, poller, authenticate
        self._request_budget, self._reply_budget = request_budget, reply_budget
        self.reader = sockets.FrameReader(accepted, frames.HELLO)
        self._outbox: list[frames.Part] = []
        self._lock = threading.RLock()  # Heartbeats are sent from another thread.
        self._events = select.EPOLLIN
        self._reply_pending = self._reply_in_outbox = self.paused = self.authenticated = self.closed = False
        self.session = Session(self.reply)
        self.opened = self.last_active = time.monotonic()
        poller.register(accepted, self._events)

    @property
    def waits_for_client(self) -> bool:
        """Whether the client has yet to send the rest of a request, or to read the rest of a reply."""
        return (self.reader.in_mid_frame and not self.paused) or bool(self._outbox)

    def receive(self) -> Frame | None:
        """Reads what has arrived, and returns the request if that completes one."""
        self.last_active = time.monotonic()
        try:
            arrived = self.reader.receive()
            if len(arrived) + self.reader.in_mid_frame + (self._reply_pending or self._reply_in_outbox) > 1:
                raise ProtocolError("a request was sent before the reply to the last one had been read")
            if not arrived:
                self.reserve_memory()
            elif self.authenticated:
                self._reply_pending, self.session.requested_at = True, self.last_active
                return arrived[0]
            else:
                self._authenticate(self, arrived[0].header)
                self.reply(Frame({"version": frames.VERSION}, []))
                self.authenticated, self.reader.limits = True, frames.REQUEST
        except (OSError, EOFError):
            self.closed = True
        except (ProtocolError, Error) as error:
            self.send_last_error(error if isinstance(error, Error) else InvalidRequest(str(error)))
        return None

    def reserve_memory(self, urgent: bool = False) -> None:
        """Pauses reading until the budget has room for the incoming request. TCP's flow control stalls the client."""
        paused = not self._request_budget.acquire(self, self.reader.unfinished_bytes, urgent)
        if paused != self.paused:
            self.paused, self.last_active = paused, time.monotonic()
            self.flush()

    def reply(self, frame: Frame) -> None:
        with self._lock:
            self._outbox += frames.encode(frame)
            self._reply_pending, self._reply_in_outbox = False, True
            self.flush()
        self._request_budget.release(self)

    def send_last_error(self, error: Error) -> None:
        self.reply(error_frame(error))
        self.closed = True

    def flush(self) -> None:
        with self._lock:
            try:
                if sockets.send_some(self.socket, self._outbox):
                    self.last_active = time.monotonic()
            except OSError:
                self._outbox.clear()  # The socket now polls as failed, and the event loop will drop it.
            if self._reply_in_outbox and not self._outbox:
                self._reply_in_outbox = False
                self._reply_budget.release(self.session)
            events = (0 if self.paused else select.EPOLLIN) | (select.EPOLLOUT if self._outbox else 0)
            if events != self._events:
                self._events = events
                self._poller.modify(self.socket, events)

    def send_heartbeat(self, quiet_seconds: float) -> None:
        """Tells a waiting client that the service is alive, even if its request has not been read yet."""
        with self._lock:
            recently_active = time.monotonic() - self.last_active < quiet_seconds
            if recently_active or not self.authenticated or self.closed or self._outbox:
                return
            with contextlib.suppress(OSError):  # Peeking raises when there is nothing to read.
                if self._reply_pending or self.paused or self.socket.recv(1, socket.MSG_PEEK):
                    self._outbox += WORKING
                    self.flush()

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._poller.unregister(self.socket)
            self.socket.close()
        self._request_budget.release(self)
        del self.session.reply  # This reference cycle would keep the buffers until the garbage collector runs.
