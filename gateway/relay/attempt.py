"""One upstream request, under its own clocks.

sending.py takes it as far as the response's head. From there on, every read is handled in the socket's callback.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import httpx
import msgspec

from gateway.config.values import OFF
from gateway.dialects.decoder import Decoder, PlainDecoder
from gateway.dialects.non_answers import UNFINISHED
from gateway.guards.buffers import Buffer
from gateway.guards.deadlines import Deadlines
from gateway.guards.hold import Hold, is_padding
from gateway.guards.limit_forms import SentLimit
from gateway.guards.observer import ObservingDecoder
from gateway.guards.reading import decoder_for
from gateway.guards.verdict import as_configured, read_status_error, with_advice
from gateway.model.call import Call, Leg
from gateway.model.codes import INTERNAL_ERROR, Refusal
from gateway.model.event import EMPTY, Event, joined
from gateway.model.failure import Failure, Headers
from gateway.relay.phases import (
    CLOSED,
    COLLECTED,
    FAILED,
    FLOWING,
    HOLDING,
    MOVES,
    READY,
    REFUSED,
    SENT,
    WAITING,
    Phase,
)
from gateway.relay.timing import Timers
from gateway.relay.turn import Turn
from gateway.relay.watchdog import Watchdog
from gateway.telemetry.record import AttemptRecord, Record
from gateway.upstream.contract import DESCRIBE_THE_ENCODED_BODY, FlowingBody, UpstreamResponse
from gateway.upstream.credentials import end_to_end
from gateway.upstream.errors import explain
from gateway.upstream.upload import Upload

# Closing at the terminal event would cost the connection: the body's end usually comes a moment later.
_LINGER_SECONDS = 0.25
# An error's body is written before its status is sent. Waiting out a model's clocks for it would cost the retry.
_ERROR_BODY_SECONDS = 5.0
# Events that come this soon after the head are part of the opening, and no sign that the upstream is still at work.
_OPENING_SECONDS = 2.0
# The loop can bring megabytes before the task that takes a READY attempt on has woken.
_READY_BYTES = 64 * 1024
_NO_DECODER = PlainDecoder()


class Owner(Protocol):
    """Hears of an attempt until it is READY, COLLECTED or FAILED."""

    def attempt_held_back(self, attempt: "Attempt") -> None: ...

    def attempt_decided(self, attempt: "Attempt") -> None: ...


# A Struct, as its fields are set in C and read from slots: an attempt is touched for every event.
class Attempt(msgspec.Struct, eq=False):
    leg: Leg
    turn: Turn
    hold: Hold
    buffer: Buffer
    entry: AttemptRecord
    started_at: float
    record: Record
    timers: Timers
    owner: Owner | None
    phase: Phase = WAITING
    # Until the response's head has come.
    task: asyncio.Task[None] | None = None
    # Called once the upstream has nothing more to do for it.
    give_back_slot: Callable[[], None] | None = None
    sent_limit: SentLimit | None = None
    sent_at: float | None = None
    ended_at: float = 0.0
    status: int = 0
    headers: Headers = ()
    decoder: Decoder = _NO_DECODER
    # Whether the body is relayed as bytes, with no room for an event of the gateway's.
    is_raw: bool = False
    content_at: float | None = None
    # Whether what is held shows the upstream to be at work.
    has_news: bool = False
    # Why it ended early, if it did.
    failure: Failure | None = None

    _watchdog: Watchdog | None = None
    _body: FlowingBody | None = None
    _mask: Callable[[bytes, bool], bytes] | None = None
    _sink: Callable[[list[Event]], None] | None = None
    _flowed: asyncio.Future[None] | None = None
    _head_at: float = 0.0
    _is_blank: bool = False
    _padding: bytes = b""
    _relays_large: bool = False

    def __repr__(self) -> str:
        return f"<Attempt {self.phase.name}>"  # The rest leads to keys and prompts.

    @property
    def clocks(self) -> Deadlines:
        """They start when the request leaves."""
        assert self._watchdog
        return self._watchdog.clocks

    @property
    def is_whole(self) -> bool:
        """Whether the answer is one document, and not a stream."""
        return not self.is_raw and (self.hold.until == "last_byte" or self.decoder.is_document)

    @property
    def has_only_opened(self) -> bool:
        return self.content_at is None and self.clocks.heard_at - self._head_at <= _OPENING_SECONDS

    def stop_holding(self) -> None:
        if self.phase is HOLDING:
            self._decide(READY)

    async def flow_to(self, sink: Callable[[list[Event]], None]) -> None:
        """Gives *sink* what is held, and then the events of each read, even if it has none. Returns at the end."""
        self.resume()
        if self.phase is READY:
            self._move(FLOWING)
            self._sink, self._flowed = sink, self.timers.loop.create_future()
        self.buffer.resize(self.decoder.pending_bytes if self._body else 0)
        sink(self.hold.take())
        if self._flowed:
            await self._flowed

    def pause(self) -> None:
        if self._body and self._watchdog:
            self._watchdog.pause()
            self._body.pause()

    def resume(self) -> None:
        if self._body and self._watchdog:
            self._body.resume()
            self._watchdog.resume()

    def close(self) -> None:
        if self.phase is not CLOSED:
            if self.phase is not COLLECTED and self.phase is not FAILED:
                self._let_go_of_upstream()
            self._move(CLOSED)
            self.owner = self._sink = None
            self.hold.take()
            self.buffer.resize(0)
            if self._flowed and not self._flowed.done():
                self._flowed.set_result(None)

    def _move(self, phase: Phase) -> None:
        if phase not in MOVES[self.phase]:
            raise RuntimeError(f"an attempt cannot go from {self.phase.name} to {phase.name}")
        self.phase = phase

    def _decide(self, phase: Phase) -> None:
        self._move(phase)
        owner, self.owner = self.owner, None
        if owner:
            owner.attempt_decided(self)

    def depart(self, clocks: Deadlines, upload: Upload | None) -> None:
        self._move(SENT)
        self.sent_at = self.entry.sent_at = now = clocks.sent_at
        self.turn.depart(now)
        self._watchdog = Watchdog(clocks, self.timers, self.record, self.interrupt, upload)
        self.timers.set(self._watchdog, now + clocks.shortest())

    def begin(self, call: Call, response: UpstreamResponse) -> None:
        lane, limits, dialect, watchdog = self.leg.lane, self.leg.limits, call.dialect, self._watchdog
        assert watchdog
        self._body = body = response.stream
        self._head_at = self.entry.heard_at = now = self.timers.loop.time()
        watchdog.clocks.heard(now, EMPTY, False)
        watchdog.upload = None
        self.buffer.resize(0)
        self.status = self.entry.status = status = response.status_code
        self.is_raw = status < 400 and (limits.observe_only or not dialect.is_guarded)
        headers = end_to_end(response.header_lines, without=frozenset() if self.is_raw else DESCRIBE_THE_ENCODED_BODY)
        self.headers = lane.mask.headers(headers) if lane.mask else headers
        self.entry.note_headers(self.headers)
        self.decoder = decoder_for(call, limits, status, headers, self.record.note_would_trip)
        if status >= 400:
            self._move(REFUSED)
            self.hold.until = "last_byte"
            watchdog.give_up_after(_ERROR_BODY_SECONDS)
        else:
            self._move(HOLDING)
            self._mask = lane.mask.body() if lane.mask else None
            self._is_blank, self._relays_large = not self.is_raw, dialect.relays_large
            self._padding = dialect.padding if call.streams else b""
            if self.sent_limit:
                lane.health.limit_forms.accepted(call.model, self.sent_limit)
            if not dialect.is_guarded:
                watchdog.clocks.watch_download(now)
                watchdog.look_at_clocks(now)
        body.flow_to(self)
        if self.phase is HOLDING and self.owner:
            self.owner.attempt_held_back(self)

    def body_received(self, chunk: bytes, is_last: bool) -> None:
        """This is the path of every event."""
        try:
            decoder, watchdog = self.decoder, self._watchdog
            assert watchdog
            self.entry.heard_at = now = self.timers.loop.time()
            if self._mask:
                chunk = self._mask(chunk, is_last)
            if self._is_blank:
                self._is_blank = chunk.isspace()
            if self._is_blank:  # A decoder would keep it until it knows the framing, and it is a sign of life.
                events, latest = [Event(self._padding or chunk, EMPTY)], EMPTY
            else:
                events, latest = decoder.feed(chunk), decoder.latest
            watchdog.clocks.heard(now, latest, decoder.has_content)
            if is_last or decoder.failure:
                self._upstream_ended(events, None)
                return
            if decoder.complete and watchdog.give_up_at == OFF:
                watchdog.give_up_after(_LINGER_SECONDS)
            if self._sink:
                self._sink(events)
                if decoder.pending_bytes != self.buffer.size and self._body:
                    self._account()
            else:
                self._keep(events, now)
        except Exception as error:
            self.break_down(error)

    def body_broke(self, error: httpx.RequestError) -> None:
        self.interrupt(explain(error, self.leg))

    def interrupt(self, failure: Failure) -> None:
        try:
            self._upstream_ended([], failure)
        except Exception as bug:
            self.break_down(bug)

    def _keep(self, events: list[Event], now: float) -> None:
        self._add_to_hold(events, now)
        if self.phase is HOLDING and events and self.hold.is_over(self.decoder):
            self._decide(READY)
        if self._body:
            self._account()
        if self.phase is READY and self.hold.size > _READY_BYTES:
            self.pause()
        if self.phase is HOLDING and self.owner:
            if not (self.has_news or self.has_only_opened or all(map(is_padding, events))):
                self.has_news = True
            self.owner.attempt_held_back(self)

    def _add_to_hold(self, events: list[Event], now: float) -> None:
        self.hold.add(events)
        if self.content_at is None and self.decoder.has_content and self.phase is not REFUSED:
            self.content_at = self.entry.content_at = now
            self.has_news = True

    def _account(self) -> None:
        """What does not fit is passed on if it can be, and else ends the attempt."""
        decoder = self.decoder
        try:
            # Events that are on their way out do not count toward the limit on what has to be held.
            self.buffer.hold_response(decoder.pending_bytes + (0 if self.phase is READY else self.hold.size))
        except Refusal as refusal:
            if isinstance(decoder, ObservingDecoder):
                self.record.note_would_trip(refusal.failure.code)
                decoder.stop_reading()
            elif self.phase is HOLDING and self._relays_large:
                self.decoder, self.is_raw = PlainDecoder(), True
                self.hold.add(self.decoder.feed(decoder.surrender()))
                self.clocks.watch_download(self.timers.loop.time())
                self._decide(READY)
            elif self.phase is HOLDING and decoder.has_content and not self.is_whole:
                self._decide(READY)
            else:
                decoder.surrender()
                self._upstream_ended([], refusal.failure)

    def _upstream_ended(self, events: list[Event], interruption: Failure | None) -> None:
        """Nothing more will be read. Without an *interruption*, the body came to its end or held an error."""
        if self.phase in (COLLECTED, FAILED, CLOSED):
            return
        decoder = self.decoder
        if self._body and not decoder.failure:
            events += decoder.finish(cleanly=interruption is None)
        if self._sink is None:
            self._add_to_hold(events, self.timers.loop.time())
        if self.phase is REFUSED or decoder.failure or not decoder.complete:
            self.failure = self._judge(interruption)
        self._let_go_of_upstream()
        if self._sink:
            self._sink(events)
            self.close()
        # Content that came with a failure right behind it is the client's, as it would have been a moment sooner.
        elif self.failure is None or self.phase is READY or (self.hold.events and self.hold.is_over(decoder)):
            self.buffer.resize(self.hold.size)
            self._decide(COLLECTED)
        else:
            self.hold.take()
            self._decide(FAILED)

    def _judge(self, interruption: Failure | None) -> Failure:
        error = self.decoder.failure
        if self.phase is REFUSED:
            # The status line has said what went wrong, even if the body then breaks off.
            error = read_status_error(self.status, joined(self.hold.events))
            error = replace(error, body=None) if interruption else error
        failure = with_advice(error, self.headers, unix_time=time.time()) if error else interruption or UNFINISHED
        lane = self.leg.lane
        failure = as_configured(failure, lane.route, self.leg.limits)
        return lane.mask.failure(failure) if lane.mask else failure

    def _let_go_of_upstream(self) -> None:
        if self._watchdog:
            self._watchdog.stop()
        if self.task:
            self.task.cancel()
        if self._body:
            self._body.close()
        self.ended_at = self.timers.loop.time()
        self.turn.end(self.ended_at, self.failure, has_content=self.content_at is not None)
        if self.give_back_slot:
            self.give_back_slot()
        self.task = self._body = self.give_back_slot = None
        self.write_entry()

    def write_entry(self) -> None:
        entry, decoder, now = self.entry, self.decoder, self.timers.loop.time()
        entry.end(now, self.failure, complete=decoder.complete)
        entry.finish_reason, entry.tokens = decoder.finish_reason, decoder.tokens()
        if self._watchdog and self._watchdog.clocks.streams:
            if self._watchdog.paused_at is None:
                self.clocks.note_silence(now)
            before_content, in_text, elsewhere = self.clocks.silences
            entry.silences, entry.longest_stall = (before_content, in_text, elsewhere), self.clocks.longest_stall

    def break_down(self, bug: Exception) -> None:
        self.record.note_bug(bug)
        self.decoder, self.failure = _NO_DECODER, INTERNAL_ERROR
        if self.owner and self.phase <= HOLDING:
            self._let_go_of_upstream()
            self._decide(FAILED)
        else:
            self.close()
