"""Several Messages streams as one."""

from typing import Any

from gateway.dialects.events import STRUCTURE, TEXT, Event, Kind
from gateway.dialects.framing import SseFramer
from gateway.dialects.jsontext import JsonObject, as_dict, as_int, loads_or_none, utf8
from gateway.dialects.messages import THINKING, Position, encode_typed
from gateway.dialects.splice.base import Splicer


class MessagesSplicer(Splicer):
    length_reason = "max_tokens"
    limit_is_per_link = True

    def __init__(self) -> None:
        self._position = Position()
        # The client's index for each block of the link that is kept. None in the first link.
        self._indexes: dict[object, int] | None = None

    @staticmethod
    def obstacle(body: JsonObject) -> str | None:
        structured = body.has("output_format") or as_dict(body.get("output_config")).get("format")
        return "structured_output" if structured else None

    def start_link(self, body: JsonObject, position: Any) -> None:
        self._position, self._indexes = position, {}
        # A link's reasoning is dropped, and its budget might not fit in what is left of the limit.
        if "budget_tokens" in as_dict(body.get("thinking")):
            del body.fields["thinking"]

    def text(self, text: str) -> Event:
        position = self._position
        delta = {"type": "text_delta", "text": text}
        raw = encode_typed({"type": "content_block_delta", "index": position.block, "delta": delta})
        return Event(raw, TEXT, len(utf8(text)), [(("text", position.block), text)], position)

    def without_text(self, event: Event, usage: dict[str, Any]) -> Event | None:
        if self._indexes is None:
            return event
        name, payload = SseFramer().fields(event.raw)
        document = as_dict(loads_or_none(payload or b""))
        kind = document.setdefault("type", name.decode(errors="replace"))
        if kind == "message_delta":
            document["usage"] = usage
        elif kind in ("content_block_start", "content_block_delta", "content_block_stop"):
            if not self._renumber(document, event.kind, self._indexes):
                return None
        elif kind != "message_stop":
            return None
        pieces = [piece for piece in event.pieces if piece[0][0] != "text"]
        size = event.size if pieces else 0
        kept = STRUCTURE if event.kind is TEXT else event.kind
        return Event(encode_typed(document), kept, size, pieces, self._position, event.finish_reason)

    def _renumber(self, document: dict[str, Any], kind: Kind, indexes: dict[object, int]) -> bool:
        """Moves a block's event to the client's numbering; returns whether the client gets it."""
        index = as_int(document.get("index"))
        if document["type"] == "content_block_start":
            block = as_dict(document.get("content_block"))
            block_type = as_text(block.get("type"))
            if block_type in THINKING:
                return False
            if block_type == "text":
                block["text"] = ""
                if not indexes:  # The link's first text goes on in the block that the client has open.
                    indexes[index] = self._position.block
                    return False
            self._position = Position(self._position.block + 1, block_type, True)
            indexes[index] = self._position.block
        elif index not in indexes or kind is TEXT:
            return False
        elif document["type"] == "content_block_stop":
            self._position = Position(indexes[index], None, True)
        document["index"] = indexes[index]
        return True
