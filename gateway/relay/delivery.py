"""Takes one answer or one failure to the client, under the byte cap."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from gateway.config.values import OFF
from gateway.dialects.base import Dialect
from gateway.guards.byte_cap import ByteCap
from gateway.model.call import Call
from gateway.model.codes import HUNG, INTERNAL_ERROR, Refusal
from gateway.model.event import REASONING, Event, joined
from gateway.model.failure import Failure, Headers
from gateway.model.limits import Limits
from gateway.relay.attempt import Attempt
from gateway.relay.client import Client
from gateway.relay.lesson import Lesson
from gateway.relay.phases import COLLECTED, READY
from gateway.relay.pulse import Pulse
from gateway.relay.resources import Resources
from gateway.relay.writer import Writer
from gateway.telemetry.record import CLIENT_LEFT, Record


class Delivery:
    def __init__(self, client: Client, record: Record, dialect: Dialect, resources: Resources, now: float) -> None:
        self.resources = resources
        self.record = record
        # Starts an attempt's span, and returns the headers that carry the trace.
        self.trace: Callable[[], Headers] | None = None
        self.was_hedged = self._has_content = False
        # Whether an attempt was overdue when the wait for it was broken off.
        self.upstream_hung = False
        # Of an attempt whose opening was released, until its first content.
        self.lesson: Lesson | None = None
        self.unused_fallbacks: Sequence[str] = ()
        self._client = client
        self._writer = Writer(client, record, dialect)
        self._loop = resources.timers.loop
        self.began_at = now
        self._task = asyncio.current_task(self._loop)
        self._pulse: Pulse | None = None
        self._cap: ByteCap | None = None
        self._flowing: Attempt | None = None
        self._interruption: Failure | None = None

    @property
    def breach(self) -> Failure | None:
        return self._cap.breach if self._cap else None

    @property
    def pulse(self) -> Pulse:
        """It starts once the request has a route."""
        assert self._pulse
        return self._pulse

    def begin(self, call: Call, limits: Limits) -> None:
        writer = self._writer
        writer.route, writer.streams = call.route.name, call.streams and not limits.observe_only
        expire = self._note_would_trip if limits.observe_only else self.interrupt
        self._pulse = Pulse(call, limits, writer, self.resources.timers, self.began_at, expire)

    def _note_would_trip(self, failure: Failure) -> None:
        self.record.note_would_trip(failure.code)

    async def run(self, work: Awaitable[Failure | None]) -> None:
        """*work* relays an answer, and returns why that is unfinished if it is."""
        self._client.watcher = self
        try:
            failure = await work
        except Refusal as refusal:
            failure = refusal.failure
        except asyncio.CancelledError:
            if self._interruption is None or self._task is None or self._task.uncancel() > 0:
                raise
            failure = self._interruption
        except Exception as error:
            self.record.note_bug(error)
            failure = INTERNAL_ERROR
        finally:
            if self._pulse:
                self._pulse.stop()
            self._client.watcher = self._task = None
        if self._cap:
            self.record.content_bytes = self._cap.counted
        if failure is None:
            self._client.finish()
        elif failure is CLIENT_LEFT:
            self.record.failure = HUNG if self.upstream_hung else failure
        else:
            self._writer.fail(failure)
            self.record.failure = failure.without_payload()

    def interrupt(self, failure: Failure) -> None:
        # SDKs hang up at the terminal event. Reading the upstream to its end keeps that connection.
        if self._task and self._interruption is None and not self._writer.has_terminal:
            self._interruption = failure
            self._task.cancel()
            if self._pulse:
                self._pulse.stop()

    def client_left(self) -> None:
        self.interrupt(CLIENT_LEFT)

    def client_caught_up(self) -> None:
        if self._flowing:
            self.pulse.heartbeat.wrote_at = self._loop.time()
            self._flowing.resume()

    def note_attempt(self, attempt: Attempt) -> None:
        self._writer.attempt_count += 1
        if self._cap is None:
            self._writer.attempt = attempt

    def note_skipped(self, what: str, why: str) -> None:
        self.record.skipped[what] = why

    def send_document(self, document: bytes) -> None:
        """The gateway's own answer."""
        self._writer.attempt = None
        self._writer.start(200, [(b"content-type", b"application/json")], len(document))
        self._client.finish(document)

    async def relay(self, attempt: Attempt, edit: Callable[[list[Event]], list[Event]] | None = None) -> Failure | None:
        """Passes *attempt* on to its end, through *edit* if there is one, and closes it."""
        try:
            if self._cap is None:
                self._writer.attempt, self.record.served_by = attempt, attempt.leg.lane.name
            if attempt.phase is not READY and attempt.phase is not COLLECTED:
                return attempt.failure
            limits = attempt.leg.limits
            if limits.observe_only:
                limits = replace(limits, max_response_bytes=OFF, max_repeat_bytes=OFF)
            cap = self._cap = self._cap or ByteCap(limits)
            if attempt.is_whole:
                return self._send_whole(attempt, cap)
            cap.tighten(limits)
            self._flowing = attempt
            if attempt.is_raw and not attempt.hold.events and not self._writer.has_started:
                self._writer.start_with(attempt)
                self._client.write(b"")
            await attempt.flow_to((lambda events: self.pass_on(edit(events))) if edit else self.pass_on)
            failure = cap.breach or attempt.failure
            for name in self.unused_fallbacks if attempt.failure else ():
                self.note_skipped(f"fallback {name}", "already_sent")
            return failure
        finally:
            self.record.is_empty = attempt.decoder.is_empty and not edit
            self._flowing = None
            if self.lesson and not attempt.decoder.has_content:
                self.upstream_hung, self.lesson = self.lesson.broken_off(self._loop.time()), None
            attempt.close()

    def _send_whole(self, attempt: Attempt, cap: ByteCap) -> Failure | None:
        events = attempt.hold.take()
        cap.admit(events)
        if cap.breach:
            return cap.breach
        body = joined(events)
        if not self._writer.has_started:
            self._writer.start_with(attempt, len(body))
        self.record.first_content_at = self._loop.time()
        self._client.finish(body)
        return None

    def pass_on(self, events: list[Event]) -> None:
        """This is the path of every event."""
        cap, pulse, attempt = self._cap, self._pulse, self._flowing
        assert cap
        assert pulse
        admitted = cap.admit(events)
        if admitted and (self._has_content or self._open_stream(admitted, cap)):
            self._writer.write(admitted)
            pulse.heartbeat.wrote_at = self._loop.time()
        if attempt is None:
            return
        if cap.breach:
            attempt.close()
        elif self._client.is_behind:
            attempt.pause()
        elif not admitted:
            pulse.held_back(attempt)

    def _open_stream(self, events: list[Event], cap: ByteCap) -> bool:
        """Before the first content. Returns whether *events* are to be written."""
        if any(event.kind >= REASONING for event in events):
            self._has_content = True
            self.record.first_content_at = now = self._loop.time()
            if lesson := self.lesson:
                lesson.answered(now, hedge_was_needless=lesson.was_hedged)
                lesson.attempt.entry.content_at, self.lesson = now, None
        if not self._writer.has_started:
            if cap.breach and not self._has_content:
                return False  # The breach can still be a status.
            self._writer.start_with(self._writer.attempt)
        return True
