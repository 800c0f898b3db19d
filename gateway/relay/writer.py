"""What goes to the client, and where the client stands: the status, events, heartbeats and the ending."""

from dataclasses import replace
from typing import Any

import msgspec

from gateway.dialects.base import Dialect
from gateway.dialects.jsontext import dumps
from gateway.model.event import TERMINAL, Event, joined
from gateway.model.failure import Failure, Headers
from gateway.relay.attempt import Attempt
from gateway.relay.client import Client
from gateway.telemetry.record import Record
from gateway.upstream.credentials import with_replaced

_JSON = b"application/json"
# Without it, nginx holds a stream back until its buffer is full.
_UNBUFFERED = b"x-accel-buffering"


class Writer(msgspec.Struct, eq=False):
    client: Client
    _record: Record
    _dialect: Dialect
    has_started: bool = False
    has_terminal: bool = False
    # Whether the body is a stream of events, so that one of the gateway's own fits in.
    streams: bool = False
    # The route that the request took, and how many attempts it has had.
    route: str | None = None
    attempt_count: int = 0
    # The attempt that the client hears of: the latest, until one is chosen.
    attempt: Attempt | None = None
    _position: Any = None

    def start(self, status: int, headers: Headers, length: int | None) -> None:
        own = [(b"x-gateway-request-id", self._record.id.encode()), (b"x-gateway-attempts", b"%d" % self.attempt_count)]
        if route := self._serving_route():
            own.append((b"x-gateway-route", route.encode()))
        sent = self.attempt.sent_limit if self.attempt and not self.attempt.leg.limits.observe_only else None
        if sent and sent.lowered_to is not None:
            own.append((b"x-gateway-max-output-tokens", b"%d" % sent.lowered_to))
        if length is None:
            headers = with_replaced(headers, [(_UNBUFFERED, b"no")])
        self.client.start(status, [*headers, *own], length)
        self.has_started, self._record.status = True, status

    def start_with(self, attempt: Attempt | None, length: int | None = None) -> None:
        """The head of *attempt*'s response, or with none that of a stream which is yet to come."""
        if attempt is None:
            return self.start(
                200, [(b"content-type", self._dialect.stream_type), (b"cache-control", b"no-cache")], None
            )
        self.attempt, headers = attempt, attempt.headers
        # Until it has content, a document may yet turn into a stream.
        if self.streams and (attempt.decoder.is_reframed or attempt.content_at is None):
            is_stream = dict(headers).get(b"content-type", b"").startswith(self._dialect.stream_type)
            headers = headers if is_stream else with_replaced(headers, [(b"content-type", self._dialect.stream_type)])
        return self.start(attempt.status, headers, length)

    def write(self, events: list[Event]) -> None:
        last = events[-1]
        self.client.write(last.raw if len(events) == 1 else joined(events))
        self._position = last.position
        # Whatever follows a terminal event is mere padding, so only then is there any need to search.
        if last.kind is TERMINAL or (not last.kind and TERMINAL in [event.kind for event in events]):
            self.has_terminal = True

    def beat(self, source: Attempt | None, *, head_will_do: bool) -> None:
        """A sign of life: the least that the client's SDK passes over, and the upstream's own bytes if it can be."""
        data = source.hold.take_padding() if source else b""
        if self.streams and data and not data.endswith((b"\n", b"\r")):
            data = self._dialect.padding or data + b"\n"  # The next field's name must start its line.
        if not data and (self.has_started or not head_will_do):
            data = self._dialect.heartbeat(self._position) if self.streams else b"\n"
        if not self.has_started:
            self.start_with(source)
        self.client.write(data)

    def fail(self, failure: Failure) -> None:
        if not failure.from_upstream:
            where = f"route {route}, " if (route := self._serving_route()) else ""
            failure = replace(failure, message=f"{failure.code}: {failure.message} ({where}request {self._record.id})")
        if not self.has_started:
            self._fail_with_status(failure)
        elif self.streams and not self._dialect.breaks_off_after_error:
            self.client.finish(self._dialect.error_ending(failure, self._position))
        else:
            if self.streams:
                self.client.write(self._dialect.error_ending(failure, self._position))
            # A body that breaks off is the one failure that every client notices.
            self.client.abort()

    def _fail_with_status(self, failure: Failure) -> None:
        body, headers = failure.body, failure.headers
        stated = dict(headers).get(b"content-type")
        if body is None or stated is None or stated.startswith((Dialect.stream_type, self._dialect.stream_type)):
            headers = with_replaced(headers, [(b"content-type", _JSON)])
        if body is None:
            body = dumps(self._dialect.error_document(failure))
        self.start(self._dialect.error_status(failure), headers, len(body))
        self.client.finish(body)

    def _serving_route(self) -> str | None:
        return self.attempt.leg.lane.name if self.attempt else self.route
