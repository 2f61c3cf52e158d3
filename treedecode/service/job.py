"""Runs the service on every rank, from start to exit. A failure on one rank ends them all."""

import contextlib
import dataclasses
import logging
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..comm.world import load_mpi, world
from ..engine.startup import start
from ..errors import Error, Unavailable
from ..settings import ServiceSettings
from .client.discovery import remove_stale_endpoint
from .protocol.endpoint import Endpoint
from .server import handlers
from .server.leader import Leader
from .server.session import Request
from .tenant import TENANT_OP, Tenant

if TYPE_CHECKING:
    from ..engine.core import Core
    from .ranks.relay import Relay
    from .ranks.watchdog import Watchdog

log = logging.getLogger(__name__)
MIN_WAIT_SECONDS = 600


def run(settings: ServiceSettings, owner_pid: int | None, tenant: Tenant | None = None) -> None:
    """Raises `Error` on every rank if the service cannot start, and on rank 0 if its last checkpoint fails.
    The service does not outlive the process `owner_pid`."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # The launcher sends it to all ranks, and by default it kills.
    comm = world()
    logging.basicConfig(format=f"%(asctime)s rank {comm.rank} %(levelname)s %(message)s")
    logging.getLogger("treedecode").setLevel(logging.INFO)
    Job(comm, settings.endpoint_file, tenant).run(settings, owner_pid)


class Job:
    def __init__(self, comm: Any, endpoint_file: Path, tenant: Tenant | None) -> None:
        self._comm, self._endpoint_file, self._tenant = comm, endpoint_file, tenant
        self._published: Endpoint | None = None

    def run(self, settings: ServiceSettings, owner_pid: int | None) -> None:
        with self._abort_on_error():
            watchdog = self._watchdog(settings.rank_timeout)
        if watchdog:  # It detects frozen ranks, so collectives can wait far longer for a rank that is merely slow.
            timeout = max(10 * settings.rank_timeout, MIN_WAIT_SECONDS)
            settings = dataclasses.replace(settings, rank_timeout=timeout)
        try:
            with self._abort_on_error(unless=Error):
                core, relay, leader = self._start(settings, owner_pid)
            if watchdog:
                watchdog.starting = False
            with self._abort_on_error():
                leader.serve() if leader else _run_follower(core, relay, self._tenant)
                core.shut_down()
        finally:
            if watchdog:
                watchdog.close()
        if leader and leader.failure:
            raise leader.failure

    def _watchdog(self, timeout: float) -> "Watchdog | None":
        from .ranks.watchdog import Watchdog  # It imports mpi4py.MPI, which must happen after `world`.

        if self._comm.size == 1:
            return None
        if load_mpi().Query_thread() < load_mpi().THREAD_MULTIPLE:
            log.warning("this MPI allows no second thread, so --rank-timeout also limits how far ranks may drift apart")
            return None
        return Watchdog(self._comm, timeout, self._abort)

    def _start(self, settings: ServiceSettings, owner_pid: int | None) -> tuple["Core", "Relay | None", Leader | None]:
        from .ranks.relay import Relay

        is_leader = self._comm.rank == 0
        core = start(self._comm, dataclasses.replace(settings, restore=False))
        together, core.backend.answers_everywhere = core.topology.together, False
        relay = Relay(core.topology) if self._comm.size > 1 else None
        # The checks that can fail quickly come before a long restore.
        together(lambda: remove_stale_endpoint(settings.endpoint_file) if is_leader else None)
        leader = together(lambda: Leader(core, relay, settings, owner_pid) if is_leader else None)
        tenant, mesh, has_checkpoints = self._tenant, None, settings.restore or settings.checkpoint_every
        if tenant:
            if has_checkpoints:  # Another job in the same directory should be noticed before the weights are read.
                core.run_transfer(core.storage.claim_checkpoints(False))
            mesh = tenant.load(core)
        if has_checkpoints:
            core.run_transfer(
                core.storage.claim_checkpoints(settings.restore, mesh, tenant.worth_of if tenant else None)
            )
        if tenant:
            tenant.start()
            together(lambda: leader.take_in(tenant) if leader else None)
        self._published = Endpoint(*core.topology.gather(leader and dataclasses.astuple(leader.endpoint))[0])
        # The launcher signals every rank, but only rank 0 reacts. It then tells the others to stop.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, leader.on_signal if leader else signal.SIG_IGN)
        together(lambda: remove_stale_endpoint(settings.endpoint_file) if is_leader else None)
        together(lambda: leader.endpoint.publish(settings.endpoint_file) if leader else None)
        return core, relay, leader

    @contextlib.contextmanager
    def _abort_on_error(self, unless: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except unless:
            raise
        except BaseException as error:
            self._abort(f"rank {self._comm.rank} failed, which ends the service: {error!r}", error)

    def _abort(self, message: str, error: BaseException | None = None) -> None:
        log.critical("%s", message, exc_info=error)
        if self._published:
            self._published.withdraw(self._endpoint_file)
        time.sleep(0.1)  # Launchers drop output that is still on its way.
        self._comm.Abort(1)
        os._exit(1)  # MPICH's abort can return before the launcher has ended this process.


def _run_follower(core: "Core", relay: "Relay | None", tenant: Tenant | None) -> None:
    assert relay
    while (frame := relay.receive()).header["op"] != "stop":
        if tenant and frame.header["op"] == TENANT_OP:
            tenant.follow(frame)
            continue
        try:
            frame.request = frame.request or Request(frame)
            handlers.execute(core, frame.request)
        except Unavailable:
            raise
        except Error:
            pass  # Rank 0 gets the same error, and reports it to the client.
