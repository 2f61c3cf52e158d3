"""A service from start to exit, on every rank. Whatever goes wrong on one rank ends them all."""

import contextlib
import ipaddress
import logging
import os
import secrets
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..combine.world import world
from ..engine.startup import start
from ..errors import Error, Unavailable
from ..settings import Settings
from . import commands, endpoint
from .dispatcher import Dispatcher
from .endpoint import Endpoint
from .server import Server, listen

if TYPE_CHECKING:
    from ..engine.core import Core
    from .relay import Relay

log = logging.getLogger(__name__)
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    endpoint_file: Path
    owner_pid: int | None = None  # a process that the service must not outlive


def run(settings: Settings, address: Address) -> None:
    """Raises `Error`, alike on every rank, if the service cannot start."""
    comm = world()
    logging.basicConfig(level=logging.INFO, format=f"%(asctime)s rank {comm.rank} %(levelname)s %(message)s")
    from .relay import Relay  # imports mpi4py.MPI, which has to wait for `world`

    with _ending_the_job(comm, spared=Error):
        core = start(comm, settings)
        relay = Relay(core.topology) if comm.size > 1 else None
        opened = core.topology.together(lambda: _open(address) if comm.rank == 0 else None)
        published = Endpoint(*core.topology.gather(opened and astuple(opened[1]))[0])
        dispatcher = Dispatcher(core, relay)
        # The launcher signals every rank, and rank 0 stops the others in good order.
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: setattr(dispatcher, "stopping", True))
        core.topology.together(lambda: published.publish(address.endpoint_file) if comm.rank == 0 else None)

    with _ending_the_job(comm):
        try:
            if opened:
                _lead(opened[0], published, address, dispatcher)
            else:
                assert relay
                _follow(core, relay)
        finally:
            published.withdraw(address.endpoint_file)  # on every rank, since the one that fails kills the rest
        core.close()


@contextlib.contextmanager
def _ending_the_job(comm: Any, spared: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    try:
        yield
    except spared:
        raise
    except BaseException as error:
        log.critical("rank %d failed, which ends the service: %r", comm.rank, error, exc_info=True)
        comm.Abort(1)


def _open(address: Address) -> tuple[socket.socket, Endpoint]:
    listener = listen(address.host, address.port)
    host, port = listener.getsockname()[:2]
    node = socket.gethostname()
    return listener, Endpoint(
        node if ipaddress.ip_address(host).is_unspecified else host, port, node, secrets.token_hex(16)
    )


def _lead(listener: socket.socket, published: Endpoint, address: Address, dispatcher: Dispatcher) -> None:
    last_touch = time.monotonic()

    def on_tick() -> None:
        nonlocal last_touch
        if address.owner_pid and not _is_running(address.owner_pid):
            dispatcher.stopping = True
        if time.monotonic() - last_touch > endpoint.TOUCH_SECONDS:
            last_touch = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(address.endpoint_file)

    server = Server(listener, published.token, dispatcher, on_tick)
    log.info("serving on %s:%d; the endpoint file is %s", published.host, published.port, address.endpoint_file)
    try:
        server.run()
    except Exception as error:
        server.close(f"the service has failed, on rank 0: {error}")
        raise
    published.withdraw(address.endpoint_file)
    server.close("the service has stopped")
    dispatcher.release_workers()
    log.info("stopped")


def _follow(core: "Core", relay: "Relay") -> None:
    while (frame := relay.receive()).header["op"] != "stop":
        try:
            commands.execute(core, frame)
        except Unavailable:
            raise
        except Error:
            pass  # rank 0 refuses it too, and tells the client


def _is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
