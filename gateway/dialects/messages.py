"""Anthropic's Messages API, on Anthropic, Vertex and the servers that imitate it."""

import re
from typing import Any, NamedTuple

import msgspec

from gateway.dialects.base import Dialect, Generation, has_hosted_action
from gateway.dialects.conversation import Turn, turns_of
from gateway.dialects.framing import BARE, PADDING, encode_event
from gateway.dialects.jsontext import JsonObject, as_dict, as_dicts, as_int, as_text, dumps, loads_if_modest, utf8
from gateway.dialects.non_answers import misframed
from gateway.dialects.reader import MEDIA_BYTES, Reader
from gateway.dialects.token_fields import TokenFields
from gateway.model.event import ACTIVITY, EMPTY, REASONING, STRUCTURE, TERMINAL, TEXT, Event, Piece
from gateway.model.failure import Failure

# For each kind of delta that is generated: its field, the channel that it extends, and its kind.
_DELTAS = {
    "text_delta": ("text", "text", TEXT),
    "thinking_delta": ("thinking", "reasoning", REASONING),
    "input_json_delta": ("partial_json", "tool", ACTIVITY),
    "compaction_delta": ("content", "other", ACTIVITY),
}
THINKING = ("thinking", "redacted_thinking")
_BLOCK_KINDS = {"text": TEXT, **dict.fromkeys(THINKING, REASONING)}
_PATH = re.compile(r"(^|/v1)/messages$|/publishers/anthropic/models/[^/]+:(stream)?rawpredict$")


class Position(NamedTuple):
    block: int = -1
    # The type of the block with that index, while it is open.
    open_block: str | None = None
    any_completed: bool = False


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    index: int | None = None
    delta: dict[str, Any] | None = None
    content_block: Any = None
    message: Any = None
    usage: Any = None
    error: Any = None
    # Of a whole message.
    content: Any = None
    stop_reason: Any = None


_TOOL_RESULT = re.compile(rb'"type"\s*:\s*"tool_result"')
_TOOL_DEFINITION = re.compile(rb'"tool_definition"')


def _run_by_client(tool: dict[str, Any]) -> bool:
    return bool(tool["type"].startswith(("custom", "bash", "text_editor", "computer", "memory", "browser", "wait")))


def _defines_hosted_action(turn: Turn) -> bool:
    """A turn may bring a tool of its own."""
    if not _TOOL_DEFINITION.search(memoryview(turn.content)):
        return False
    blocks = as_dicts(loads_if_modest(turn.content))
    tools = [as_dict(block.get("tool")).get("definition") for block in blocks]
    return not blocks or has_hosted_action(msgspec.Raw(dumps(tools)), _run_by_client)


def _uses_held_state(body: JsonObject) -> bool:
    """Whether the request adds to a thread or redeems a token, which only its own provider has."""
    return body.has("thread") or body.has("fallback_credit_token") or bool(body.small("resumption", "token"))


def encode_typed(document: dict[str, Any]) -> bytes:
    return encode_event(dumps(document), document["type"])


def encode_block_event(step: str, index: int, **fields: object) -> bytes:
    return encode_typed({"type": f"content_block_{step}", "index": index, **fields})


def _read_block(block: dict[str, Any], index: object) -> list[Piece]:
    kind = as_text(block.get("type"))
    if kind.endswith("tool_use"):
        label = as_text(block.get("id")) + as_text(block.get("name"))
        return [(("label", 0), label), (("tool", index), as_text(block.get("input")))]
    field, channel, _ = _DELTAS.get(kind + "_delta", ("", "", EMPTY))
    text = as_text(block.get(field))
    return [((channel, index), text)] if text else []


