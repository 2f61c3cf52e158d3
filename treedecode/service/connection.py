"""The service's end of one client's socket."""

import contextlib
import hmac
import select
import socket
import threading
import time
from collections.abc import Callable

from .. import checks
from ..errors import Error, InvalidRequest, Unauthorized
from . import protocol
from .protocol import Frame, ProtocolError
from .session import Session, error_frame

WORKING = protocol.encode({"working": True}, [])


class Connection:
    """Never blocks: what the socket does not take waits in the outbox until it can.

    `admit` is called once the token has been checked, and may refuse.
    """

    def __init__(
        self, accepted: socket.socket, poller: select.epoll, token: str, admit: Callable[["Connection"], None]
    ) -> None:
        protocol.tune(accepted)
        self.socket, self._poller, self._token, self._admit = accepted, poller, token, admit
        self._reader = protocol.FrameReader(accepted, protocol.HELLO)
        self._outbox: list[protocol.Part] = []
        self._sending = threading.Lock()  # heartbeats come from another thread
        self._watches_output = self._owed_reply = self._reply_in_outbox = False
        self.session = Session(self.reply)
        self.greeted = self.closed = False
        self.opened = self.last_active = time.monotonic()
        poller.register(accepted, select.EPOLLIN)

    @property
    def holds_buffers(self) -> bool:
        return self._reader.in_mid_frame or bool(self._outbox)

    def receive(self) -> Frame | None:
        """Reads what has come, and returns the request if that completes one."""
        self.last_active = time.monotonic()
        try:
            frames = self._reader.receive()
            if not frames:
                return None
            if len(frames) > 1 or self._owed_reply or self._reply_in_outbox:
                raise ProtocolError("a request was sent before the reply to the last one had been read")
            if self.greeted:
                self._owed_reply, self.session.asked_at = True, self.last_active
                return frames[0]
            self._greet(frames[0])
        except (OSError, EOFError):
            self.closed = True
        except ProtocolError as error:
            self.dismiss(InvalidRequest(str(error)))
        except Error as error:
            self.dismiss(error)
        return None

    def _greet(self, frame: Frame) -> None:
        token, version = frame.header.get("token"), frame.header.get("version")
        if frame.header.get("op") != "hello" or not isinstance(token, str):
            raise Unauthorized("a connection must begin with a hello that carries the token")
        if not hmac.compare_digest(token.encode(), self._token.encode()):
            raise Unauthorized("the token is wrong: take it from the endpoint file of the running service")
        if version != protocol.VERSION:
            raise InvalidRequest(
                f"the service speaks protocol version {protocol.VERSION}, not {checks.shown(version)}: upgrade it"
            )
        self._admit(self)
        self.reply(Frame({"version": protocol.VERSION}, []))
        self.greeted, self._reader.limits = True, protocol.REQUEST

    def reply(self, frame: Frame) -> None:
        with self._sending:
            self._outbox += protocol.encode(frame.header, frame.arrays)
            self._owed_reply, self._reply_in_outbox = False, True
            self._flush()

    def dismiss(self, error: Error) -> None:
        self.reply(error_frame(error))
        self.closed = True

    def flush(self) -> None:
        with self._sending:
            self._flush()

    def _flush(self) -> None:
        self.last_active = time.monotonic()
        try:
            protocol.send_some(self.socket, self._outbox)
        except OSError:
            self._outbox.clear()  # the socket now polls as failed, and `receive` will find it so
        if not self._outbox:
            self._reply_in_outbox = False
        if bool(self._outbox) != self._watches_output:
            self._watches_output = bool(self._outbox)
            self._poller.modify(self.socket, select.EPOLLIN | select.EPOLLOUT if self._outbox else select.EPOLLIN)

    def reassure(self, quiet_seconds: float) -> None:
        """Tells a client that has waited so long, or whose request is still unread, that the service is at work."""
        with self._sending:
            if not self.greeted or self.closed or self._outbox or time.monotonic() - self.last_active < quiet_seconds:
                return
            with contextlib.suppress(OSError):  # peeking raises when there is nothing to read
                if self._owed_reply or self.socket.recv(1, socket.MSG_PEEK):
                    self._outbox += WORKING
                    self._flush()

    def close(self) -> None:
        with self._sending:
            self.closed = True
            self._poller.unregister(self.socket)
            self.socket.close()
        del self.session.reply  # a cycle, which would keep the buffers until the collector comes
