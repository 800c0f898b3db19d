"""OpenAI's Chat Completions and legacy Completions, as some thirty providers speak them."""

import re
from typing import Any

import msgspec

from gateway.dialects.base import Generation, has_hosted_action
from gateway.dialects.chat_shapes import Shape, shape_like
from gateway.dialects.errors import read_error
from gateway.dialects.framing import BARE, SseFramer, on_one_line
from gateway.dialects.jsontext import (
    NOT_JSON,
    JsonObject,
    as_dict,
    as_dicts,
    as_int,
    as_text,
    loads_if_modest,
    loads_or_none,
    strings_in,
    utf8,
)
from gateway.dialects.non_answers import TORN_CALL, UNFINISHED, broken_off, looks_like_error, no_answer
from gateway.dialects.reader import HUGE_EVENT_BYTES, MAX_TRACKED, ChoiceReader
from gateway.dialects.token_fields import TokenFields
from gateway.model.event import ACTIVITY, EMPTY, REASONING, STRUCTURE, TERMINAL, TEXT, Event, Kind, Piece

REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_text", "reasoning_details")
# Fields that label a delta and carry nothing.
LABELS = frozenset({"role", "name", "channel", "index", "token_id", "provider_metadata"})
_GENERATED = ("content", "refusal", "tool_calls", "function_call", *REASONING_FIELDS)
# A signature, or media in base64 or at a URL.
_OPAQUE = re.compile(r"[!-~]{64,}")
_FLOWING_KINDS = {"text": TEXT, "reasoning": REASONING, "tool": ACTIVITY}
_CHOICES = msgspec.json.Decoder(list[dict[str, msgspec.Raw]])


class _Choice(msgspec.Struct, gc=False):
    index: int | str | None = 0
    delta: dict[str, Any] | None = None
    message: dict[str, Any] | None = None
    text: Any = None
    finish_reason: Any = None
    error: Any = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Any = None
    error: Any = None
    x_groq: Any = None


