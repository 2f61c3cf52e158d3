"""A client's connection. It sends one request at a time, and gives up if the service falls silent."""

import contextlib
import os
import select
import socket
import struct
import time
from typing import Any

from ...errors import BY_NAME, Error, Unavailable
from ..protocol import frames, sockets
from ..protocol.frames import Frame
from ..protocol.operations import OPERATIONS

SPIN_SECONDS = 5e-4  # Waking a sleeping process can take as long as a short step.
RESET_ON_CLOSE = struct.pack("2i", 1, 0)


class Channel:
    def __init__(self, host: str, port: int, token: str, timeout: float) -> None:
        self._address, self._timeout = f"{host}:{port}", timeout
        try:
            self._socket = socket.create_connection((host, port), timeout)
        except (OSError, UnicodeError) as error:
            raise Unavailable(f"no service answers at {self._address} ({error}): is it running?") from error
        sockets.configure(self._socket)
        self._reader = sockets.FrameReader(self._socket, frames.REPLY)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._spin, self._pid = False, os.getpid()
        self._close_reason: str | None = None
        try:
            self.request(Frame({"op": "hello", "version": frames.VERSION, "token": token}, []))
        except Error:
            self.close()
            raise

    def call(self, op: str, **arguments: Any) -> Any:
        return OPERATIONS[op].decode_reply(self.request(OPERATIONS[op].encode_request(**arguments)))

    def request(self, frame: Frame) -> Frame:
        """Returns the reply, whose arrays are valid only until the next request."""
        if self._close_reason:
            raise Unavailable(self._close_reason)
        if os.getpid() != self._pid:
            raise Unavailable("this client belongs to the process that was forked: connect again in this one")
        parts = frames.encode(frame)
        try:
            reply = self._exchange(parts)
        except BaseException as error:
            # The reply may still come, and must not be taken for another request's, so the connection is closed.
            # A TCP reset also discards a request that is still on its way, which could otherwise run after a retry.
            with contextlib.suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
            self.close(f"the connection to {self._address} was lost ({str(error) or repr(error)}): connect again")
            if isinstance(error, OSError | EOFError | frames.ProtocolError):
                raise Unavailable(self._close_reason) from error
            raise
        if "error" in reply.header:
            raise BY_NAME.get(reply.header["error"], Error)(reply.header.get("message"))
        return reply

    def _exchange(self, parts: list[frames.Part]) -> Frame:
        sockets.send_some(self._socket, parts)
        start = time.monotonic()
        while True:
            if parts or not self._spin_until_readable(start):
                self._sleep_until_ready(select.POLLIN | select.POLLOUT if parts else select.POLLIN)
                sockets.send_some(self._socket, parts)
            for frame in self._reader.receive():
                if "working" not in frame.header:
                    self._spin = time.monotonic() - start < SPIN_SECONDS
                    return frame

    def _spin_until_readable(self, start: float) -> bool:
        while self._spin and time.monotonic() - start < SPIN_SECONDS:
            if self._poll.poll(0):
                return True
            os.sched_yield()
        return False

    def _sleep_until_ready(self, events: int) -> None:
        self._poll.modify(self._socket, events)
        if not self._poll.poll(1000 * self._timeout):
            raise TimeoutError(f"the service was silent for the timeout of {self._timeout:g} s")
        self._poll.modify(self._socket, select.POLLIN)

    def close(self, reason: str = "the client is closed") -> None:
        self._close_reason = self._close_reason or reason
        self._socket.close()
