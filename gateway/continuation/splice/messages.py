"""Several Messages streams as one."""

from typing import Any

from gateway.continuation.splice.base import Splicer, with_text
from gateway.dialects.framing import SseFramer
from gateway.dialects.jsontext import JsonObject, as_dict, as_int, as_text, loads_or_none
from gateway.dialects.messages import THINKING, Position, encode_block_event, encode_typed
from gateway.model.event import ACTIVITY, STRUCTURE, TEXT, Event, Kind


class MessagesSplicer(Splicer):
    """Text goes on in the block that the client has open, or else opens one. Other blocks are renumbered."""

    length_reason = "max_tokens"
    limit_is_per_link = True

    def __init__(self) -> None:
        self._position = Position()
        # The client's index for each of the link's open blocks that is neither text nor thinking.
        self._indexes: dict[int | None, int] = {}

    @staticmethod
    def obstacle(body: JsonObject) -> str | None:
        structured = body.has("output_format") or as_dict(body.get("output_config")).get("format")
        return "structured_output" if structured else None

    def takes_text(self, position: Position | None) -> bool:
        # Half a thinking block has no signature, and the API would refuse it in the next turn.
        return position is not None and position.open_block in (None, "text")

    def start_link(self, body: JsonObject, position: Position) -> None:
        self._position, self._indexes = position, {}
        # A link's reasoning is dropped, and its budget might not fit in what is left of the limit.
        if "budget_tokens" in as_dict(body.get("thinking")):
            del body.fields["thinking"]

    def rewrite(self, event: Event, text: str, usage: dict[str, Any]) -> list[Event]:
        events = []
        if text:
            events = self._extend_text({"type": "text_delta", "text": text}, TEXT)
            events[-1] = with_text(events[-1], self._position.block, text)
        name, payload = SseFramer().fields(event.raw)
        document = as_dict(loads_or_none(payload or b""))
        index = as_int(document.get("index"))
        match document.setdefault("type", name.decode(errors="replace")):
            case "content_block_start":
                block_type = as_text(as_dict(document.get("content_block")).get("type"))
                if block_type in ("text", *THINKING):
                    return events
                events += self._close_text()
                self._open(block_type)
                document["index"] = self._indexes[index] = self._position.block
            case "content_block_delta" if index in self._indexes:
                document["index"] = self._indexes[index]
            case "content_block_delta" if as_dict(document.get("delta")).get("type") == "citations_delta":
                return events + self._extend_text(document["delta"], ACTIVITY)
            case "content_block_stop" if index in self._indexes:
                document["index"] = self._indexes.pop(index)
                self._position = Position(self._position.block, None, True)
            case "content_block_stop":
                return events + self._close_text()
            case "message_delta":
                document["usage"] = usage
            case "message_stop":
                pass
            case _:
                return events
        raw = encode_typed(document)
        return [*events, Event(raw, event.kind, event.size, event.pieces, self._position, event.finish_reason)]

    def _open(self, block_type: str) -> None:
        self._position = Position(self._position.block + 1, block_type, self._position.any_completed)

    def _extend_text(self, delta: dict[str, Any], kind: Kind) -> list[Event]:
        events = []
        if self._position.open_block != "text":
            self._open("text")
            events.append(self._block_event("start", STRUCTURE, content_block={"type": "text", "text": ""}))
        return [*events, self._block_event("delta", kind, delta=delta)]

    def _close_text(self) -> list[Event]:
        if self._position.open_block != "text":
            return []
        self._position = Position(self._position.block, None, True)
        return [self._block_event("stop", STRUCTURE)]

    def _block_event(self, step: str, kind: Kind, **fields: object) -> Event:
        return Event(encode_block_event(step, self._position.block, **fields), kind, position=self._position)
