"""Google's generateContent API, on the Gemini API and Vertex."""

import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import msgspec

from gateway.dialects.base import Dialect, Generation
from gateway.dialects.framing import ELEMENT, ArrayFramer, Framer, encode_event, on_one_line
from gateway.dialects.jsontext import (
    NOT_JSON,
    JsonObject,
    as_dict,
    as_dicts,
    as_int,
    as_text,
    dumps,
    loads_or_none,
    utf8,
)
from gateway.dialects.non_answers import misframed
from gateway.dialects.reader import ChoiceReader, ShortText
from gateway.dialects.token_fields import TokenFields
from gateway.dialects.vendors import CAP_CODES
from gateway.model.event import ACTIVITY, EMPTY, REASONING, STRUCTURE, TEXT, Event, Kind, Piece
from gateway.model.failure import Failure

_CONFIGS = ("generationConfig", "generation_config")
_HARMLESS_TOOL = re.compile(r"(?i)function_?declarations|computer_?use|.*search.*|retrieval|google_?maps")
_STATE_REFERENCE = re.compile(
    rb'"file_?[uU]ri"\s*:\s*"(?:gs://|files/|https://generativelanguage)|"file_?[sS]earch_?[sS]tore_?[nN]ames"'
)
# After any error google-genai resumes from the last token that it was sent, unless the answer has a finish reason.
_NOT_TO_BE_RESUMED = b'{"candidates":[{"content":{"role":"model","parts":[{"text":""}]},"finishReason":"OTHER"}]}'


class Position(NamedTuple):
    in_array: bool = False
    is_resumable: bool = False


class _Content(msgspec.Struct, gc=False):
    parts: list[dict[str, Any]] | None = None


class _Candidate(msgspec.Struct, gc=False, rename="camel"):
    index: int | None = 0
    content: _Content | None = None
    finish_reason: Any = None
    continuation_token: Any = None
    grounding_metadata: Any = None
    url_context_metadata: Any = None


class _Usage(msgspec.Struct, gc=False, rename="camel"):
    prompt_token_count: Any = None
    candidates_token_count: Any = None
    thoughts_token_count: Any = None


class _Chunk(msgspec.Struct, gc=False, rename="camel"):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    prompt_feedback: Any = None
    # Code Assist wraps each chunk in another object.
    response: "_Chunk | None" = None
    error: Any = None


