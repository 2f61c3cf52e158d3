"""Rank 0's event loop: sockets in, requests to the dispatcher."""

import logging
import os
import resource
import select
import socket
import threading
import time
from collections.abc import Callable

from ..errors import Unavailable
from .connection import Connection
from .dispatcher import Dispatcher
from .session import Request
from .transfers import POLL_SECONDS

log = logging.getLogger(__name__)
SPIN_SECONDS = 2e-3  # a decoding client is back sooner than this, and waking from sleep would slow it
TICK_SECONDS = 0.1
HELLO_SECONDS = 10
BLOCKING_UPLOAD_SECONDS = 60
STALLED_FRAME_SECONDS = 600
MAX_CLIENTS = 1024
MAX_STRANGERS = 256  # connections that have yet to show the token


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=MAX_CLIENTS)
    except OSError as error:
        raise Unavailable(f"cannot listen on {host}:{port} ({error.strerror}): change --host or --port") from error
    listener.setblocking(False)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * MAX_CLIENTS)), hard))
    return listener


class Server:
    def __init__(self, listener: socket.socket, token: str, dispatcher: Dispatcher) -> None:
        self._listener, self._token, self._dispatcher = listener, token, dispatcher
        self._poller = select.epoll()
        self._poller.register(listener, select.EPOLLIN)
        self._connections: dict[int, Connection] = {}
        self._strangers: dict[Connection, None] = {}  # oldest first
        self._last_event = time.monotonic()

    @property
    def clients(self) -> int:
        return len(self._connections) - len(self._strangers)

    def run(self, between_requests: Callable[[], None], on_tick: Callable[[], None]) -> None:
        """Serves until the dispatcher has stopped. Both functions are called about ten times a second, and
        `on_tick` on another thread, so also during a long step."""
        finished = threading.Event()
        ticker = threading.Thread(target=self._tick, args=(finished, on_tick), daemon=True)
        ticker.start()
        try:
            self._loop(between_requests)
        finally:
            finished.set()
            ticker.join()

    def close(self, reason: str) -> None:
        self._listener.close()
        while self._connections:
            _, connection = self._connections.popitem()
            connection.dismiss(Unavailable(reason))
            connection.close()

    def _loop(self, between_requests: Callable[[], None]) -> None:
        dispatcher, last_sweep = self._dispatcher, time.monotonic()
        while not dispatcher.stopped:
            now, has_work = time.monotonic(), dispatcher.has_work
            if now - last_sweep > TICK_SECONDS:
                last_sweep = now
                self._sweep()
                between_requests()
                continue
            spinning = now - self._last_event < SPIN_SECONDS
            events = self._poller.poll(0 if spinning else POLL_SECONDS if has_work else TICK_SECONDS)
            if events or has_work:
                dispatcher.serve(self._collect(events))
            if events:
                self._last_event = time.monotonic()
            elif spinning:
                os.sched_yield()

    def _collect(self, events: list[tuple[int, int]]) -> list[Request]:
        requests, knocked = [], False
        for descriptor, mask in events:
            connection = self._connections.get(descriptor)
            if connection is None:
                knocked = True
                continue
            if mask & (select.EPOLLERR | select.EPOLLHUP):  # its client has given up on whatever is unread
                self._drop(connection)
                continue
            if mask & select.EPOLLOUT:
                connection.flush()
            frame = connection.receive() if mask & select.EPOLLIN else None
            if connection.closed:
                self._drop(connection)
            elif frame:
                requests.append((connection.session, frame))
        if knocked:
            self._accept()
        return requests

    def _accept(self) -> None:
        try:
            accepted, _ = self._listener.accept()
            connection = Connection(accepted, self._poller, self._token, self._admit)
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            log.warning("cannot accept a connection: %s", error.strerror)
            self._poller.modify(self._listener, 0)  # until the next sweep, or this would spin
            return
        self._connections[accepted.fileno()], self._strangers[connection] = connection, None
        if len(self._strangers) > MAX_STRANGERS:
            self._dismiss(next(iter(self._strangers)), "too many connections have not said hello")

    def _admit(self, connection: Connection) -> None:
        if self.clients >= MAX_CLIENTS:
            raise Unavailable(f"the service has {MAX_CLIENTS} clients, which is its limit: close some")
        del self._strangers[connection]

    def _dismiss(self, connection: Connection, reason: str) -> None:
        if connection.greeted:
            log.warning("dropped a client: %s", reason)
        connection.dismiss(Unavailable(reason))
        self._drop(connection)

    def _drop(self, connection: Connection) -> None:
        del self._connections[connection.socket.fileno()]
        self._strangers.pop(connection, None)
        self._dispatcher.disconnect(connection.session)
        connection.close()

    def _sweep(self) -> None:
        """Dismisses the silent clients that hold something."""
        self._poller.modify(self._listener, select.EPOLLIN)
        blockers, now = self._dispatcher.blocking_sessions(), time.monotonic()
        ready = {descriptor for descriptor, _ in self._poller.poll(0)}  # a long step must not count against them
        for descriptor, connection in list(self._connections.items()):
            silence = 0 if descriptor in ready else now - connection.last_active
            if not connection.greeted and silence and now - connection.opened > HELLO_SECONDS:
                self._dismiss(connection, f"there was no hello within {HELLO_SECONDS} s")
            elif silence > BLOCKING_UPLOAD_SECONDS and connection.session in blockers:
                self._dismiss(connection, "its upload fell silent while others waited, and has been undone")
            elif silence > STALLED_FRAME_SECONDS and connection.holds_buffers:
                self._dismiss(connection, f"it stopped in the middle of a frame for {STALLED_FRAME_SECONDS} s")

    def _tick(self, finished: threading.Event, on_tick: Callable[[], None]) -> None:
        while not finished.wait(TICK_SECONDS):
            for connection in list(self._connections.values()):
                connection.reassure(TICK_SECONDS)
            on_tick()
