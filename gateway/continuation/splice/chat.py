"""Several Chat Completions streams as one."""

from collections.abc import Sequence
from typing import Any

from gateway.continuation.splice.base import Splicer, with_text
from gateway.dialects.chat import LABELS, REASONING_FIELDS
from gateway.dialects.framing import SseFramer, encode_event
from gateway.dialects.jsontext import JsonObject, as_dict, as_dicts, dumps, loads_or_none, strings_in, utf8
from gateway.model.event import ACTIVITY, EMPTY, TEXT, Event

_DROPPED = frozenset({"content", *REASONING_FIELDS, *LABELS})
_CONSTRAINTS = (
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "grammar",
    "json_schema",
)


def _document(event: Event) -> dict[str, Any]:
    return as_dict(loads_or_none(SseFramer().fields(event.raw)[1]))


class ChatSplicer(Splicer):
    length_reason = "length"
    limit_is_per_link = False

    def __init__(self) -> None:
        self._identity: dict[str, Any] | None = None
        self._owes_role = False

    @staticmethod
    def obstacle(body: JsonObject) -> str | None:
        if body.get("n") not in (None, 1):
            return "several_choices"
        if as_dict(body.get("response_format")).get("type") not in (None, "text") or any(map(body.has, _CONSTRAINTS)):
            return "structured_output"
        if body.has("logprobs") or body.has("audio"):
            return "not_plain_text"
        return None

    def leave_turn_open(self, body: JsonObject, text: str, *, marks_turn: bool) -> None:
        if marks_turn:
            body.append("messages", [{"role": "assistant", "content": text, "prefix": True}])
            return
        super().leave_turn_open(body, text, marks_turn=False)
        # vLLM and SGLang need these, llama.cpp reads them, and Ollama goes on without being told.
        body.set("continue_final_message", True)
        body.set("add_generation_prompt", False)

    def learn(self, events: Sequence[Event]) -> None:
        for event in events if self._identity is None else ():
            # Azure's first chunk has no choices and an empty id.
            if (chunk := _document(event)).get("choices"):
                self._identity = {name: chunk[name] for name in ("id", "object", "created", "model") if name in chunk}
                # An answer that comes in one chunk loses its opening when its ending is replaced.
                self._owes_role = event.finish_reason is not None
                return

    def rewrite(self, event: Event, text: str, usage: dict[str, Any]) -> list[Event]:
        events = [self._text(text)] if text else []
        rest = self._without_text(event, usage)
        return [*events, rest] if rest else events

    def _text(self, text: str) -> Event:
        delta = {"role": "assistant", "content": text} if self._owes_role else {"content": text}
        self._owes_role = False
        raw = self._encode({"choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
        return with_text(Event(raw, TEXT), 0, text)

    def _without_text(self, event: Event, usage: dict[str, Any]) -> Event | None:
        chunk = _document(event)
        if "choices" not in chunk and "usage" not in chunk:
            return event if event.kind else None
        has_more = False
        for choice in as_dicts(chunk.get("choices")):
            # Some servers stream `message` in place of `delta`, and some beside it.
            message = choice.pop("message", None)
            delta = as_dict(message if choice.get("delta") is None else choice["delta"])
            choice.pop("text", None)
            choice["delta"] = {
                field: value for field, value in delta.items() if field not in _DROPPED and any(strings_in(value))
            }
            has_more = has_more or bool(choice["delta"])
        if chunk.get("usage"):
            chunk["usage"] = usage
        elif not has_more and not event.finish_reason:
            return None
        pieces = [piece for piece in event.pieces if piece[0][0] not in ("text", "reasoning")]
        size = sum(len(utf8(text)) for _, text in pieces)
        return Event(self._encode(chunk), ACTIVITY if has_more else EMPTY, size, pieces, None, event.finish_reason)

    def _encode(self, chunk: dict[str, Any]) -> bytes:
        return encode_event(dumps(chunk | (self._identity or {})))
