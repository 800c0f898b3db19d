"""Prometheus metrics. Every label comes from the settings or a fixed list, never from a request."""

import functools
from collections.abc import Callable
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from gateway.telemetry.record import Record
from gateway.telemetry.summary import GUARDS, Summary

NO_ROUTE = "none"
OPERATIONS = {
    "chat": "chat",
    "responses": "chat",
    "messages": "chat",
    "completions": "text_completion",
    "gemini": "generate_content",
    "lookup": "embeddings",
}
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 240, 600, 1800, 7200)
_SECONDS_PER_TOKEN = (0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2.5)
_POWERS_OF_FOUR = tuple(4**power for power in range(14))


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        model_call = ("route", "dialect", "gen_ai_operation_name")
        self._requests = self._counter("requests", "Finished requests", "route", "dialect", "outcome")
        self._attempts = self._counter("attempts", "Upstream requests", "route", "role", "outcome")
        self._trips = self._counter("guard_trips", "Guards that fired, rescued or not", "route", "guard")
        self._rescues = self._counter("rescued_requests", "Requests that succeeded thanks to", "route", "by")
        self._silence = self._histogram("gateway_longest_silence_seconds", "Of each stream", _SECONDS, "route")
        self._size = self._histogram("gateway_content_bytes", "As the byte cap counts", _POWERS_OF_FOUR, "route")
        self._duration = self._histogram(
            "gen_ai_server_request_duration_seconds", "Whole requests", _SECONDS, *model_call, "error_type"
        )
        self._first_content = self._histogram(
            "gen_ai_server_time_to_first_token_seconds", "To a stream's first content", _SECONDS, *model_call
        )
        self._per_token = self._histogram(
            "gen_ai_server_time_per_output_token_seconds", "After the first", _SECONDS_PER_TOKEN, *model_call
        )
        self._tokens = self._histogram(
            "gen_ai_client_token_usage", "As upstreams report it", _POWERS_OF_FOUR, *model_call, "gen_ai_token_type"
        )
        self._gauges: dict[str, Gauge] = {}

    def _counter(self, name: str, meaning: str, *labels: str) -> Callable[..., Any]:
        return functools.cache(Counter(f"gateway_{name}", meaning, labels, registry=self.registry).labels)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Callable[..., Any]:
        return functools.cache(Histogram(name, meaning, labels, buckets=buckets, registry=self.registry).labels)

    def watch(self, name: str, meaning: str, read: Callable[[], float], **labels: str) -> None:
        """A gauge that is read at each scrape, and so costs requests nothing."""
        if name not in self._gauges:
            self._gauges[name] = Gauge(f"gateway_{name}", meaning, tuple(labels), registry=self.registry)
        gauge = self._gauges[name]
        (gauge.labels(**labels) if labels else gauge).set_function(read)

    def add_route(self, route: str) -> None:
        """Starts rare counters at zero: Prometheus sees no increase in a series' first sample."""
        for guard in GUARDS:
            self._trips(route, guard)
        for rescue in ("retry", "fallback", "hedge", "continuation"):
            self._rescues(route, rescue)

    def request(self, record: Record, summary: Summary) -> None:
        route = record.route or NO_ROUTE
        self._requests(route, record.dialect, summary.outcome).inc()
        for attempt in record.attempts:
            self._attempts(attempt.route, attempt.role, attempt.outcome).inc()
        for trip in summary.trips:
            self._trips(*trip).inc()
        if summary.rescued_by:
            self._rescues(route, summary.rescued_by).inc()
        if not record.attempts or not (operation := OPERATIONS.get(record.dialect)):
            return
        call = (route, record.dialect, operation)
        self._duration(*call, summary.outcome if record.failure else "").observe(summary.duration)
        if record.content_bytes:
            self._size(route).observe(record.content_bytes)
        if summary.input_tokens is not None:
            self._tokens(*call, "input").observe(summary.input_tokens)
        if summary.output_tokens is not None:
            self._tokens(*call, "output").observe(summary.output_tokens)
        if summary.longest_silence is not None:
            self._silence(route).observe(summary.longest_silence)
        if record.streams and summary.first_content is not None:
            self._first_content(*call).observe(summary.first_content)
            if (later_tokens := (summary.output_tokens or 0) - 1) > 0 and not record.failure:
                self._per_token(*call).observe((summary.duration - summary.first_content) / later_tokens)
