"""`bench phases`: where a decode step's time goes, by the service's own metrics."""

import socket
import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from ... import spawn
from ...service.server.metrics import PHASES
from ..harness import OURS, Case, Row, Workload
from ..harness.processes import describe_ranks


def measure(lengths: list[int], ranks: int, steps: int, device: str) -> tuple[list[Row], str]:
    """Takes means, so that the phases add up. The rest of a round trip is spent in the client and the socket."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    rows, size = [], Case((max(lengths) // ranks + steps + 1024,)).cache_bytes
    with spawn(ranks, device=device, cache_size=size, metrics_port=port) as client:
        for tokens in lengths:
            work = Workload(Case((tokens,)))
            seq, token = work.filled(client), (work.k[0, :1], work.v[0, :1])
            error = work.error(OURS, seq.attend(work.q))
            seq.decode(work.q, *token)
            seq.length()  # Its reply shows that the step before has been counted.
            before, start = _seconds_by_phase(port), time.perf_counter()
            for _ in range(steps):
                seq.decode(work.q, *token)
            rows.append(Row("decode", OURS, 1e6 * (time.perf_counter() - start) / steps, error, "round trip", tokens))
            seq.free()
            after = _seconds_by_phase(port)
            rows += [Row("decode", name, 1e6 * (after[name] - before[name]) / steps, size=tokens) for name in PHASES]
        return rows, describe_ranks(client)


def _seconds_by_phase(port: int) -> dict[str, float]:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(f"http://127.0.0.1:{port}/metrics", timeout=60) as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return {sample.labels["phase"]: sample.value for sample in samples if sample.name == "treedecode_step_seconds_sum"}
