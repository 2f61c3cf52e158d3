"""Rank 0's event loop: sockets in, requests to the dispatcher."""

import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable

from ..errors import Unavailable
from .connection import Connection
from .dispatcher import Dispatcher, Request

log = logging.getLogger(__name__)
SPIN_SECONDS = 2e-3  # a decoding client is back sooner than this, and waking from sleep would slow it
TICK_SECONDS = 0.1
HELLO_SECONDS = 10
STALLED_UPLOAD_SECONDS = 60


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise Unavailable(f"cannot listen on {host}:{port} ({error.strerror}): change --host or --port") from error
    listener.setblocking(False)
    return listener


class Server:
    """`on_tick` runs ten times a second on another thread, also while a step does."""

    def __init__(
        self, listener: socket.socket, token: str, dispatcher: Dispatcher, on_tick: Callable[[], None]
    ) -> None:
        self._listener, self._token, self._dispatcher, self._on_tick = listener, token, dispatcher, on_tick
        self._poller = select.epoll()
        self._poller.register(listener, select.EPOLLIN)
        self._connections: dict[int, Connection] = {}

    def run(self) -> None:
        """Serves until the dispatcher is told to stop."""
        finished = threading.Event()
        ticker = threading.Thread(target=self._tick, args=(finished,), daemon=True)
        ticker.start()
        try:
            self._loop()
        finally:
            finished.set()
            ticker.join()

    def close(self, reason: str) -> None:
        self._listener.close()
        for connection in self._connections.values():
            connection.dismiss(Unavailable(reason))
            connection.close()

    def _loop(self) -> None:
        last_event = last_sweep = time.monotonic()
        while not self._dispatcher.stopping:
            spinning = time.monotonic() - last_event < SPIN_SECONDS
            events = self._poller.poll(0 if spinning else TICK_SECONDS)
            if events or self._dispatcher.waiting:
                self._dispatcher.serve(self._collect(events))
            if events:
                last_event = time.monotonic()
            elif spinning:
                os.sched_yield()
            if time.monotonic() - last_sweep > 1:
                last_sweep = time.monotonic()
                self._sweep({descriptor for descriptor, _ in self._poller.poll(0)})

    def _collect(self, events: list[tuple[int, int]]) -> list[Request]:
        requests = []
        for descriptor, mask in events:
            connection = self._connections.get(descriptor)
            if connection is None:
                self._accept()
                continue
            if mask & select.EPOLLOUT:
                connection.flush()
            frame = connection.receive() if mask != select.EPOLLOUT else None
            if connection.closed:
                self._drop(descriptor)
            elif frame:
                requests.append((connection.session, frame))
        return requests

    def _accept(self) -> None:
        try:
            accepted, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError as error:
            log.warning("cannot accept a connection: %s", error.strerror)
            self._poller.modify(self._listener, 0)  # until the next sweep, or this would spin
            return
        self._connections[accepted.fileno()] = Connection(accepted, self._poller, self._token)

    def _drop(self, descriptor: int) -> None:
        connection = self._connections.pop(descriptor)
        connection.close()
        self._dispatcher.disconnect(connection.session)

    def _sweep(self, readable: set[int]) -> None:
        """Dismisses clients that never said hello, and silent ones whose upload keeps others waiting."""
        self._poller.modify(self._listener, select.EPOLLIN)
        blockers = {blocker for _, frame in self._dispatcher.waiting for blocker in self._dispatcher.blockers(frame)}
        now = time.monotonic()
        for descriptor, connection in list(self._connections.items()):
            mute = not connection.greeted and now - connection.opened > HELLO_SECONDS
            stalled = connection.session in blockers and now - connection.last_active > STALLED_UPLOAD_SECONDS
            if (mute or stalled) and descriptor not in readable:
                connection.dismiss(Unavailable("the client was silent for too long, and any open upload is undone"))
                self._drop(descriptor)

    def _tick(self, finished: threading.Event) -> None:
        while not finished.wait(TICK_SECONDS):
            for connection in list(self._connections.values()):
                connection.reassure(TICK_SECONDS)
            self._on_tick()
