"""The only writer to the client: heartbeats, the byte cap, the total deadline and the ending."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from gateway.config.routes import Route
from gateway.config.values import OFF
from gateway.dialects.base import Dialect
from gateway.dialects.errors import Failure, Headers
from gateway.dialects.events import ACTIVITY, TERMINAL, Event
from gateway.dialects.jsontext import dumps
from gateway.dialects.vendors import CAP_CODES
from gateway.guards.buffers import Buffer
from gateway.guards.byte_cap import ByteCap
from gateway.guards.failures import Refusal, own_failure, timed_out
from gateway.relay.answer import Answer
from gateway.relay.timing import RESOLUTION_SECONDS, Alarm
from gateway.telemetry.record import CLIENT_LEFT, Record

Send = Callable[[dict[str, Any]], Awaitable[None]]

# Larger writes go in pieces, so that what a slow client has yet to take stays on the books.
_WRITE_BYTES = 512 * 1024


class Delivery:
    def __init__(self, send: Send, abort: Callable[[], None], record: Record, dialect: Dialect, buffer: Buffer) -> None:
        self._dialect = dialect
        self._send = send
        self._abort = abort
        self._record = record
        self._buffer = buffer
        self._loop = asyncio.get_running_loop()
        self._alarm: Alarm[Failure] = Alarm(self._loop, self._check_clocks)
        self._route: Route | None = None
        self._heartbeat_seconds = OFF
        self._heartbeat: asyncio.Task[None] | None = None
        # None while a write waits for the client, who then needs no heartbeat.
        self._silent_since: float | None = record.started_at
        self._position: Any = None
        self._has_started = self._has_terminal = False
        # False where the body is not a stream of events, or stands in the middle of one.
        self._takes_error_event = True

    def start_clocks(self, route: Route, *, streams: bool) -> None:
        self._route = route
        self._heartbeat_seconds = route.heartbeat_interval if streams else OFF
        self._alarm.set(self._check_clocks())

    def interrupt(self, failure: Failure) -> None:
        # SDKs hang up at the terminal event. Reading the upstream to its end keeps that connection.
        if not self._has_terminal:
            self._alarm.interrupt(failure)

    def client_left(self) -> None:
        self.interrupt(CLIENT_LEFT)

    async def run(self, produce: Callable[[], Awaitable[Answer | Failure]]) -> None:
        answer = None
        failure: Failure | None
        try:
            outcome = await produce()
            if isinstance(outcome, Failure):
                failure = outcome
            else:
                failure = await self._relay(answer := outcome)
        except Refusal as refusal:
            failure = refusal.failure
        except asyncio.CancelledError:
            failure = self._alarm.claim()
        except Exception as error:
            self._record.note_bug(error)
            failure = own_failure("internal_error", "the gateway failed; its log says where")
        finally:
            self._alarm.stop()
            self._buffer.resize(0)
            if answer:
                await answer.close()
            await self._withdraw_heartbeat()
        self._record.failure = failure
        if failure is None:
            await self._send({"type": "http.response.body"})
        elif failure is not CLIENT_LEFT:
            await self._fail(failure)

    async def _relay(self, answer: Answer) -> Failure | None:
        route = answer.route
        cap = ByteCap(self._route or route)
        cap.tighten(route)
        self._record.served_by = route.name
        events = await answer.read()
        await self._withdraw_heartbeat()
        if answer.is_whole and self._has_started:
            return own_failure("upstream_interrupted", "the upstream answered with one document, not a stream")
        admitted = cap.admit(events)
        if cap.breach and (answer.is_whole or not any(event.kind >= ACTIVITY for event in admitted)):
            return cap.breach
        self._takes_error_event = self._dialect.reader is not None and not answer.is_whole
        if not self._has_started:
            length = sum(len(event.raw) for event in events) if answer.is_whole else None
            await self._start(answer.status, answer.headers, length)
        while events:
            if admitted:
                await self._write(admitted)
                self._record.content_bytes = cap.counted
            if cap.breach:
                return cap.breach
            del events, admitted  # A burst is not kept while the upstream is silent.
            events = await answer.read()
            if answer.route is not route:
                cap.tighten(route := answer.route)
            admitted = cap.admit(events)
        if answer.failure and self._route:
            for name in set(self._route.fallbacks).difference(attempt.route for attempt in self._record.attempts):
                self._record.skipped.setdefault(f"fallback {name}", "already_sent")
        return answer.failure

    async def _write(self, events: list[Event]) -> None:
        last = events[-1]
        data = last.raw if len(events) == 1 else b"".join([event.raw for event in events])
        self._silent_since = None
        if len(data) > _WRITE_BYTES:
            await self._write_in_pieces(data)
        else:
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
        self._silent_since = now = self._loop.time()
        self._position = last.position
        if self._record.first_content_at is None and any(event.kind >= ACTIVITY for event in events):
            self._record.first_content_at = now
        if last.kind is TERMINAL or (len(events) > 1 and any(event.kind is TERMINAL for event in events[-4:])):
            self._has_terminal = True

    async def _write_in_pieces(self, data: bytes) -> None:
        self._buffer.resize(len(data))
        await self._withdraw_heartbeat()
        at_boundary, self._takes_error_event = self._takes_error_event, False
        for start in range(0, len(data), _WRITE_BYTES):
            piece = data[start : start + _WRITE_BYTES]
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
        self._takes_error_event = at_boundary
        self._buffer.resize(0)

    async def _start(self, status: int, headers: Headers, length: int | None) -> None:
        record = self._record
        self._has_started, self._silent_since = True, None
        headers = [
            *headers,
            (b"x-gateway-request-id", record.id.encode()),
            (b"x-gateway-attempts", b"%d" % len(record.attempts)),
        ]
        if route := record.final_route:
            headers.append((b"x-gateway-route", route.encode()))
        if length is not None:
            headers.append((b"content-length", b"%d" % length))
        try:
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
        except asyncio.CancelledError:
            self._has_started = False
            raise
        record.status = status

    async def _fail(self, failure: Failure) -> None:
        if not failure.from_upstream:
            where = f"route {route}, " if (route := self._record.final_route) else ""
            failure = replace(failure, message=f"{failure.code}: {failure.message} ({where}request {self._record.id})")
        if not self._has_started:
            body, headers = failure.body, failure.headers
            if body is None or not any(
                name == b"content-type" and b"event-stream" not in value for name, value in headers
            ):
                headers = [header for header in headers if header[0] != b"content-type"]
                headers.append((b"content-type", b"application/json"))
            if body is None:
                body = dumps(self._dialect.error_document(failure))
            is_cap = failure.code in CAP_CODES and not failure.from_upstream
            await self._start(self._dialect.cap_status if is_cap else failure.status, headers, len(body))
            await self._send({"type": "http.response.body", "body": body})
        elif self._takes_error_event:
            await self._send(
                {"type": "http.response.body", "body": self._dialect.error_ending(failure, self._position)}
            )
        else:
            # No event fits here. A body that breaks off is the one failure that every client notices.
            self._abort()

    def _check_clocks(self) -> float:
        assert self._route
        now = self._loop.time()
        left = self._record.started_at + self._route.total_timeout - now
        if left < RESOLUTION_SECONDS:
            self.interrupt(timed_out("total_timeout", self._route.total_timeout, self._route))
            return OFF
        silent = 0.0 if self._silent_since is None else now - self._silent_since
        if self._heartbeat_seconds - silent < RESOLUTION_SECONDS:
            if not self._has_terminal and (self._heartbeat is None or self._heartbeat.done()):
                self._heartbeat = self._loop.create_task(self._beat())
            silent = 0.0
        return min(left, self._heartbeat_seconds - silent)

    async def _withdraw_heartbeat(self) -> None:
        """One that is still waiting for the client must not land among the headers, or inside an event."""
        while self._heartbeat and self._heartbeat.cancel():
            await asyncio.wait([self._heartbeat])

    async def _beat(self) -> None:
        if self._silent_since is None or self._loop.time() - self._silent_since < self._heartbeat_seconds / 2:
            return  # Something was written since this was scheduled.
        if not self._has_started:
            headers = [(b"content-type", self._dialect.stream_type), (b"cache-control", b"no-cache")]
            await self._start(200, headers, None)
        self._silent_since = self._loop.time()
        beat = self._dialect.heartbeat(self._position)
        await self._send({"type": "http.response.body", "body": beat, "more_body": True})
