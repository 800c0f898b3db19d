"""A response's bytes as events, and whether they add up to a whole answer."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from gateway.dialects.brackets import Brackets
from gateway.dialects.framing import BARE, PADDING, Framer, SseFramer
from gateway.dialects.jsontext import is_json, loads_if_modest
from gateway.dialects.non_answers import TORN_CALL, is_receipt, looks_like_error, misframed, no_answer
from gateway.dialects.reader import Reader
from gateway.model.event import ACTIVITY, EMPTY, ERROR, EVENT_OVERHEAD_BYTES, REASONING, TERMINAL, Event, Kind, joined
from gateway.model.failure import Failure

_UNASKED_STREAM = misframed("sent a stream, but the request did not ask for one")
_GLUED_DONE = re.compile(rb"data: ?\[DONE\]\s*\Z")
_GLUED_DONE_BYTES = 32
_CLOSING_BRACE = ord("}")


class Decoder(ABC):
    """Reads one response. The defaults are those of a decoder that understands nothing of it."""

    # The last event of the latest feed that was more than a keep-alive.
    latest: Kind
    has_content: bool
    # Content other than reasoning has come, or the terminal event.
    has_answer: bool
    complete: bool
    failure: Failure | None
    # A whole document came where a stream was asked for, and `finish` made events of it.
    is_reframed: bool

    def __init__(self) -> None:
        # Not as class attributes: an instance's attribute that shadows one is slower to reach.
        self.has_content = self.has_answer = self.complete = self.is_reframed = False
        self.latest, self.failure = EMPTY, None

    @abstractmethod
    def feed(self, chunk: bytes) -> list[Event]:
        """The events that *chunk* completes, up to an error, which is left in `failure`."""

    @abstractmethod
    def finish(self, *, cleanly: bool) -> list[Event]:
        """Reads what is left once no more will come, and settles `complete`."""

    def surrender(self) -> bytes:
        """Gives up the bytes that are not yet part of an event."""
        return b""

    def tokens(self) -> tuple[int | None, int | None]:
        """Input and output tokens, as far as the upstream has reported them."""
        return None, None

    @property
    def pending_bytes(self) -> int:
        return 0

    @property
    def is_document(self) -> bool:
        return False

    @property
    def is_thinking(self) -> bool:
        """Whether the model is seen to reason, although no content has come."""
        return False

    @property
    def is_empty(self) -> bool:
        """Whether the answer is complete, has no content, and has no finish reason that explains that."""
        return False

    @property
    def finish_reason(self) -> str | None:
        return None

    @property
    def usage(self) -> dict[str, Any]:
        return {}


class ResponseDecoder(Decoder):
    """*reframe* makes a stream of a whole answer, where the dialect can."""

    def __init__(self, reader: Reader, reframe: Callable[[bytes], bytes | None], *, streams: bool) -> None:
        super().__init__()
        self._framing_known = self._has_begun = self._was_written = False
        # The kind of the events that would change nothing here: most are like the one before.
        self._usual: Kind | None = None
        self._doubted_bytes = 0
        self.reader = reader
        self._reframe = reframe
        self._streams = streams
        self._framer = Framer()
        # An event that may mean failure, and all since. They are kept back until a later one tells.
        self._doubted: list[Event] = []

    def surrender(self) -> bytes:
        doubted, self._doubted, self._doubted_bytes = self._doubted, [], 0
        return joined(doubted) + self._framer.flush()

    def tokens(self) -> tuple[int | None, int | None]:
        return self.reader.tokens()

    @property
    def is_thinking(self) -> bool:
        return self.reader.opened_reasoning and not self.has_content

    @property
    def is_empty(self) -> bool:
        return self.complete and self._lacks_content

    @property
    def _lacks_content(self) -> bool:
        reader = self.reader
        return not (self._was_written or reader.ended_with_content) and reader.finish_reason in reader.ordinary_finishes

    @property
    def finish_reason(self) -> str | None:
        return self.reader.finish_reason

    @property
    def usage(self) -> dict[str, Any]:
        return self.reader.usage

    @property
    def pending_bytes(self) -> int:
        return len(self._framer.pending) + self._doubted_bytes

    @property
    def is_document(self) -> bool:
        return type(self._framer) is Framer

    def feed(self, chunk: bytes) -> list[Event]:
        if not self._framing_known:
            chunk = self._choose_framing(chunk)
        self.latest = EMPTY
        events: list[Event] = []
        read, usual = self.reader.read, self._usual
        for raw, name, payload in self._framer.feed(chunk):
            event = read(raw, name, payload)
            if event.kind is usual and event.failure is None:
                self.latest = usual
                events.append(event)
            else:
                events += self._take(event, raw, name, payload)
                if self.failure:
                    break
                read, usual = self.reader.read, self._usual
        return events

    def _choose_framing(self, chunk: bytes) -> bytes:
        # Blank lines may come for minutes before the first byte that tells.
        if first_byte := chunk.lstrip(PADDING)[:1]:
            self._framing_known = True
            if framer := self.reader.choose_framer(first_byte, streams=self._streams):
                chunk, self._framer = self._framer.flush() + chunk, framer
        return chunk

    def _take(self, event: Event, raw: bytes, name: bytes, payload: bytes) -> list[Event]:
        """What is relayed now that *event* has come."""
        self._usual = None
        reader = self.reader
        if self.complete and event.failure:
            # What fails after the terminal event takes nothing away, and is relayed like the rest.
            event = reader.event(raw, EMPTY)
        elif event.kind is ERROR:
            self.failure = self._doubted[0].failure if self._doubted and payload == b"[DONE]" else event.failure
            return []
        is_first, self._has_begun = reader.recognised and not self._has_begun, reader.recognised
        if is_first and name is BARE and not event.failure:
            return self._take_whole(event, payload)
        if not self._streams and reader.recognised and event.kind >= REASONING and not self.complete:
            self.failure = _UNASKED_STREAM
            return []
        events = self._weigh(event) if event.failure or self._doubted else [event]
        for due in events:
            self._note(due.kind)
        return events if self._streams else []

    def _weigh(self, event: Event) -> list[Event]:
        doubted = self._doubted
        doubted.append(event)
        self._doubted_bytes += len(event.raw) + EVENT_OVERHEAD_BYTES
        self.latest = event.kind or self.latest
        # A limit explains a torn call. No finish takes an error back: only more of the answer does.
        is_explained = event.finish_reason and doubted[0].failure is TORN_CALL
        goes_on = REASONING <= event.kind < TERMINAL or (event.kind is TERMINAL and event.size)
        if (goes_on or is_explained) and not event.failure:
            self._doubted, self._doubted_bytes = [], 0
            return doubted
        if event.kind is TERMINAL:
            self.failure = doubted[0].failure
        return []

    def _note(self, kind: Kind) -> None:
        self.latest = kind or self.latest
        if kind >= REASONING:
            self.has_content = True
            self.has_answer |= kind > REASONING
            if kind is TERMINAL:
                self.complete = True
            else:
                self._was_written = True
                self._usual = kind if self._streams else None

    def _take_whole(self, event: Event, payload: bytes) -> list[Event]:
        """*event* is a whole answer in one document."""
        reader = self.reader
        self._was_written = REASONING <= event.kind < TERMINAL
        if self._lacks_content and looks_like_error(loads_if_modest(payload)):
            self.failure = no_answer(payload, reader.content_type)
            return []
        if self._streams:
            if (stream := self._reframe(payload)) is None:
                self.failure = misframed("sent one whole document, but the request asked for a stream")
                return []
            # Its events are read from the start, as if the upstream had sent them.
            self.reader, self._framer = type(reader)(reader.content_type), Framer()
            self.is_reframed, self._framing_known, self._has_begun, self._doubted = True, False, False, []
            events = self.feed(stream)
            self.complete = self.has_answer = self.failure is None
            return events + self.finish(cleanly=True)
        if type(self._framer) is not Framer:
            event.raw = payload  # Comments came before it, which a client that expects JSON cannot read.
        self.complete = self.has_content = self.has_answer = True
        self.latest = TERMINAL
        return [event]

    def finish(self, *, cleanly: bool) -> list[Event]:
        rest = self._framer.flush()
        if type(self._framer) is Framer:
            return self._finish_document(rest, cleanly=cleanly) if self._framing_known and rest else []
        name, payload = self._framer.fields(rest)
        is_torn = bool(payload) and not payload.startswith(b"[DONE]") and not is_json(payload)
        events = []
        # A line of plain text, with nothing before it, is all that the upstream has to say.
        if payload and (not is_torn or (cleanly and name is BARE and not self.reader.recognised)):
            events = self._take(self.reader.read(rest, name, payload), rest, name, payload)
        if self.failure is None and not self.complete:
            self._settle(cleanly=cleanly, is_torn=is_torn)
        if self.complete and rest and not payload:
            events.append(self.reader.event(rest, EMPTY))
        elif events and not self.complete:
            # An error has to follow, and must not become part of this event.
            events[-1].raw = events[-1].raw.rstrip(b"\r\n") + self._framer.frame_end
        return events

    def _settle(self, *, cleanly: bool, is_torn: bool) -> None:
        """Judges a stream that had no terminal event."""
        reader = self.reader
        if self._doubted:
            self.failure = self._doubted[0].failure
        elif reader.finished:
            self.complete = not (is_torn and reader.resumes_after_finish)
        elif not reader.recognised:
            self.failure = reader.stand_in if cleanly else None
        else:
            self.complete = cleanly and reader.may_end_here and not is_torn and not reader.has_torn_call
        if self.complete and not self._streams:
            self.complete, self.failure = False, _UNASKED_STREAM
        self.has_answer |= self.complete

    def _finish_document(self, received: bytes, *, cleanly: bool) -> list[Event]:
        done = received[-1] != _CLOSING_BRACE and _GLUED_DONE.search(received, len(received) - _GLUED_DONE_BYTES)
        body = received[: done.start()] if done else received
        payload = body.lstrip(PADDING)
        event = self.reader.read(body, BARE, payload)
        if event.kind is ERROR or (event.failure and self.reader.recognised):
            self.failure = event.failure
        elif self.reader.recognised:
            return self._take_whole(event, payload)
        elif not cleanly:
            pass
        elif not (self._streams or event.failure) and is_receipt(loads_if_modest(payload)):
            self.reader.finish_reason = "queued"
            return self._take_whole(event, payload)
        elif payload.startswith(b"<") or is_json(payload):
            self.failure = event.failure or self.reader.stand_in or no_answer(payload, self.reader.content_type)
        elif b"\ndata:" in payload:
            # What looked like the start of a document was a stream's first keep-alive.
            self._framer = SseFramer()
            return self.feed(received) + ([] if self.failure else self.finish(cleanly=True))
        elif not Brackets(payload.decode("latin-1")).is_open:
            # One that is open was cut short: a body that the connection's end delimits can still end cleanly.
            self.failure = misframed("sent a whole document that is not valid JSON")
        return []


class PlainDecoder(Decoder):
    """Bytes that are relayed unread: each chunk is content, and a clean end is the whole."""

    def feed(self, chunk: bytes) -> list[Event]:
        self.latest = ACTIVITY
        self.has_content = self.has_answer = True
        return [Event(chunk, ACTIVITY)]

    def finish(self, *, cleanly: bool) -> list[Event]:
        self.complete = cleanly
        return []
