"""The Prometheus metrics that --metrics-port serves. No label holds text from a client."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import prometheus_client as prometheus

from ...errors import Unavailable

if TYPE_CHECKING:
    from ...comm.groups import Groups

PHASES = ("queue", "relay", "attend", "combine", "reply")
BUCKETS = [factor * 10.0**power for power in range(-5, 2) for factor in (1, 2.5, 5)]


class Metrics:
    def __init__(self, host: str, port: int, groups: "Groups") -> None:
        self._registry, self._groups = prometheus.CollectorRegistry(), groups
        self._common: dict[str, Any] = {"namespace": "treedecode", "registry": self._registry}
        seconds = prometheus.Histogram("step_seconds", "A step's phases", ["phase"], buckets=BUCKETS, **self._common)
        self._phases = {phase: seconds.labels(phase) for phase in PHASES}
        self._by_rank = {
            "used_bytes": prometheus.Gauge("cache_used_bytes", "Cache in use", ["rank"], **self._common),
            "capacity_bytes": prometheus.Gauge("cache_capacity_bytes", "Cache size", ["rank"], **self._common),
        }
        self._phase_start = self._combine_seconds = 0.0
        try:
            self.port = prometheus.start_http_server(port, host, self._registry)[0].server_port
        except OSError as error:
            raise Unavailable(f"cannot listen on {host}:{port} ({error.strerror}): change --metrics-port") from error

    def add_gauge(self, name: str, meaning: str, value: Callable[[], float]) -> None:
        prometheus.Gauge(name, meaning, **self._common).set_function(value)

    def update_ranks(self, ranks: list[dict[str, Any]]) -> None:
        for rank in ranks:
            for key, gauge in self._by_rank.items():
                gauge.labels(rank["rank"]).set(rank[key])

    def begin_step(self, arrivals: list[float]) -> None:
        self._phase_start, self._combine_seconds = time.monotonic(), self._groups.seconds
        for arrival in arrivals:
            self._phases["queue"].observe(self._phase_start - arrival)

    def end_phase(self, phase: str) -> None:
        now, combine = time.monotonic(), 0.0
        if phase == "attend":
            combine = self._groups.seconds - self._combine_seconds
            self._phases["combine"].observe(combine)
        self._phases[phase].observe(now - self._phase_start - combine)
        self._phase_start = now
