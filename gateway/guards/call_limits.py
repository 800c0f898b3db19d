"""What a request's headers say about its own limits: they can tighten the route's, and never loosen them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from gateway.config import values
from gateway.config.settings import HOLD_POINTS
from gateway.config.values import OFF
from gateway.model.call import Leg
from gateway.model.codes import Refusal
from gateway.model.limits import Limits

# Each header's parser, and the fields of Limits that it sets.
_HEADERS: dict[bytes, tuple[Callable[[str], Any], tuple[str, ...]]] = {
    b"x-gateway-idle-timeout": (values.time_limit, ("own_idle_timeout",)),
    b"x-gateway-first-content-timeout": (values.time_limit, ("own_first_content_timeout",)),
    b"x-gateway-total-timeout": (values.time_limit, ("total_timeout",)),
    b"x-gateway-max-attempts": (values.attempts, ("max_attempts", "nonstream_max_attempts")),
    b"x-gateway-max-output-tokens": (values.count_limit, ("max_output_tokens",)),
    b"x-gateway-max-response-bytes": (values.size_limit, ("max_response_bytes",)),
    b"x-gateway-hold-until": (partial(values.keyword, among=HOLD_POINTS), ("hold_until",)),
}
_MAX_VALUE_BYTES = 64
_DECLARED_TIMEOUTS = (b"x-stainless-read-timeout", b"x-stainless-timeout", b"x-server-timeout")


def with_own_limits(legs: tuple[Leg, ...], headers: dict[bytes, bytes]) -> tuple[Leg, ...]:
    if headers.keys().isdisjoint(_HEADERS.keys()):
        return legs
    for header in _HEADERS.keys() & headers.keys():
        (parse, fields), name, text = _HEADERS[header], header.decode(), headers[header]
        try:
            value = parse(text.decode("latin-1").strip() if len(text) <= _MAX_VALUE_BYTES else "")
        except ValueError as error:
            raise Refusal("invalid_request", f"{name}: {error}") from None
        for field in fields:
            legs = tuple(replace(leg, limits=tightened(leg.limits, field, value, name)) for leg in legs)
    return legs


def tightened(limits: Limits, field: str, value: Any, source: str) -> Limits:
    if not isinstance(value, str) and value >= (getattr(limits, field) or OFF):
        return limits
    return replace(limits, **{field: value}, set_by={**limits.set_by, field: source})


def declared_timeout(headers: dict[bytes, bytes]) -> float:
    """The official SDKs say how many seconds they will wait."""
    for name in _DECLARED_TIMEOUTS:
        if (text := headers.get(name)) and text.replace(b".", b"", 1).isdigit():
            return float(text) or OFF
    return OFF


def times_from_head(headers: dict[bytes, bytes]) -> bool:
    """Codex has no timeout until a response begins, so holding the head back would switch its watchdog off."""
    return b"codex" in headers.get(b"user-agent", b"").lower()
