"""OpenAI's Responses API."""

import re
from typing import Any, TypedDict
from urllib.parse import parse_qsl

import msgspec

from gateway.dialects.base import TEXT_IDLE_SECONDS, Dialect, Generation, asks_for_stream, has_hosted_action
from gateway.dialects.errors import read_error
from gateway.dialects.framing import BARE, encode_event
from gateway.dialects.jsontext import JsonObject, as_dict, as_dicts, as_text, dumps
from gateway.dialects.non_answers import UNFINISHED
from gateway.dialects.reader import MEDIA_BYTES, Reader, counted_bytes
from gateway.dialects.resumed import Resumed
from gateway.dialects.token_fields import TokenFields
from gateway.model.event import ACTIVITY, EMPTY, REASONING, STRUCTURE, TERMINAL, TEXT, Event, Kind, Piece
from gateway.model.failure import Failure

_DELTA_KINDS = {
    "response.output_text.delta": TEXT,
    "response.refusal.delta": TEXT,
    "response.reasoning.delta": REASONING,
    "response.reasoning_text.delta": REASONING,
    "response.reasoning_summary_text.delta": REASONING,
}
_UNCOUNTED_DELTAS = frozenset({"response.audio.delta", "response.shell_call_output_content.delta"})
_OPENINGS = ("response.created", "response.queued", "response.in_progress")
_ENDINGS = ("response.completed", "response.incomplete", "response.done", "response.failed", "response.cancelled")
_CALL_ARGUMENTS = ("arguments", "input", "code", "action", "actions", "operation", "queries")
_STATE_REFERENCE = re.compile(
    rb'"(?:file_id|container)"\s*:\s*"|"(?:file_ids|vector_store_ids)"\s*:\s*\[\s*"|"item_reference"'
)
# An item reference may leave out its type.
_BARE_REFERENCE = re.compile(rb'\{\s*(?:"type"\s*:\s*null\s*,\s*)?"id"\s*:\s*"[^"]+"\s*(?:,\s*"type"\s*:\s*null\s*)?\}')
_TOOLS = re.compile(rb'"tools"\s*:')

# The response's identity, once it has been created, and the last sequence number.
_Position = tuple[dict[str, Any] | None, int]


_Scalar = str | float | bool | None


# Only these fields of an answer are built. Its log probabilities can be a hundred times the size of its text.
class _Part(TypedDict, total=False):
    text: Any
    refusal: Any


class _Item(TypedDict, total=False):
    type: Any
    summary: list[_Part | _Scalar] | _Part | _Scalar
    content: list[_Part | _Scalar] | _Part | _Scalar
    call_id: Any
    name: Any
    arguments: Any
    input: Any
    code: Any
    action: Any
    actions: Any
    operation: Any
    queries: Any


class _Response(TypedDict, total=False):
    id: Any
    created_at: Any
    model: Any
    background: Any
    status: Any
    error: Any
    incomplete_details: Any
    usage: Any
    output: list[_Item | _Scalar] | _Scalar


class _InputItem(msgspec.Struct, gc=False):
    tools: msgspec.Raw = msgspec.Raw()


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    sequence_number: int | None = None
    output_index: int | None = None
    delta: Any = None
    item: _Item | _Scalar = None
    response: _Response | _Scalar = None
    error: Any = None
    # What the `.added` and `.done` events of one part carry.
    part: _Part | _Scalar = None
    text: Any = None
    refusal: Any = None
    arguments: Any = None
    input: Any = None
    code: Any = None
    command: Any = None
    # Of a whole response.
    object: Any = None
    output: list[_Item | _Scalar] | _Item | _Scalar = None
    status: Any = None
    background: Any = None
    incomplete_details: Any = None
    usage: Any = None


_INPUT = msgspec.json.Decoder(list[_InputItem])


def _part_text(part: dict[str, Any]) -> str:
    return as_text(part.get("text") or part.get("refusal"))


def _item_text(item: dict[str, Any]) -> str:
    """All that the model wrote in an output item, as against what a tool returned."""
    kind = as_text(item.get("type"))
    if kind in ("message", "reasoning"):
        parts = as_dicts(item.get("content"))
        return "".join(map(_part_text, as_dicts(item["summary"]) + parts if "summary" in item else parts))
    if kind.endswith("_output"):
        return ""
    if isinstance(item.get("action"), dict):
        # A search lists the pages that it found inside its action.
        item = item | {"action": {field: value for field, value in item["action"].items() if field != "sources"}}
    return "".join(as_text(item.get(field)) for field in ("call_id", "name", *_CALL_ARGUMENTS))


