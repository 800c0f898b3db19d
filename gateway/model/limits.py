"""The limits of one call on one lane, and the failures that name them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import msgspec

from gateway.config.routes import Route
from gateway.config.values import OFF, show_duration, show_size
from gateway.model.codes import DO_NOT_RETRY, TIMEOUTS, own_failure
from gateway.model.failure import Failure

_ATTEMPT_CLOCKS = (
    "connect_timeout",
    "idle_timeout",
    "progress_timeout",
    "first_content_timeout",
    "nonstream_timeout",
    "hedge_after",
)
_CAPS = ("max_output_tokens", "max_response_bytes", "max_repeat_bytes")
_RETRIES = ("max_attempts", "nonstream_max_attempts", "backoff", "backoff_max", "retry_on", "fallback_on")
_WHOLE_CALL = ("total_timeout", "heartbeat_interval", "hold_until", "retry_empty", "rate_limit_wait", "observe_only")
# An observer adds no request, wait or byte. Its other limits stay, so that it can tell when one would have fired.
_LIFTED: dict[str, Any] = {"hedge_after": OFF, "rate_limit_wait": 0.0, "heartbeat_interval": None}


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """Each field is the route setting of that name, and None stands for `auto`."""

    connect_timeout: float
    idle_timeout: float | None
    progress_timeout: float
    first_content_timeout: float
    nonstream_timeout: float
    hedge_after: float | None
    max_output_tokens: float
    max_response_bytes: float
    max_repeat_bytes: float
    max_attempts: int
    nonstream_max_attempts: int
    backoff: float
    backoff_max: float
    retry_on: tuple[str, ...]
    fallback_on: tuple[str, ...]
    total_timeout: float
    heartbeat_interval: float | None
    hold_until: str
    retry_empty: bool
    rate_limit_wait: float
    observe_only: bool
    # For each of those, the variable or the request header that it came from.
    set_by: Mapping[str, str]
    # A call's own clocks run beside the route's, so that they can only ever be the tighter.
    own_idle_timeout: float | None = None
    own_first_content_timeout: float | None = None

    @classmethod
    def on(cls, serving: Route, *, taken: Route) -> Self:
        """For a request that took one route and is served by that one, or by a fallback."""
        sources = dict.fromkeys(_RETRIES, serving) | dict.fromkeys(_WHOLE_CALL, taken)
        sources |= {clock: serving if clock in serving.own_settings else taken for clock in _ATTEMPT_CLOCKS}
        if "idle_timeout" in serving.own_settings and serving.progress_timeout > taken.progress_timeout:
            sources["progress_timeout"] = serving  # It follows a longer idle limit.
        sources |= {cap: serving if getattr(serving, cap) < getattr(taken, cap) else taken for cap in _CAPS}
        return cls(
            **{name: getattr(route, name) for name, route in sources.items()} | (_LIFTED if taken.observe_only else {}),
            set_by={name: route.variable(name) for name, route in sources.items()},
        )

    def timed_out(self, clock: str) -> Failure:
        """*clock* is a field's name, and with that the failure's code."""
        return self.timed_out_after(clock, getattr(self, clock))

    def timed_out_after(self, clock: str, seconds: float) -> Failure:
        code, source = clock.removeprefix("own_"), self.set_by[clock]
        message = f"{TIMEOUTS[code]} within {show_duration(seconds)}; {source} changes this limit"
        failure = own_failure(code, message, never_started=code == "connect_timeout")
        # An SDK's retries would multiply the time that its caller asked for.
        return replace(failure, headers=DO_NOT_RETRY) if source.startswith("x-gateway-") else failure

    def breached(self, code: str, what: str, cap: str) -> Failure:
        """*what* leads up to the size in the field *cap*."""
        return own_failure(code, f"{what} {show_size(getattr(self, cap))}; {self.set_by[cap]} changes this limit")
