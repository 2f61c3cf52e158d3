"""Carries messages between rank 0 and the front process. Neither side ever waits for the other."""

import contextlib
import socket
import struct
from collections.abc import Sequence

import msgspec

from ..transformers.batching.messages import Event, Order
from .messages import Load, Ready, Setup

Carried = Order | Event | Setup | Ready | Load
SIZE = struct.Struct("I")
READ_BYTES = 1 << 18


class Link:
    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self.socket, self._decoder = connected, msgspec.msgpack.Decoder(list[Carried])
        self._incoming, self.unsent = bytearray(), bytearray()
        self.closed = False  # The other side has gone.

    def send(self, messages: Sequence[Carried]) -> None:
        """If something remains `unsent`, call `flush` when the socket is writable."""
        packed = msgspec.msgpack.encode(messages)
        self.unsent += SIZE.pack(len(packed)) + packed
        self.flush()

    def flush(self) -> None:
        try:
            del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.unsent.clear()

    def receive(self) -> list[Carried]:
        """Returns the messages that have arrived whole."""
        with contextlib.suppress(BlockingIOError):
            while not self.closed:
                try:
                    part = self.socket.recv(READ_BYTES)
                except ConnectionError:
                    part = b""
                self._incoming += part
                self.closed = not part
        messages, incoming = [], self._incoming
        while len(incoming) >= SIZE.size and len(incoming) >= (stop := SIZE.size + SIZE.unpack_from(incoming)[0]):
            messages += self._decoder.decode(incoming[SIZE.size : stop])
            del incoming[:stop]
        return messages
