"""What an attempt's failure means, given its response's headers and the route's settings."""

from dataclasses import replace
from email.utils import mktime_tz, parsedate_tz

from gateway.config.routes import Route
from gateway.dialects.errors import is_policy_refusal, read_error
from gateway.dialects.jsontext import loads_if_modest
from gateway.model.failure import Failure, Headers, Nature
from gateway.model.limits import Limits

_NEVER_STARTED = (429, 503, 529)
# With the gateway's own key these are not the client's doing: the key is bad, or lacks the model.
_ABOUT_THE_KEY = (401, 403, 404)
# Each with the seconds in its unit, the most exact first.
DELAY_HEADERS = {b"retry-after-ms": 0.001, b"x-ms-retry-after-ms": 0.001, b"retry-after": 1.0}


def read_status_error(status: int, body: bytes) -> Failure:
    """Classes a response whose status line is not a success. Of a huge one, only the status is read."""
    return replace(read_error(loads_if_modest(body), status=status), never_started=status in _NEVER_STARTED, body=body)


def with_advice(failure: Failure, headers: Headers, *, unix_time: float) -> Failure:
    """The failure with its response's headers, and what they say about trying again."""
    advice, own = dict(headers), dict(failure.headers)
    # An upstream speaks only for itself: a fallback may still serve.
    forbidden = failure.is_transient and advice.get(b"x-should-retry", b"").lower() == b"false"
    delay = _advised_delay(advice, unix_time)
    return replace(
        failure,
        nature=Nature.ROUTE_BOUND if forbidden else failure.nature,
        delay_seconds=failure.delay_seconds if delay is None else delay,
        headers=[*(header for header in headers if header[0] not in own), *own.items()],
    )


def as_configured(failure: Failure, route: Route, limits: Limits) -> Failure:
    is_own_refusal = failure.nature is Nature.FINAL and not failure.from_upstream
    if failure.is_transient or failure.was_generated or is_own_refusal:
        return failure
    names = {name.lower() for name in (failure.code, *failure.names)}
    if failure.from_upstream:
        names.add(str(failure.status))
    if not names.isdisjoint(limits.retry_on):
        return replace(failure, nature=Nature.TRANSIENT)
    is_key_refused = failure.status in _ABOUT_THE_KEY and route.holds_credential and not is_policy_refusal(failure)
    if is_key_refused or not names.isdisjoint(limits.fallback_on):
        return replace(failure, nature=Nature.ROUTE_BOUND)
    return failure


def _advised_delay(headers: dict[bytes, bytes], unix_time: float) -> float | None:
    for name, unit in DELAY_HEADERS.items():
        text = headers.get(name, b"").decode("latin-1")
        if text.replace(".", "", 1).isdecimal():
            return float(text) * unit
    try:
        return max(0.0, mktime_tz(date) - unix_time) if (date := parsedate_tz(text)) else None
    except (ValueError, OverflowError):
        return None
