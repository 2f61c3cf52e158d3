"""Reads and writes frames on a non-blocking socket."""

import socket

import numpy as np

from .frames import PREFIX, SMALL_BYTES, Frame, FrameCache, Limits, Part, decode, frame_size

KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}  # It gives up after 2 minutes.


class FrameReader:
    """Assembles frames from a non-blocking socket. A small frame's arrays last only until the next `receive`."""

    def __init__(self, connection: socket.socket, limits: Limits) -> None:
        self._socket, self.limits = connection, limits
        self._inbox, self._received = memoryview(bytearray(SMALL_BYTES)), 0
        self.cache = FrameCache(self._inbox)
        self._buffer = self._inbox  # A frame that is larger than the inbox gets a buffer of its own.
        self.unfinished_bytes = 0  # The size of the partly received frame, known before its buffer is allocated.

    @property
    def in_mid_frame(self) -> bool:
        return self._received > 0

    def receive(self) -> list[Frame]:
        """Reads once, and returns the frames that are then complete. Raises `EOFError` when the peer has closed."""
        if self.unfinished_bytes > len(self._buffer):
            self._buffer = np.empty(self.unfinished_bytes, np.uint8).data
            self._buffer[: self._received] = self._inbox[: self._received]
        buffer, frames = self._buffer, []
        self._received += self._read_into(buffer[self._received : self.limits.frame_bytes])
        if buffer is not self._inbox:
            whole = decode(buffer) if self._received == len(buffer) else None
        else:
            whole = self.cache.frame(self.limits, self._received) if self._received >= PREFIX.size else None
        if whole:
            self._buffer, self._received, self.unfinished_bytes = self._inbox, 0, 0
            return [whole]
        while self._received >= PREFIX.size and (size := frame_size(buffer, self.limits)) <= self._received:
            frames.append(decode(memoryview(bytearray(buffer[:size]))))
            self._received -= size
            buffer[: self._received] = buffer[size : size + self._received]
        self.unfinished_bytes = size if self._received >= PREFIX.size else 0
        return frames

    def _read_into(self, buffer: memoryview) -> int:
        try:
            count = self._socket.recv_into(buffer)
        except BlockingIOError:
            return 0
        if not count:
            raise EOFError("the connection was closed")
        return count


def send_some(connection: socket.socket, parts: list[Part]) -> bool:
    """Sends as much as possible without blocking, and removes it from `parts`. Returns whether anything was sent."""
    sent = 0
    try:
        while parts and (sent := connection.send(parts[0])) == len(parts[0]):
            del parts[0]
        if parts:
            parts[0] = memoryview(parts[0])[sent:]
    except BlockingIOError:
        pass
    return sent > 0


def configure(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    connection.setblocking(False)