class _TextPart(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    text: ShortText


class _TextContent(msgspec.Struct, gc=False):
    parts: tuple[_TextPart]


class _TextCandidate(msgspec.Struct, gc=False, rename="camel"):
    content: _TextContent
    index: int = 0
    finish_reason: None = None
    continuation_token: None = None


class _TextChunk(msgspec.Struct, gc=False, rename="camel"):
    candidates: tuple[_TextCandidate]
    usage_metadata: _Usage | None = None
    prompt_feedback: None = None
    error: None = None


_decode_text_chunk = msgspec.json.Decoder(_TextChunk).decode


class GeminiReader(ChoiceReader):
    decoder = msgspec.json.Decoder(_Chunk)
    resumes_after_finish = True
    ordinary_finishes = ("STOP", None)
    _usage = _Usage()

    def choose_framer(self, first_byte: bytes, *, streams: bool) -> Framer | None:
        return ArrayFramer() if first_byte == b"[" else super().choose_framer(first_byte, streams=streams)

    def tokens(self) -> tuple[int | None, int | None]:
        written = [as_int(self._usage.candidates_token_count), as_int(self._usage.thoughts_token_count)]
        return as_int(self._usage.prompt_token_count), sum(filter(None, written)) or None

    def raises_on(self, name: bytes, payload: bytes, document: dict[str, Any]) -> bool:
        # The SDK is particular about key order, spacing and the code's type, so errors are written anew.
        return False

    def read(self, raw: bytes, name: bytes, payload: bytes) -> Event:
        if (channel := self.flowing) and name != b"error":
            try:
                chunk = _decode_text_chunk(payload)
            except NOT_JSON:
                return super().read(raw, name, payload)
            [candidate] = chunk.candidates
            if candidate.index == channel[1]:
                self._usage = chunk.usage_metadata or self._usage
                text = candidate.content.parts[0].text
                size = len(text) if text.isascii() else len(utf8(text))
                return Event(raw, TEXT, size, ((channel, text),), self.position)
        return super().read(raw, name, payload)

    def read_other(self, raw: bytes, name: bytes, payload: bytes) -> Event:
        self.position = self.position or Position(in_array=name is ELEMENT)
        return super().read_other(raw, name, payload)

    def interpret(self, raw: bytes, name: bytes, value: _Chunk) -> Event | None:
        if value.usage_metadata is not None:
            self._usage = value.usage_metadata
        elif value.candidates is None and value.prompt_feedback is None:
            return self.interpret(raw, name, value.response) if value.response else None
        self.position = self.position or Position(in_array=name is ELEMENT)
        kind = EMPTY if self.recognised else STRUCTURE
        self.recognised = True
        if value.prompt_feedback and (blocked := as_dict(value.prompt_feedback).get("blockReason")):
            self.finish_reason = as_text(blocked)
        pieces: list[Piece] = []
        finish = self.flowing = None
        for candidate in value.candidates or ():
            index, found = candidate.index or 0, EMPTY
            if candidate.continuation_token:
                self.position = self.position._replace(is_resumable=True)
            for part in (candidate.content and candidate.content.parts) or ():
                part_kind = _read_part(part, index, pieces)
                # Text that is followed by reasoning is still an answer.
                found = max(found, part_kind) if part_kind <= REASONING else part_kind
            if found:
                kind = found
            elif candidate.grounding_metadata or candidate.url_context_metadata:
                kind = ACTIVITY
            if candidate.finish_reason and candidate.finish_reason != "FINISH_REASON_UNSPECIFIED":
                if failure := self.finish(finish := as_text(candidate.finish_reason), index):
                    return self.failed(failure)
                self.mark(index, finished=True)
            elif found or index not in self.choices:
                self.mark(index, finished=False)
                self.flowing = ("text", index) if found is TEXT else None
        return self.event(raw, kind, pieces, finish)


class _EventStreamReader(GeminiReader):
    """For a client that asked for events, and would find none in an array."""

    def interpret(self, raw: bytes, name: bytes, value: _Chunk) -> Event | None:
        if name is ELEMENT and value.candidates:
            return self.failed(misframed("sent a JSON array, but the request asked for events"))
        return super().interpret(raw, name, value)


def _read_part(part: dict[str, Any], index: int, pieces: list[Piece]) -> Kind:
    if text := part.get("text"):
        thought = part.get("thought")
        pieces.append((("reasoning" if thought else "text", index), as_text(text)))
        return REASONING if thought else TEXT
    if call := as_dict(part.get("functionCall") or part.get("toolCall")):
        pieces.append((("label", index), as_text(call.get("id")) + as_text(call.get("name"))))
        partial = (
            as_text(value)
            for argument in as_dicts(call.get("partialArgs"))
            for field, value in argument.items()
            if field.endswith("Value")
        )
        pieces.append((("tool", index, as_text(call.get("id"))), as_text(call.get("args")) + "".join(partial)))
    elif code := as_dict(part.get("executableCode")):
        pieces.append((("code", index), as_text(code.get("code"))))
    elif part.keys() <= {"text", "thought", "thoughtSignature"}:
        return EMPTY
    return ACTIVITY


def _resumes(body: JsonObject) -> bool:
    return body.has("continuationToken") or body.has("continuation_token")


class Gemini(Generation):
    name = "gemini"
    operation = "generate_content"
    path_endings = (":generatecontent",)
    reader = GeminiReader
    turns_field = "contents"
    effort_fields = (
        *(("generationConfig", "thinkingConfig", name) for name in ("thinkingLevel", "thinkingBudget")),
        # google-genai writes these two in snake case, whatever the case around them.
        *(("generationConfig", "thinkingConfig", name) for name in ("thinking_level", "thinking_budget")),
        *(("generation_config", "thinking_config", name) for name in ("thinking_level", "thinking_budget")),
    )
    token_fields = TokenFields(
        names=("maxOutputTokens", "max_output_tokens"),
        within=_CONFIGS,
        budget_objects=("thinkingConfig", "thinking_config"),
        budget_names=("thinkingBudget", "thinking_budget"),
        budget_minimums=(128, 512),
        budget_must_fit=False,
    )

    def __init__(self, *, streaming: bool, as_array: bool = False) -> None:
        super().__init__("google")
        self._streaming = streaming
        self._as_array = as_array
        if as_array:
            self.stream_type = b"application/json"
        elif streaming:
            self.reader = _EventStreamReader

    def claim(self, method: str, path: str, query: str, headers: dict[bytes, bytes]) -> Dialect | None:
        if method != "POST" or not path.endswith(":streamgeneratecontent"):
            return super().claim(method, path, query, headers)
        options = dict(parse_qsl(query))
        return Gemini(streaming=True, as_array=options.get("alt", options.get("$alt")) != "sse")

    def streams(self, body: JsonObject) -> bool:
        return self._streaming

    def reframe(self, document: bytes) -> bytes:
        return (b"[%s]" if self._as_array else b"data: %s\n\n") % on_one_line(document)

    def may_answer_empty(self, body: JsonObject) -> bool:
        stops = (body.small(config, name) for config in _CONFIGS for name in ("stopSequences", "stop_sequences"))
        return any(stops) or super().may_answer_empty(body)

    def has_side_effects(self, body: JsonObject) -> bool:
        tools = body.get("tools")
        if _resumes(body) or (tools is None and body.has("tools")):
            return True
        kinds = (kind for tool in as_dicts(tools) or [as_dict(tools)] for kind in tool if tool[kind] is not None)
        return not all(map(_HARMLESS_TOOL.fullmatch, kinds))

    def is_pinned(self, body: JsonObject) -> bool:
        is_cached = body.has("cachedContent") or body.has("cached_content")
        return is_cached or _resumes(body) or self.mentions(body, _STATE_REFERENCE)

    def error_ending(self, failure: Failure, position: Position | None) -> bytes:
        # An error in Google's own shape keeps its details, such as the quota and the retry delay.
        original = as_dict(as_dict(loads_or_none(failure.body or b"")).get("error"))
        is_native = original.get("code") == failure.status and "status" in original
        error = dumps({"error": original} if is_native else self.error_document(failure))
        if position is None:
            return b"[" + error + b"]" if self._as_array else encode_event(error)
        events = (_NOT_TO_BE_RESUMED, error) if position.is_resumable and failure.code in CAP_CODES else (error,)
        if position.in_array:
            return b",\n".join((b"", *events)) + b"]"
        return b"".join(map(encode_event, events))

    def heartbeat(self, position: Position | None) -> bytes:
        # The SDK raises on a comment.
        return b"\n"
