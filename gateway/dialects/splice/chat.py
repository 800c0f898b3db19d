"""Several Chat Completions streams as one."""

from collections.abc import Sequence
from typing import Any

from gateway.dialects.chat import LABELS, REASONING
from gateway.dialects.events import ACTIVITY, EMPTY, TEXT, Event
from gateway.dialects.framing import SseFramer, encode_event
from gateway.dialects.jsontext import JsonObject, as_dict, as_dicts, dumps, loads_or_none, strings_in, utf8
from gateway.dialects.splice.base import Splicer


def _document(event: Event) -> dict[str, Any]:
    return as_dict(loads_or_none(SseFramer().fields(event.raw)[1] or b""))


class ChatSplicer(Splicer):
    length_reason = "length"
    limit_is_per_link = False

    def __init__(self) -> None:
        self._identity: dict[str, Any] | None = None

    def learn(self, events: Sequence[Event]) -> None:
        # Azure's first chunk has no choices and an empty id.
        chunks = map(_document, events) if self._identity is None else ()
        if first := next((chunk for chunk in chunks if chunk.get("choices")), None):
            self._identity = {field: first[field] for field in ("id", "object", "created", "model") if field in first}

    @staticmethod
    def obstacle(body: JsonObject) -> str | None:
        if body.get("n") not in (None, 1):
            return "several_choices"
        if as_dict(body.get("response_format")).get("type") not in (None, "text") or any(
            map(body.has, ("structured_outputs", "guided_json", "guided_regex", "grammar", "json_schema"))
        ):
            return "structured_output"
        if body.has("logprobs") or body.has("audio"):
            return "not_plain_text"
        return None

    def text(self, text: str) -> Event:
        choice = {"index": 0, "delta": {"content": text}, "finish_reason": None}
        raw = encode_event(dumps({**(self._identity or {}), "choices": [choice]}))
        return Event(raw, TEXT, len(utf8(text)), [(("text", 0), text)])

    def without_text(self, event: Event, usage: dict[str, Any]) -> Event | None:
        chunk = _document(event)
        if "choices" not in chunk and "usage" not in chunk:
            return event if event.kind else None
        dropped = {"content", *REASONING, *LABELS}
        has_more = False
        for choice in as_dicts(chunk.get("choices")):
            choice.pop("message", None)
            choice["delta"] = {
                field: value
                for field, value in as_dict(choice.get("delta")).items()
                if field not in dropped and any(strings_in(value))
            }
            has_more = has_more or bool(choice["delta"])
        if chunk.get("usage"):
            chunk["usage"] = usage
        elif not has_more and not event.finish_reason:
            return None
        pieces = [piece for piece in event.pieces if piece[0][0] not in ("text", "reasoning")]
        size = sum(len(utf8(text)) for _, text in pieces)
        raw = encode_event(dumps(chunk | (self._identity or {})))
        return Event(raw, ACTIVITY if has_more else EMPTY, size, pieces, None, event.finish_reason)