class ResponsesReader(Reader):
    decoder = msgspec.json.Decoder(_Event)
    ordinary_finishes = ("completed", "done")

    def __init__(self, content_type: bytes = b"") -> None:
        super().__init__(content_type)
        self._identity: dict[str, Any] | None = None
        self._sequence = -1
        self._total = 0
        # Bytes counted for each item that is still open.
        self._counted: dict[int | None, int] = {}

    @property
    def finished(self) -> bool:
        return False

    def done(self, raw: bytes) -> Event:
        if self.finish_reason or not self.recognised:
            return self.event(raw, EMPTY)
        # Relayed, it would hide from SDKs the error that has to follow.
        return self.failed(UNFINISHED)

    def raises_on(self, name: bytes, payload: bytes, document: dict[str, Any]) -> bool:
        # SDKs need the top-level error, and Codex heeds nothing but this type.
        return document.get("type") == "response.failed" and bool(document.get("error"))

    def interpret(self, raw: bytes, name: bytes, value: _Event) -> Event | None:
        kind = value.type
        content_kind = _DELTA_KINDS.get(kind)
        if content_kind is None and not kind.startswith("response."):
            if name is BARE and (isinstance(value.output, list) or value.object == "response"):
                self.recognised = True
                return self._end(raw, msgspec.structs.asdict(value))
            if kind != "keepalive":
                return None
        self.recognised |= kind != "keepalive"
        self._sequence = sequence = self._sequence + 1 if value.sequence_number is None else value.sequence_number
        self.position = position = (self._identity, sequence)
        if content_kind or kind.endswith(".delta"):
            index, text = value.output_index, value.delta
            if not text:
                return self.event(raw, EMPTY)
            if content_kind and type(text) is str and text.isascii() and len(text) < MEDIA_BYTES:
                event = Event(raw, content_kind, len(text), (((kind, index), text),), position)
            elif kind in _UNCOUNTED_DELTAS:
                return self.event(raw, ACTIVITY)
            else:
                event = self.event(raw, content_kind or ACTIVITY, (((kind, index), text := as_text(text)),))
                if kind == "response.function_call_arguments.delta":
                    self.add_arguments((0, index), text)
            self._total += event.size
            self._counted[index] = self._counted.get(index, 0) + event.size
            return event
        if kind in _OPENINGS:
            return self._open(raw, kind, as_dict(value.response))
        if kind in _ENDINGS:
            return self._end(raw, {"status": kind.removeprefix("response.")} | as_dict(value.response))
        return self._read_item_event(raw, kind, value)

    def _open(self, raw: bytes, kind: str, response: dict[str, Any]) -> Event:
        if self._identity is not None:
            return self.event(raw, EMPTY)
        if kind == "response.created":
            self._identity = {field: response[field] for field in ("id", "created_at", "model") if field in response}
            self.position = (self._identity, self._sequence)
        return self.event(raw, STRUCTURE)

    def _read_item_event(self, raw: bytes, kind: str, value: _Event) -> Event:
        index = value.output_index
        if kind.startswith("response.output_item."):
            item = as_dict(value.item)
            self.opened_reasoning |= item.get("type") == "reasoning"
            is_call = item.get("type") not in ("message", "reasoning")
            event = self._count_rest(raw, ACTIVITY if is_call else STRUCTURE, index, _item_text(item))
            if kind.endswith(".done"):
                self._counted.pop(index, None)
                if item.get("type") == "function_call":
                    self._restate_call(index, item.get("arguments"))
                    self.close_call(event, index)
            return event
        if kind.endswith((".added", ".done")) and "call_output" not in kind:
            whole = value.text or value.refusal or value.arguments or value.input or value.code or value.command
            event = self._count_rest(raw, STRUCTURE, index, as_text(whole) or _part_text(as_dict(value.part)))
            if kind == "response.function_call_arguments.done":
                self._restate_call(index, value.arguments)
                self.close_call(event, index)
            return event
        if kind == "keepalive":
            return self.event(raw, EMPTY)
        return self.event(raw, STRUCTURE if kind.startswith("response.compaction.") else ACTIVITY)

    def _restate_call(self, index: int | None, arguments: object) -> None:
        """Whole arguments outvote the deltas that came before."""
        if arguments:
            self.calls.pop((0, index), None)
            self.add_arguments((0, index), as_text(arguments))

    def _count_rest(self, raw: bytes, kind: Kind, index: int | None, whole: str) -> Event:
        """Counts only what *whole* holds beyond the deltas that came for its item."""
        counted = self._counted.get(index, 0)
        if (unseen := counted_bytes(whole) - counted) <= 0:
            return self.event(raw, kind)
        self._total += unseen
        self._counted[index] = counted + unseen
        event = self.event(raw, ACTIVITY, () if counted else [(("whole", index), whole)])
        event.size = unseen
        return event

    def _end(self, raw: bytes, response: dict[str, Any]) -> Event:
        self.usage = as_dict(response.get("usage"))
        if (status := response.get("status")) == "failed":
            failure = read_error({"error": response.get("error")})
            # Azure leaves the error out, and gives it in the next event.
            return self.failed(failure) if response.get("error") else Event(raw, EMPTY, failure=failure)
        pieces: list[Piece] = []
        for number, item in enumerate(as_dicts(response.get("output"))):
            pieces.append((("whole", number), text := _item_text(item)))
            if text or item.get("type") not in ("message", "reasoning"):
                self.ended_with_content = True
            if item.get("type") == "function_call":
                self._restate_call(number, item.get("arguments"))
        reason = as_text(as_dict(response.get("incomplete_details")).get("reason") or status) or "completed"
        # Only a background response can have been cancelled by its client.
        if (fault := self.finish(reason)) and not (status == "cancelled" and response.get("background")):
            return self.failed(fault)
        event = self.event(raw, TERMINAL, pieces, reason)
        if self._total:
            event.size, event.pieces = max(0, event.size - self._total), ()
        self._total += event.size
        return event


