"""The Prometheus metrics of /metrics, under the names that vLLM uses. No label holds text from a client."""

import time
from typing import Any

import prometheus_client as prometheus

from ...transformers.batching.messages import Event, Generate, Prefilled, Started, Token
from ..messages import Load
from ..text.answer import order_tokens
from ..text.choice import Delta

BUCKETS = [factor * 10.0**power for power in range(-3, 4) for factor in (1, 1.5, 2.5, 4, 6)]


class Metrics:
    def __init__(self) -> None:
        self.registry, self._pauses = prometheus.CollectorRegistry(), 0
        common: dict[str, Any] = {"namespace": "treedecode", "registry": self.registry}

        def seconds(name: str, meaning: str) -> prometheus.Histogram:
            return prometheus.Histogram(f"{name}_seconds", meaning, buckets=BUCKETS, **common)

        self._running = prometheus.Gauge("num_requests_running", "Requests that are running", **common)
        self._waiting = prometheus.Gauge("num_requests_waiting", "Requests in the queue", **common)
        self._cache_usage = prometheus.Gauge("kv_cache_usage_perc", "Share of the cache in use, 0 to 1", **common)
        self._preemptions = prometheus.Counter("num_preemptions", "Times that a request was paused", **common)
        self.prompt_tokens = prometheus.Counter("prompt_tokens", "Tokens in prompts", **common)
        self.generation_tokens = prometheus.Counter("generation_tokens", "Tokens in answers", **common)
        self.cache_queries = prometheus.Counter("prefix_cache_queries", "Prompt tokens that were looked up", **common)
        self.cache_hits = prometheus.Counter("prefix_cache_hits", "Prompt tokens that were cached", **common)
        self.successes = prometheus.Counter("request_success", "Finished choices", ["finished_reason"], **common)
        self.first_token = seconds("time_to_first_token", "From arrival to a choice's first token")
        self.between_tokens = seconds("inter_token_latency", "From one token of a choice to the next")
        self.per_token = seconds("request_time_per_output_token", "A choice's mean time between tokens")
        self.latency = seconds("e2e_request_latency", "From arrival to a choice's end")
        self.queue = seconds("request_queue_time", "A prompt's wait in the queue")
        self.prefill = seconds("request_prefill_time", "From leaving the queue to the end of the prefill")
        self.decode = seconds("request_decode_time", "From a choice's first token to its last")

    def set_load(self, load: Load) -> None:
        self._running.set(load.running)
        self._waiting.set(load.waiting)
        self._cache_usage.set(load.cache_usage)
        self._preemptions.inc(max(load.pauses - self._pauses, 0))
        self._pauses = load.pauses


class RequestMetrics:
    def __init__(self, metrics: Metrics, orders: list[Generate], arrival: float) -> None:
        self._metrics, self._arrival, self._sent = metrics, arrival, time.monotonic()
        self._prompt_tokens = {order.id: order_tokens(order) for order in orders}
        self._started: dict[int, float] = {}
        self._tokens: dict[int, tuple[float, float, int]] = {}  # A choice has its first and last times, and a count.

    def record(self, event: Event, deltas: list[Delta]) -> None:
        metrics, now = self._metrics, time.monotonic()
        if isinstance(event, Token) and deltas:
            self._record_token(deltas[0], now)
        elif isinstance(event, Started):
            self._started[event.id] = now
            metrics.queue.observe(now - self._sent)
        elif isinstance(event, Prefilled):
            metrics.prefill.observe(now - self._started.get(event.id, self._sent))
            metrics.prompt_tokens.inc(self._prompt_tokens[event.id])
            metrics.cache_queries.inc(self._prompt_tokens[event.id])
            metrics.cache_hits.inc(event.cached_tokens)
        for delta in deltas:
            if delta.finish_reason:
                metrics.successes.labels(delta.finish_reason).inc()
                metrics.latency.observe(now - self._arrival)

    def _record_token(self, delta: Delta, now: float) -> None:
        metrics = self._metrics
        first, last, earlier = self._tokens.get(delta.index, (now, self._arrival, 0))
        self._tokens[delta.index] = first, now, earlier + 1
        metrics.generation_tokens.inc()
        (metrics.between_tokens if earlier else metrics.first_token).observe(now - last)
        if delta.finish_reason:
            metrics.decode.observe(now - first)
            if earlier:
                metrics.per_token.observe((now - first) / earlier)
