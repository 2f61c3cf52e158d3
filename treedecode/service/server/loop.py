"""The event loop of rank 0. It accepts clients, hands their requests to the dispatcher, and drops stalled ones."""

import hmac
import logging
import os
import resource
import select
import socket
import threading
import time
from collections.abc import Callable

from ... import checks
from ...comm.spinning import spin_seconds
from ...errors import InvalidRequest, Unauthorized, Unavailable
from ..protocol.frames import VERSION, Frame, Header
from ..tenant import Tenant
from .budget import MemoryBudget
from .connection import Connection
from .dispatcher import Dispatcher
from .session import Session
from .transfers import POLL_SECONDS

log = logging.getLogger(__name__)
TICK_SECONDS = 0.1
HELLO_SECONDS = 10
BLOCKING_UPLOAD_SECONDS = 60
STALLED_FRAME_SECONDS = 600
STALLED_BUDGET_SECONDS = 2  # This limit applies instead while others wait for the memory that the frame holds.
MAX_CACHED_HEADER_BYTES = 1 << 20  # This is for all clients together. A decoded header takes many times its size.
MAX_CLIENTS = 1024
MAX_UNAUTHENTICATED = 256


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=MAX_CLIENTS)
    except OSError as error:
        raise Unavailable(f"cannot listen on {host}:{port} ({error.strerror}): change --host or {flag}") from error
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
        self._unauthenticated: dict[Connection, None] = {}  # The oldest comes first.
        self._request_budget = MemoryBudget[Connection]()
        self._reply_budget = dispatcher.reply_budget
        self._tenant: Tenant | None = None

    def take_in(self, tenant: Tenant) -> None:
        self._tenant = tenant
        self._poller.register(tenant.fileno(), select.EPOLLIN)

    @property
    def clients(self) -> int:
        return len(self._connections) - len(self._unauthenticated)

    def run(self, between_requests: Callable[[], None], on_tick: Callable[[], None]) -> None:
        """Serves until the dispatcher has stopped. Both functions are called about ten times a second.
        `on_tick` runs on another thread, so it is also called during a long step."""
        finished = threading.Event()
        ticker = threading.Thread(target=self._send_heartbeats, args=(finished, on_tick), daemon=True)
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
            connection.send_last_error(Unavailable(reason))
            connection.close()

    def _loop(self, between_requests: Callable[[], None]) -> None:
        dispatcher, last_tick, last_event = self._dispatcher, time.monotonic(), 0.0
        while not dispatcher.stopped:
            now, has_work = time.monotonic(), dispatcher.has_work
            if now - last_tick > TICK_SECONDS:
                last_tick = now
                self._drop_stalled_clients()
                self._limit_frame_caches()
                between_requests()
                continue
            if self._request_budget.queue:
                self._resume_reading()
            if self._tenant and self._tenant.step():
                last_event = now = time.monotonic()
            spinning = now - last_event <= spin_seconds().value  # A decoding client sends again very soon.
            events = self._poller.poll(0 if spinning else POLL_SECONDS if has_work else TICK_SECONDS)
            if events or has_work:
                dispatcher.serve(self._read_requests(events))
            if events:
                last_event = time.monotonic()
            elif spinning:
                os.sched_yield()

    def _resume_reading(self) -> None:
        # Requests that wait for an upload may fill the budget, so that upload's own requests have to get past them.
        blockers = self._dispatcher.blocking_sessions()
        for connection in list(self._request_budget.queue):
            connection.reserve_memory(urgent=connection.session in blockers)

    def _read_requests(self, events: list[tuple[int, int]]) -> list[tuple[Session, Frame]]:
        requests, incoming = [], False
        for descriptor, mask in events:
            connection = self._connections.get(descriptor)
            if connection is None:
                incoming |= descriptor == self._listener.fileno()
                continue
            if mask & (select.EPOLLERR | select.EPOLLHUP):  # The client has given up on whatever is unread.
                self._drop(connection)
                continue
            if mask & select.EPOLLOUT:
                connection.flush()
            frame = connection.receive() if mask & select.EPOLLIN else None
            if connection.closed:
                self._drop(connection)
            elif frame:
                requests.append((connection.session, frame))
        if incoming:
            self._accept()
        return requests

    def _accept(self) -> None:
        try:
            accepted, _ = self._listener.accept()
            connection = Connection(
                accepted, self._poller, self._authenticate, self._request_budget, self._reply_budget
            )
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            log.warning("cannot accept a connection: %s", error.strerror)
            self._poller.modify(self._listener, 0)  # It is ignored until the next tick, or the loop would spin.
            return
        self._connections[accepted.fileno()], self._unauthenticated[connection] = connection, None
        if len(self._unauthenticated) > MAX_UNAUTHENTICATED:
            self._drop_with_error(next(iter(self._unauthenticated)), "too many connections have not said hello")

    def _authenticate(self, connection: Connection, hello: Header) -> None:
        token, version = hello.get("token"), hello.get("version")
        if hello.get("op") != "hello" or not isinstance(token, str):
            raise Unauthorized("a connection must begin with a hello that carries the token")
        if not hmac.compare_digest(token.encode(), self._token.encode()):
            raise Unauthorized("the token is wrong: take it from the endpoint file of the running service")
        if type(version) is not int or version != VERSION:
            shown = checks.shown(version)
            raise InvalidRequest(f"the service speaks protocol version {VERSION}, not {shown}: upgrade it")
        if self.clients >= MAX_CLIENTS:
            raise Unavailable(f"the service has {MAX_CLIENTS} clients, which is its limit: close some")
        del self._unauthenticated[connection]

    def _drop_with_error(self, connection: Connection, reason: str) -> None:
        if connection.authenticated:
            log.warning("dropped a client: %s", reason)
        connection.send_last_error(Unavailable(reason))
        self._drop(connection)

    def _drop(self, connection: Connection) -> None:
        del self._connections[connection.socket.fileno()]
        self._unauthenticated.pop(connection, None)
        self._dispatcher.disconnect(connection.session)
        connection.close()

    def _drop_stalled_clients(self) -> None:
        """Drops the clients that have fallen silent in their hello, in an upload or in the middle of a frame."""
        self._poller.modify(self._listener, select.EPOLLIN)
        blockers, now = self._dispatcher.blocking_sessions(), time.monotonic()
        # A client with unread data is not silent: the server was too busy with a long step to read it.
        ready = {descriptor for descriptor, _ in self._poller.poll(0, len(self._connections) + 1)}
        for descriptor, connection in list(self._connections.items()):
            if stalled := connection.waits_for_client:
                connection.flush()  # epoll would report a slow reader's progress only once much has been read.
            silence = 0 if descriptor in ready or connection.paused else max(now - connection.last_active, 0)
            session = connection.session
            blocks_others = self._request_budget.is_blocked_by(connection) or self._reply_budget.is_blocked_by(session)
            if not connection.authenticated and silence and now - connection.opened > HELLO_SECONDS:
                self._drop_with_error(connection, f"there was no hello within {HELLO_SECONDS} s")
            elif silence > BLOCKING_UPLOAD_SECONDS and session in blockers:
                self._drop_with_error(connection, "its upload fell silent while others waited, and has been undone")
            elif stalled and silence > (STALLED_BUDGET_SECONDS if blocks_others else STALLED_FRAME_SECONDS):
                self._drop_with_error(connection, f"it stopped in the middle of a frame for {silence:.0f} s")

    def _limit_frame_caches(self) -> None:
        caches = [connection.reader.cache for connection in self._connections.values()]
        if sum(cache.header_bytes for cache in caches) > MAX_CACHED_HEADER_BYTES:
            for cache in caches:
                cache.clear()

    def _send_heartbeats(self, finished: threading.Event, on_tick: Callable[[], None]) -> None:
        while not finished.wait(TICK_SECONDS):
            for connection in list(self._connections.values()):
                connection.send_heartbeat(TICK_SECONDS)
            on_tick()