def _run_by_client(tool: dict[str, Any]) -> bool:
    if tool["type"] == "shell":
        return as_dict(tool.get("environment")).get("type") in (None, "local")
    return bool(tool["type"].startswith(("function", "custom", "namespace", "local_shell", "computer", "apply_patch")))


class Responses(Generation):
    name = "responses"
    path_endings = ("/responses",)
    reader = ResponsesReader
    turns_field = "input"
    effort_fields = (("reasoning", "effort"),)
    token_fields: TokenFields | None = TokenFields(names=("max_output_tokens",), minimum=16)
    # What an error ending says while no event has told the client otherwise.
    _response_id = "resp_failed"
    _starting_after = -1

    def claim(self, method: str, path: str, query: str, headers: dict[bytes, bytes]) -> Dialect | None:
        if method != "GET" or not (resumed := re.search(r"/responses/([^/]+)$", path)):
            return super().claim(method, path, query, headers)
        if not asks_for_stream(query):
            return None
        after = dict(parse_qsl(query)).get("starting_after", "")
        return _Resumed(resumed[1], int(after) if re.fullmatch(r"[0-9]{1,15}", after) else -1)

    def text_idle_seconds(self, body: JsonObject, *, announces_calls: bool) -> float | None:
        return TEXT_IDLE_SECONDS if announces_calls else super().text_idle_seconds(body, announces_calls=False)

    def opens_at_once(self, body: JsonObject) -> bool:
        # The opening carries the id by which a background response is resumed or cancelled.
        return body.has("background")

    def has_side_effects(self, body: JsonObject) -> bool:
        if body.has("background") or body.has("conversation"):
            return True
        # Items of the input may bring tools of their own.
        items = body.skim("input", _INPUT) if _TOOLS.search(memoryview(body.fields.get("input", b""))) else []
        lists = (body.fields.get("tools"), *(item.tools for item in items or ()))
        return items is None or any(has_hosted_action(tools, _run_by_client) for tools in lists)

    def is_pinned(self, body: JsonObject) -> bool:
        return (
            any(map(body.has, ("previous_response_id", "conversation", "prompt")))
            or self.mentions(body, _STATE_REFERENCE)
            or bool(_BARE_REFERENCE.search(memoryview(body.fields.get("input", b""))))
        )

    def error_ending(self, failure: Failure, position: _Position | None) -> bytes:
        if failure.event:
            return failure.event
        identity, sequence = position or (None, self._starting_after)
        # The top-level error makes SDKs raise. Codex reads the inner code, and retries all but a few.
        inner = failure.code
        if not failure.from_upstream:
            inner = "invalid_prompt" if failure.status < 500 else "server_error"
        response = {"id": self._response_id, "object": "response", "created_at": 0, "model": "", **(identity or {})}
        response |= {"status": "failed", "output": [], "error": {"code": inner, "message": failure.message}}
        document = {"type": "response.failed", "sequence_number": sequence + 1, "response": response}
        return encode_event(dumps(document | self.error_document(failure)), "response.failed")

    def heartbeat(self, position: _Position | None) -> bytes:
        if position is None or position[0] is None:
            return super().heartbeat(position)
        # It repeats the last number: a new one would make a client that resumes skip a real event.
        return encode_event(dumps({"type": "keepalive", "sequence_number": position[1]}), "keepalive")


class _Resumed(Resumed, Responses):
    def __init__(self, response_id: str, starting_after: int) -> None:
        super().__init__()
        self._response_id, self._starting_after = response_id, starting_after
