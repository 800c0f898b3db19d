"""Recent history for the status page, in bounded memory."""

import time
from collections import Counter, deque
from typing import Any

from gateway.config.routes import Route
from gateway.config.values import OFF
from gateway.telemetry.record import CLIENT_LEFT, Record
from gateway.telemetry.summary import Summary

_BUCKET_SECONDS = 5
_BUCKETS = 120
_SAMPLES = 300
_INCIDENTS = 500
_PLOTTED_LIMITS = ("idle_timeout", "first_content_timeout", "max_response_bytes")


class _RouteHistory:
    def __init__(self) -> None:
        self.buckets: deque[tuple[int, Counter[str]]] = deque(maxlen=_BUCKETS)
        self.totals: Counter[str] = Counter()
        # Time, longest silence, time to first content, content bytes, outcome.
        self.samples: deque[tuple[float, float | None, float | None, int, str]] = deque(maxlen=_SAMPLES)


class StatusBoard:
    def __init__(self, routes: dict[str, Route]) -> None:
        self._routes = routes
        self._histories = {name: _RouteHistory() for name in routes}
        self._incidents: deque[dict[str, Any]] = deque(maxlen=_INCIDENTS)

    def request(self, record: Record, summary: Summary) -> None:
        now = time.time()
        outcome = "rescued" if summary.rescued_by else summary.outcome
        if history := self._histories.get(record.route or ""):
            bucket = int(now // _BUCKET_SECONDS) * _BUCKET_SECONDS
            if not history.buckets or history.buckets[-1][0] != bucket:
                history.buckets.append((bucket, Counter()))
            history.buckets[-1][1][outcome] += 1
            history.totals[outcome] += 1
            if record.dialect not in ("plain", "lookup"):
                first_content = summary.first_content if record.streams else None
                history.samples.append((now, summary.longest_silence, first_content, record.content_bytes, outcome))
        if summary.trips or (outcome != "ok" and record.failure is not CLIENT_LEFT and record.route):
            self._incidents.append(_incident(record, summary, now))

    def snapshot(self, in_flight: Counter[str | None], open_breakers: set[str]) -> dict[str, Any]:
        routes = [
            {
                "name": name,
                "upstream": route.upstream.origin,
                "in_flight": in_flight[name],
                "breaker_open": name in open_breakers,
                "limits": {setting: _limit(route, setting) for setting in _PLOTTED_LIMITS},
                "totals": self._histories[name].totals,
                "buckets": list(self._histories[name].buckets),
                "samples": list(self._histories[name].samples),
            }
            for name, route in self._routes.items()
        ]
        return {
            "now": time.time(),
            "bucket_seconds": _BUCKET_SECONDS,
            "routes": routes,
            "incidents": list(self._incidents),
        }


def _limit(route: Route, setting: str) -> dict[str, Any]:
    value = getattr(route, setting)
    return {"variable": route.variable(setting), "value": "auto" if value is None else "off" if value == OFF else value}


def _incident(record: Record, summary: Summary, now: float) -> dict[str, Any]:
    failure = record.failure
    return {
        "time": now,
        "id": record.id,
        "other_ids": [*record.client_ids.values(), *filter(None, [summary.upstream_id])],
        "route": record.route,
        "model": record.model,
        "client": record.client,
        "outcome": summary.outcome,
        "rescued_by": summary.rescued_by,
        "attempts": [f"{attempt.route}: {attempt.upstream_code or attempt.outcome}" for attempt in record.attempts],
        "detail": failure.message if failure and not failure.from_upstream else None,
        "skipped": record.skipped,
    }
