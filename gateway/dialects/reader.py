"""What all dialects share in reading the frames of a response."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import msgspec

from gateway.dialects.brackets import Brackets
from gateway.dialects.errors import read_error
from gateway.dialects.framing import BARE, Framer, SseFramer
from gateway.dialects.jsontext import NOT_JSON, as_dict, as_int, decode_leniently, loads_if_modest, strings_in, utf8
from gateway.dialects.non_answers import TORN_CALL, failing_finish, looks_like_error, no_answer
from gateway.model.event import ACTIVITY, EMPTY, ERROR, MEDIA, STRUCTURE, Event, Kind, Piece
from gateway.model.failure import Failure

# An API allows 128 choices; the bound only stops a broken server from growing a reader's tables.
MAX_TRACKED = 4096
# A model writes a few bytes at a time. Base64 that comes this much at once was put there by a server.
MEDIA_BYTES = 1024
# Only media makes an event this large. It is read without that, and never rewritten: each copy would count.
HUGE_EVENT_BYTES = 16 * 1024 * 1024
# What the commonest events carry.
ShortText = Annotated[str, msgspec.Meta(min_length=1, max_length=MEDIA_BYTES - 1)]
_BASE64 = re.compile(r"[A-Za-z0-9+/=]*")
_DATA_URL = re.compile(rf";base64,({_BASE64.pattern})")
_DATA_URL_IN_JSON = re.compile(rb";base64,([A-Za-z0-9+/=]*+(?:\\/[A-Za-z0-9+/=]*+)*+)")
_PINGS = ("ping", "keepalive")


class Reader(ABC):
    """Says what each frame of one response is."""

    # The few fields of an event that matter; msgspec skips the rest without building them.
    decoder: ClassVar[msgspec.json.Decoder[Any]]
    usage_fields: ClassVar[tuple[str, str]] = ("input_tokens", "output_tokens")
    # Whether more content is known to follow a finish reason, so that half an event after one is a loss.
    resumes_after_finish: ClassVar[bool] = False
    # The finish reasons that call an answer whole. A limit, a filter or a refusal explains an empty or a torn one.
    ordinary_finishes: ClassVar[tuple[str | None, ...]] = ()

    def __init__(self, content_type: bytes = b"") -> None:
        # Whether any of an answer has come, if only its opening.
        self.recognised = False
        self.opened_reasoning = self.ended_with_content = self._in_media = False
        # Whether the last event is one that some servers close with, in place of a finish reason.
        self.may_end_here = False
        # Whether an event's name came in a frame of its own.
        self.saw_lone_name = False
        # What to report if no answer comes, once something else has.
        self.stand_in: Failure | None = None
        self.position: Any = None
        self.finish_reason: str | None = None
        self.content_type = content_type
        self.usage: dict[str, Any] = {}
        # The arguments of each tool call under way, by choice and call.
        self.calls: dict[tuple[object, object], Brackets] = {}

    @abstractmethod
    def interpret(self, raw: bytes, name: bytes, value: Any) -> Event | None:
        """None for JSON that is no event of this dialect."""

    @property
    def finished(self) -> bool:
        """Whether every choice has a finish reason on or after its last content."""
        return self.finish_reason is not None

    @property
    def has_torn_call(self) -> bool:
        return any(call.is_open for call in self.calls.values())

    def choose_framer(self, first_byte: bytes, *, streams: bool) -> Framer | None:
        """How a body that starts so is cut; None if it is one document. Servers' content types are often wrong."""
        return None if first_byte in b"{[<" else SseFramer()

    def tokens(self) -> tuple[int | None, int | None]:
        """Input and output tokens, as far as the upstream has reported them."""
        read, written = self.usage_fields
        return as_int(self.usage.get(read)), as_int(self.usage.get(written))

    def raises_on(self, name: bytes, payload: bytes, document: dict[str, Any]) -> bool:
        """Whether this dialect's clients raise on an error event as it stands."""
        return bool(document.get("error"))

    def done(self, raw: bytes) -> Event:
        """What `[DONE]` means here."""
        return self.event(raw, EMPTY)

    def read(self, raw: bytes, name: bytes, payload: bytes) -> Event:
        readable = payload if len(payload) <= HUGE_EVENT_BYTES else _without_bulk(payload)
        try:
            try:
                value = self.decoder.decode(readable)
            except NOT_JSON:
                if not payload:
                    self.saw_lone_name |= bool(name)
                    return self.event(raw, EMPTY)
                if payload.startswith(b"[DONE]"):
                    return self.done(raw)
                value = decode_leniently(self.decoder, readable)
            if not value.error and name != b"error" and (event := self.interpret(raw, name, value)):
                return event
        except NOT_JSON:
            pass
        return self.read_other(raw, name, payload)

    def read_other(self, raw: bytes, name: bytes, payload: bytes) -> Event:
        """An error, a keep-alive or an unknown shape."""
        document = loads_if_modest(payload)
        fields = as_dict(document[0] if isinstance(document, list) and document else document)
        if name == b"error" or fields.get("error") or "error" in (fields.get("object"), fields.get("type")):
            audible = name != BARE and raw.endswith((b"\n\n", b"\n\r\n", b"\r\r"))
            failure = replace(
                read_error(document if fields else payload.decode(errors="replace")),
                body=payload if fields.get("error") else None,
                event=raw if audible and self.raises_on(name, payload, fields) else None,
            )
            return self.failed(failure)
        if document == {} or payload.isspace() or b"ping" in (name, payload) or fields.get("type") in _PINGS:
            return self.event(raw, EMPTY)
        # Nothing says which part of an unknown shape was generated, so all of its text counts.
        texts = () if document is None else strings_in(document)
        size = len(payload) if document is None else sum(map(counted_bytes, texts))
        event = Event(raw, ACTIVITY if self.recognised else STRUCTURE, size, (), self.position)
        # Once the answer is finished, only an error in a known shape counts against it.
        if looks_like_error(document) and (self.resumes_after_finish or not self.finished):
            event.failure = no_answer(payload, self.content_type)
        elif not (self.recognised or self.stand_in):
            self.stand_in = no_answer(payload, self.content_type)
        return event

    def event(self, raw: bytes, kind: Kind, pieces: Sequence[Piece] = (), finish: str | None = None) -> Event:
        size = media = 0
        for _, text in pieces:
            size += len(text) if text.isascii() else len(utf8(text))
            if len(text) >= MEDIA_BYTES:
                found, self._in_media = _media_in(text, goes_on=self._in_media)
                media += found
        return Event(raw, kind, size - media, (MEDIA, *pieces) if media else pieces, self.position, finish)

    def failed(self, failure: Failure) -> Event:
        return Event(b"", ERROR, failure=failure)

    def add_arguments(self, call: tuple[object, object], text: str) -> None:
        if brackets := self.calls.get(call):
            brackets.feed(text)
        elif len(self.calls) < MAX_TRACKED:
            self.calls[call] = Brackets(text)

    def close_call(self, event: Event, index: int | None) -> Event:
        """Clients run a call at the event that closes it. Only the finish tells whether a limit tore it."""
        if (call := self.calls.get((0, index))) and call.is_open:
            event.failure = TORN_CALL
        return event

    def finish(self, reason: str, choice: object = 0) -> Failure | None:
        """Notes a choice's finish reason. Returns the failure that it means, or that it covers up."""
        self.finish_reason = reason
        is_ordinary = reason in self.ordinary_finishes
        if self.calls:
            if is_ordinary and any(call.is_open for key, call in self.calls.items() if key[0] == choice):
                return TORN_CALL
            self.calls = {key: call for key, call in self.calls.items() if key[0] != choice}
        return None if is_ordinary else failing_finish(reason)