class ChatReader(ChoiceReader):
    """Its position is whether the events have an `id:` field."""

    decoder = msgspec.json.Decoder(_Chunk)
    usage_fields = ("prompt_tokens", "completion_tokens")
    ordinary_finishes = ("stop", "tool_calls", "function_call", "eos", "end_turn", "tool_use", None)
    _flowing_kind: Kind
    _shape: Shape

    def __init__(self, content_type: bytes = b"") -> None:
        super().__init__(content_type)
        # The id and the name last seen for each choice and call number.
        self._labels: dict[tuple[object, int | None], tuple[str, str]] = {}
        # The choices that have had content.
        self._begun: set[object] = set()
        # The last chunk, if it brought neither content nor a finish.
        self._idle_chunk = b""

    def done(self, raw: bytes) -> Event:
        if not self.finished and looks_like_error(loads_if_modest(last := _payload_of(self._idle_chunk))):
            return self.failed(no_answer(last, self.content_type))
        if not self.recognised:
            return self.failed(self.stand_in or UNFINISHED)
        return self.failed(TORN_CALL) if self.has_torn_call else self.event(raw, TERMINAL)

    def read(self, raw: bytes, name: bytes, payload: bytes) -> Event:
        if (channel := self.flowing) and not name:
            try:
                [choice] = self._shape(payload).choices
            except NOT_JSON:
                return super().read(raw, name, payload)
            news = choice.delta.news if choice.delta else choice.text
            if choice.index == channel[1] and (
                text := news if type(news) is str else self._arguments(news[0], channel)
            ):
                size = len(text) if text.isascii() else len(utf8(text))
                return Event(raw, self._flowing_kind, size, ((channel, text),), self.position)
        return super().read(raw, name, payload)

    def _arguments(self, call: Any, channel: tuple[Any, ...]) -> str:
        """Nothing unless *call* is the one that is flowing."""
        if call.index != channel[2]:
            return ""
        self.add_arguments(channel[1:], text := call.function.arguments)
        return str(text)

    def interpret(self, raw: bytes, name: bytes, value: _Chunk) -> Event | None:
        choices = value.choices
        if value.x_groq and (error := as_dict(value.x_groq).get("error")):
            return self.failed(broken_off(as_text(error)))
        if choices is None and (not value.usage or looks_like_error(loads_if_modest(_payload_of(raw)))):
            return None
        if name is not BARE and choices and all(map(self._is_whole, choices)) and len(raw) <= HUGE_EVENT_BYTES:
            # SDKs would find no delta in it.
            raw = _as_event(SseFramer().fields(raw)[1].lstrip(), has_messages=True) or raw
            choices = [msgspec.structs.replace(choice, delta=None) for choice in choices]
        return self._read_chunk(raw, name, choices or [], value.usage)

    def _is_whole(self, choice: _Choice) -> bool:
        """After deltas, a message only repeats them, even if the server numbers its choice differently."""
        if choice.delta or not (choice.finish_reason and choice.message):
            return False
        return (choice.index or 0) not in self._begun and all(map(self.choices.get, self._begun))

    def _read_chunk(self, raw: bytes, name: bytes, choices: list[_Choice], usage: Any) -> Event:
        kind = EMPTY
        if not self.recognised:
            kind, self.recognised = STRUCTURE, bool(choices)
            self.position = name is not BARE and (self.position or raw.startswith(b"id:") or b"\nid:" in raw)
        pieces: list[Piece] = []
        finish = torn = self.flowing = None
        for choice in choices:
            index = choice.index or 0
            # Some servers send both: the text so far beside each delta, or an empty delta beside a whole message.
            delta = choice.delta
            if delta is None or name is BARE:
                delta = choice.message or delta
            found = self._read_delta(delta or {"content": choice.text}, index, pieces)
            if found > kind:
                kind = found
            if found and len(self._begun) < MAX_TRACKED:
                self._begun.add(index)
            if choice.error:
                return self.failed(read_error({"error": choice.error}))
            if choice.finish_reason:
                failure = self.finish(finish := as_text(choice.finish_reason), index)
                if failure and failure is not TORN_CALL:
                    return self.failed(failure)
                # Some servers state the finish before the last of the arguments, so later chunks decide.
                torn = torn or failure
                self.mark(index, finished=not failure)
            elif found or index not in self.choices:
                self.mark(index, finished=False)
                channel = pieces[0][0] if len(pieces) == len(choices) == 1 and not usage else None
                if channel and _FLOWING_KINDS.get(channel[0]) is found and (shape := shape_like(delta)):
                    self.flowing, self._flowing_kind, self._shape = channel, found, shape
        # Where usage comes with every chunk, it does not tell the last one.
        self.may_end_here = bool(usage) and not kind and not (choices and self.usage)
        if usage:
            self.usage = as_dict(usage)
        self._idle_chunk = b"" if finish or kind >= REASONING else raw
        event = self.event(raw, kind, pieces, finish)
        event.failure = torn
        return event

    def _read_delta(self, delta: dict[str, Any], index: object, pieces: list[Piece]) -> Kind:
        has_text = has_more = reasons = False
        reasoning = ""
        for field, value in delta.items():
            if not value or field in LABELS:
                continue
            if field == "content" and type(value) is str:
                pieces.append((("text", index), value))
                has_text = True
            elif field in REASONING_FIELDS:
                # One delta may mirror the same reasoning in several fields.
                text = value if type(value) is str else _join(as_dicts(value), "text", "summary")
                reasoning = max(reasoning, text, key=lambda text: len(utf8(text))) if reasoning else text
                reasons = reasons or bool(text) or any(part.get("data") for part in as_dicts(value))
            elif field == "content" and type(value) is list:
                for part in as_dicts(value):
                    if text := as_text(part.get("text")):
                        pieces.append((("text", index), text))
                        has_text = True
                    elif thinking := part.get("thinking"):
                        pieces.append((("reasoning", index), _join(as_dicts(thinking), "text") or as_text(thinking)))
                    reasons = reasons or part.get("type") == "thinking"
                    has_more = has_more or part.get("type") not in ("text", "thinking")
            elif field in ("refusal", "content"):
                pieces.append(((field, index), as_text(value)))
                has_text = True
            elif field in ("tool_calls", "function_call"):
                for call in as_dicts(value) if field == "tool_calls" else [{"function": value}]:
                    has_more |= self._read_call(call, index, pieces)
            elif any(strings_in(value)):
                # Audio, images, annotations, a server's own tools, or something new.
                has_more = True
                pieces.append((("other", index), _other_text(delta, field)))
        if reasoning:
            pieces.append((("reasoning", index), reasoning))
        if has_more or (reasons and has_text):
            return ACTIVITY
        return TEXT if has_text else REASONING if reasons else EMPTY

    def _read_call(self, call: dict[str, Any], index: object, pieces: list[Piece]) -> bool:
        function = as_dict(call.get("function") or call.get("custom"))
        call_id, name = as_text(call.get("id")), as_text(function.get("name"))
        number = as_int(call.get("index"))
        if call_id or name:
            # Some servers repeat a call's id and name in each of its deltas.
            last_id, last_name = self._labels.get((index, number), ("", ""))
            new_id = "" if call_id == last_id else call_id
            pieces.append((("label", index), new_id + (name if new_id or name != last_name else "")))
            if len(self._labels) < MAX_TRACKED:
                self._labels[index, number] = (call_id or last_id, name or last_name)
        if arguments := as_text(function.get("arguments") or function.get("input")):
            pieces.append((("tool", index, call_id if number is None else number), arguments))
            if function.get("arguments"):  # A custom tool's input is free text.
                self.add_arguments((index, number), arguments)
        return bool(arguments or call_id or name)