class MessagesReader(Reader):
    decoder = msgspec.json.Decoder(_Event)
    ordinary_finishes = ("end_turn", "tool_use", None)

    def raises_on(self, name: bytes, payload: bytes, document: dict[str, Any]) -> bool:
        return name == b"error"

    def tokens(self) -> tuple[int | None, int | None]:
        read, written = super().tokens()
        cached = (self.usage.get("cache_read_input_tokens"), self.usage.get("cache_creation_input_tokens"))
        return read if read is None else read + sum(as_int(count) or 0 for count in cached), written

    def interpret(self, raw: bytes, name: bytes, value: _Event) -> Event | None:
        kind = value.type or name.decode(errors="replace")
        if name and kind == "content_block_delta" and (delta := value.delta):
            self.recognised = True
            delta_type = delta.get("type")
            if (known := _DELTAS.get(delta_type) if type(delta_type) is str else None) is None:
                opaque = REASONING if delta_type == "signature_delta" else ACTIVITY
                return self.event(raw, opaque) if delta_type in ("signature_delta", "citations_delta") else None
            field, channel, content_kind = known
            if not (text := delta.get(field)):
                return self.event(raw, EMPTY)
            self.finish_reason = None
            if channel == "tool":
                self.add_arguments((0, value.index), as_text(text))
            if type(text) is not str or len(text) >= MEDIA_BYTES:
                return self.event(raw, content_kind, (((channel, value.index), as_text(text)),))
            size = len(text) if text.isascii() else len(utf8(text))
            return Event(raw, content_kind, size, (((channel, value.index), text),), self.position)
        if not name:
            return self._read_nameless(raw, value)
        if name is not BARE and kind == "message" and not self.recognised and value.content:
            return self.failed(misframed("sent a whole message as one event"))
        event = self._read_structure(raw, "message" if name is BARE and type(value.content) is list else kind, value)
        self.recognised = self.recognised or event is not None
        return event

    def _read_nameless(self, raw: bytes, value: _Event) -> Event | None:
        """Anthropic's SDKs pass over an event without a name, so it is given the one that its type tells."""
        if not value.type.isidentifier() or not (event := self.interpret(raw, value.type.encode(), value)):
            return None
        if self.saw_lone_name:
            return self.failed(misframed("parted the names of its events from their data by blank lines"))
        event.raw = b"event: %s\n%s" % (value.type.encode(), event.raw.lstrip(PADDING))
        return event

    def _read_structure(self, raw: bytes, kind: str, value: _Event) -> Event | None:
        position: Position = self.position or Position()
        match kind:
            case "message_start" | "message":
                message = as_dict(value.message) or {"content": value.content, "usage": value.usage}
                self.position, self.usage = position, as_dict(message.get("usage"))
                if value.stop_reason and (failure := self.finish(as_text(value.stop_reason))):
                    return self.failed(failure)
                blocks = as_dicts(message.get("content"))
                pieces = [piece for n, block in enumerate(blocks) for piece in _read_block(block, n)]
                has_content = pieces or any(block.get("type") != "text" for block in blocks)
                return self.event(raw, ACTIVITY if has_content else STRUCTURE, pieces)
            case "content_block_start":
                block = as_dict(value.content_block)
                block_type = as_text(block.get("type"))
                self.position = Position(value.index or 0, block_type, position.any_completed)
                self.finish_reason = None
                pieces = _read_block(block, value.index)
                self.opened_reasoning |= block_type in THINKING
                if block_type == "fallback":  # One model declined, perhaps in mid-call, and another takes over.
                    self.calls.clear()
                if not pieces and block_type in ("text", "thinking", "compaction", "fallback"):
                    return self.event(raw, STRUCTURE)
                return self.event(raw, _BLOCK_KINDS.get(block_type, ACTIVITY), pieces)
            case "content_block_stop":
                self.position = Position(position.block, None, True)
                return self.close_call(self.event(raw, STRUCTURE), value.index)
            case "message_delta":
                reported = {field: count for field, count in as_dict(value.usage).items() if count is not None}
                self.usage = self.usage | reported
                finish = as_text(as_dict(value.delta).get("stop_reason")) or None
                if finish and (failure := self.finish(finish)):
                    return self.failed(failure)
                return self.event(raw, STRUCTURE if finish else EMPTY, finish=finish)
            case "message_stop":
                return self.event(raw, TERMINAL)
        return None


class Messages(Generation):
    name = "messages"
    reader = MessagesReader
    effort_fields = (("output_config", "effort"), ("thinking", "budget_tokens"))
    token_fields = TokenFields(
        names=("max_tokens",),
        attempt_lists=("fallbacks",),
        budget_objects=("thinking",),
        budget_names=("budget_tokens",),
    )

    def __init__(self, *, cap_status: int = 502) -> None:
        super().__init__("anthropic")
        self.cap_status = cap_status

    def claim(self, method: str, path: str, query: str, headers: dict[bytes, bytes]) -> Dialect | None:
        if method != "POST" or not (path == "/v1/messages" or _PATH.search(path)):
            return None
        # Whatever x-should-retry says, Claude Code sends a request again after a 400, and Vercel's SDK after a 502.
        return Messages(cap_status=400) if b"ai-sdk" in headers.get(b"user-agent", b"") else self

    def may_answer_empty(self, body: JsonObject) -> bool:
        # A model often has nothing to add to a tool's result, or to words put into its mouth.
        last = turns_of(body)[-1]
        goes_on = last.role == "assistant" or bool(_TOOL_RESULT.search(memoryview(last.content)))
        return goes_on or body.has("stop_sequences") or super().may_answer_empty(body)

    def text_idle_seconds(self, body: JsonObject, *, announces_calls: bool) -> float | None:
        # A gap of 185 s in mid-text, without pings, has been seen in a healthy answer.
        return 240.0

    def has_side_effects(self, body: JsonObject) -> bool:
        return (
            body.has("mcp_servers")
            or _uses_held_state(body)
            or has_hosted_action(body.fields.get("tools"), _run_by_client)
            or (self.mentions(body, _TOOL_DEFINITION) and any(map(_defines_hosted_action, turns_of(body))))
        )

    def is_pinned(self, body: JsonObject) -> bool:
        return body.has("container") or _uses_held_state(body) or super().is_pinned(body)

    def error_ending(self, failure: Failure, position: Position | None) -> bytes:
        # Claude Code sends the request again unless some block has completed, and it would run a
        # half-written tool call if that were the block to complete.
        closing = b""
        if position and position.open_block in ("text", *THINKING):
            closing = encode_block_event("stop", position.block)
        elif position and position.open_block and not position.any_completed:
            spare, empty = position.block + 1, {"type": "text", "text": ""}
            closing = encode_block_event("start", spare, content_block=empty) + encode_block_event("stop", spare)
        return closing + (failure.event or encode_typed(self.error_document(failure)))

    def heartbeat(self, position: Position | None) -> bytes:
        return super().heartbeat(position) if position is None else encode_typed({"type": "ping"})