class ChoiceReader(Reader):
    """For a response with several answers, each of which has to finish."""

    def __init__(self, content_type: bytes = b"") -> None:
        super().__init__(content_type)
        # The channel that the last event extended, if its choice is unfinished. Nearly every event only adds to that,
        # and needs no bookkeeping, so a reader first tries a shape so narrow that msgspec does all the checking.
        self.flowing: tuple[Any, ...] | None = None
        # For each choice seen, whether a finish reason came on or after its last content.
        self.choices: dict[object, bool] = {}

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None and all(self.choices.values())

    def mark(self, index: object, *, finished: bool) -> None:
        if index in self.choices or len(self.choices) < MAX_TRACKED:
            self.choices[index] = finished


def counted_bytes(text: str) -> int:
    size = len(text) if text.isascii() else len(utf8(text))
    return size if size < MEDIA_BYTES else size - _media_in(text, goes_on=False)[0]


def _without_bulk(payload: bytes) -> bytes:
    """Keeps enough of each data URL to show that it is media. Beside one emoji, a string takes four bytes a letter."""
    parts, start, view = [], 0, memoryview(payload)
    for url in _DATA_URL_IN_JSON.finditer(payload):
        if url.end() - url.start(1) > MEDIA_BYTES:
            parts += [view[start : url.start(1)], memoryview(b"A" * MEDIA_BYTES)]
            start = url.end()
    return b"".join([*parts, view[start:]]) if parts else payload


def _media_in(text: str, *, goes_on: bool) -> tuple[int, bool]:
    """How much of *text* is the data of data URLs, and whether it ends in such. *goes_on*: it begins in such."""
    size = end = start.end() if goes_on and (start := _BASE64.match(text)) else 0
    for url in _DATA_URL.finditer(text, end):
        size, end = size + url.end() - url.start(1), url.end()
    return size, end == len(text)
