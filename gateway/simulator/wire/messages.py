from gateway.dialects.jsontext import dumps, loads_or_none
from gateway.simulator.script import TOOL_CALL_ID, TOOL_NAME, Delta
from gateway.simulator.wire.base import INPUT_TOKENS, BlockWire, Document

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool": "tool_use", "abort": "abort"}


class MessagesWire(BlockWire):
    path_endings = ("/messages", "rawpredict")
    format_places = ("output_config.format.schema", "output_format.schema")
    keepalive = b'event: ping\ndata: {"type": "ping"}\n\n'

    def _block(self, kind: str, text: str) -> Document:
        blocks: dict[str, Document] = {
            "text": {"type": "text", "text": text},
            "reasoning": {"type": "thinking", "thinking": text, "signature": "c2lt" if text else ""},
            "image": {"type": "redacted_thinking", "data": text},
        }
        arguments = (kind == "tool" and loads_or_none(text.encode())) or {}
        return blocks.get(kind) or {"type": "tool_use", "id": TOOL_CALL_ID, "name": TOOL_NAME, "input": arguments}

    def opening(self) -> list[bytes]:
        return [self.event("message_start", message=self.document([], "", 1))]

    def start_block(self, index: int, kind: str) -> list[bytes]:
        return [] if kind == "image" else self._start(index, self._block(kind, ""))

    def _start(self, index: int, block: Document) -> list[bytes]:
        return [self.event("content_block_start", index=index, content_block=block)]

    def extend_block(self, index: int, kind: str, text: str) -> list[bytes]:
        if kind == "image":
            return self._start(index, self._block(kind, text))
        name, field = {
            "text": ("text_delta", "text"),
            "reasoning": ("thinking_delta", "thinking"),
            "tool": ("input_json_delta", "partial_json"),
            "signature": ("signature_delta", "signature"),
        }[kind]
        return [self.event("content_block_delta", index=index, delta={"type": name, field: text})]

    def end_block(self, index: int, kind: str, text: str) -> list[bytes]:
        signature = self.extend_block(index, "signature", "c2lt") if kind == "reasoning" else []
        return [*signature, self.event("content_block_stop", index=index)]

    def closing(self, finish: str, tokens: int) -> list[bytes]:
        delta = {"stop_reason": _STOP_REASONS[finish], "stop_sequence": None}
        ending = self.event("message_delta", delta=delta, usage={"output_tokens": tokens})
        return [*self.end_open_block(), ending, self.event("message_stop")]

    def document(self, parts: list[Delta], finish: str, tokens: int) -> Document:
        return {
            "id": f"msg_sim{self.number}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [self._block(*part) for part in parts],
            "stop_reason": _STOP_REASONS.get(finish),
            "stop_sequence": None,
            "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": tokens},
        }

    def error_document(self, status: int, code: str | None) -> Document:
        usual = {401: "authentication_error", 429: "rate_limit_error", 503: "overloaded_error", 529: "overloaded_error"}
        kind = code or usual.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": f"Simulated {status}."}}

    def error_event(self, status: int, code: str | None) -> bytes:
        return self.frame(dumps(self.error_document(status, code)), "error")