class CompletionsReader(ChatReader):
    def read_other(self, raw: bytes, name: bytes, payload: bytes) -> Event:
        fields = as_dict(loads_if_modest(payload))
        if fields.keys() >= {"content", "stop"} and not fields.get("error"):  # llama.cpp's own shape.
            finish = fields["stop"] and (fields.get("stop_type") or "stop")
            return self._read_chunk(raw, name, [_Choice(text=fields["content"], finish_reason=finish)], None)
        if fields.keys() == {"value"}:  # Writer's, which has no ending.
            event = self._read_chunk(raw, name, [_Choice(text=fields["value"])], None)
            self.may_end_here = True
            return event
        return super().read_other(raw, name, payload)


def _payload_of(raw: bytes) -> bytes:
    return raw[raw.find(b"{") :]


def _other_text(delta: dict[str, Any], field: str) -> str:
    value = delta[field]
    if field == "audio":
        return as_text(as_dict(value).get("transcript"))
    # Beside known content, a string in an unknown field is a label or a mirror of it.
    is_text = type(value) is str and not any(map(delta.get, _GENERATED)) and not _OPAQUE.fullmatch(value)
    return value if is_text else ""


def _join(parts: list[dict[str, Any]], *fields: str) -> str:
    return "".join(as_text(part.get(field)) for part in parts for field in fields)


def _as_event(document: bytes, *, has_messages: bool) -> bytes | None:
    """A whole answer as the one chunk of a stream."""
    chunk = JsonObject.of(document)
    if chunk is None or not (listed := chunk.skim("choices", _CHOICES)):
        return None
    choices = [JsonObject({"index": msgspec.Raw(b"%d" % n)} | fields) for n, fields in enumerate(listed)]
    for choice in choices if has_messages else ():
        chunk.set("object", "chat.completion.chunk")
        choice.fields["delta"] = choice.fields.pop("message", msgspec.Raw(b"{}"))
        delta = JsonObject.of(choice.fields["delta"]) or JsonObject({})
        if calls := as_dicts(loads_or_none(delta.fields.get("tool_calls", b""))):
            delta.set("tool_calls", [call | {"index": number} for number, call in enumerate(calls)])
        if calls or not delta.fields:
            choice.set("delta", delta)
    chunk.set("choices", [choice.fields for choice in choices])
    return b"data: %s\n\n" % on_one_line(chunk.encode())


class _Chunked(Generation):
    reader: type[ChatReader] = ChatReader

    def may_answer_empty(self, body: JsonObject) -> bool:
        # A stop sequence is reported like any other stop.
        return body.has("stop") or body.has("stop_token_ids") or super().may_answer_empty(body)

    def has_side_effects(self, body: JsonObject) -> bool:
        # Mistral keeps an agent's tools on its side.
        tools = body.fields.get("tools")
        return body.has("agent_id") or has_hosted_action(tools, lambda tool: tool["type"] in ("function", "custom"))

    def is_pinned(self, body: JsonObject) -> bool:
        return body.has("agent_id") or super().is_pinned(body)

    def reframe(self, document: bytes) -> bytes | None:
        event = _as_event(document, has_messages=isinstance(self, Chat))
        return event and event + b"data: [DONE]\n\n"

    def heartbeat(self, position: bool | None) -> bytes:
        # Once it has seen an id, the Python SDK takes every blank line for an event, and fails to parse it.
        return super().heartbeat(position)[: -1 if position else None]


class Chat(_Chunked):
    name = "chat"
    path_endings = ("/chat/completions",)
    effort_fields = (
        ("reasoning_effort",),
        ("reasoning", "effort"),
        ("reasoning", "max_tokens"),
        ("thinking", "budget_tokens"),
    )
    token_fields = TokenFields(
        names=("max_tokens", "max_completion_tokens"),
        overrides=("n_predict",),
        floors=("min_tokens",),
        selectable=True,
        budget_objects=("thinking", "reasoning"),
        budget_names=("budget_tokens", "max_tokens"),
    )


class Completions(_Chunked):
    name = "completions"
    operation = "text_completion"
    path_endings = ("/completions", "/completion")
    reader = CompletionsReader
    turns_field = "prompt"
    token_fields = TokenFields(
        names=("max_tokens",), overrides=("n_predict", "max_completion_tokens"), floors=("min_tokens",), default=16
    )

    def may_answer_empty(self, body: JsonObject) -> bool:
        # Often nothing belongs between a text and its suffix.
        return body.has("suffix") or super().may_answer_empty(body)

    def echoes_prompt(self, body: JsonObject) -> bool:
        return body.has("echo")
