"""Rank 0's part of a service. It runs the server, handles signals, and schedules checkpoints and metrics."""

import contextlib
import ipaddress
import logging
import os
import secrets
import signal
import socket
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import Error, SnapshotError
from ...settings import ServiceSettings
from ..protocol.endpoint import TOUCH_SECONDS, Endpoint
from ..tenant import Tenant
from .announcement import announce
from .dispatcher import Dispatcher
from .loop import Server, listen
from .session import server_request

if TYPE_CHECKING:
    from ...engine.core import Core
    from ..ranks.relay import Relay
    from .metrics import Metrics

log = logging.getLogger(__name__)


class Leader:
    def __init__(self, core: "Core", relay: "Relay | None", settings: ServiceSettings, owner_pid: int | None) -> None:
        self._settings, self._file, self._owner_pid = settings, settings.endpoint_file, owner_pid
        listener = listen(settings.host, settings.port)
        (host, port), node = listener.getsockname()[:2], socket.gethostname()
        reachable = node if ipaddress.ip_address(host).is_unspecified else host
        self.endpoint = Endpoint(reachable, port, node, secrets.token_hex(16))
        self._metrics = _start_metrics(core, host, settings.metrics_port)
        self._dispatcher = dispatcher = Dispatcher(core, relay, self._metrics, settings.checkpoint_every)
        self._server = server = Server(listener, self.endpoint.token, dispatcher)
        self._touched_at, self._metrics_updated_at = time.monotonic(), 0.0
        self._stop_wanted = False
        self._tenant: Tenant | None = None
        self.failure: Error | None = None
        if self._metrics:
            gauge = self._metrics.add_gauge
            gauge("queue_depth", "Requests that are waiting", lambda: dispatcher.queue_depth)
            gauge("clients", "Connected clients", lambda: server.clients)
            gauge("sequences", "Sequences, named or not", lambda: len(core.catalog.records))
            gauge("checkpoint_time_seconds", "Last checkpoint's end", lambda: dispatcher.transfers.last_checkpoint_time)

    def take_in(self, tenant: Tenant) -> None:
        self.endpoint = tenant.lead(self.endpoint, self._dispatcher.broadcast)
        self._dispatcher.extra_stats |= {"url": self.endpoint.url, "model": self.endpoint.model}
        self._tenant, self._dispatcher.transfers.on_checkpoint = tenant, tenant.on_checkpoint
        self._server.take_in(tenant)

    def on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGUSR1:
            self._dispatcher.transfers.checkpoint_wanted = True
        else:
            self._stop_wanted = True

    def serve(self) -> None:
        log.info("serving on %s:%d; the endpoint file is %s", self.endpoint.host, self.endpoint.port, self._file)
        if self.endpoint.url:
            announce(self.endpoint, self._settings)
        try:
            self._update_rank_metrics()
            self._server.run(self._between_requests, self._touch_endpoint_file)
        except Exception as error:
            self._close(f"the service has failed, on rank 0: {error}")
            raise
        self.endpoint.withdraw(self._file)
        self._dispatcher.broadcast(server_request("stop"))
        self._close("the service has stopped")
        log.info("stopped")

    def _close(self, reason: str) -> None:
        self._server.close(reason)
        if self._tenant:
            self._tenant.close(reason)

    def _between_requests(self) -> None:
        if self._tenant and self._tenant.failure:
            self.failure, self._stop_wanted = self._tenant.failure, True
        if self._stop_wanted or (self._owner_pid and not _is_running(self._owner_pid)):
            try:
                self._dispatcher.stop()
            except SnapshotError as error:  # The job ends anyway, because a signal cannot be refused.
                self.failure, self._dispatcher.stopped = error, True
            return
        self._dispatcher.transfers.schedule_checkpoint()
        if max(self._dispatcher.served_at, self._tenant.stepped_at if self._tenant else 0) > self._metrics_updated_at:
            self._update_rank_metrics()

    def _update_rank_metrics(self) -> None:
        if self._metrics:
            self._metrics.update_ranks(self._dispatcher.run_on_all_ranks(server_request("stats"))["ranks"])
            self._metrics_updated_at = time.monotonic()

    def _touch_endpoint_file(self) -> None:
        if time.monotonic() - self._touched_at > TOUCH_SECONDS:
            self._touched_at = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(self._file)


def _start_metrics(core: "Core", host: str, port: int | None) -> "Metrics | None":
    if port is None:
        return None
    from .metrics import Metrics

    metrics = Metrics(host, port, core.groups)
    log.info("metrics are at http://%s:%d/metrics", host, metrics.port)
    return metrics


def _is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
