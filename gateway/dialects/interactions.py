"""Google's Interactions API, on the Gemini API and Vertex."""

import re
from http import HTTPStatus
from typing import Any

import msgspec

from gateway.dialects.base import Dialect, Generation, asks_for_stream, has_hosted_action
from gateway.dialects.errors import read_error
from gateway.dialects.framing import BARE, encode_event
from gateway.dialects.jsontext import JsonObject, as_dict, as_dicts, as_int, as_text, dumps, utf8
from gateway.dialects.non_answers import UNFINISHED, broken_off
from gateway.dialects.reader import MEDIA_BYTES, Reader
from gateway.dialects.resumed import Resumed
from gateway.dialects.token_fields import TokenFields
from gateway.dialects.vendors import CAP_CODES
from gateway.model.event import ACTIVITY, EMPTY, REASONING, STRUCTURE, TERMINAL, TEXT, Event, Kind, Piece
from gateway.model.failure import Failure

# Nearly every event is one of these deltas, with short text for this kind and channel.
_FLOWS = {"text": (TEXT, "text"), "thought_summary": (REASONING, "reasoning")}
_RUNNING = (None, "queued", "in_progress")
_HARMLESS_TOOLS = ("function", "computer_use", "retrieval", "google_maps")
# Each of these has the provider do or keep something, which a second request would do again.
_ACTING_FIELDS = ("background", "agent", "environment", "webhook_config", "continuation_token")
_STATE_FIELDS = ("previous_interaction_id", "cached_content", *_ACTING_FIELDS)
_STATE_REFERENCE = re.compile(rb'"uri"\s*:\s*"(?:gs://|files/|https://generativelanguage)|"file_search_store_names"')
_STORED = re.compile(r"/interactions/[^/]+$")


class _Step(msgspec.Struct, gc=False):
    """A step, or a delta to one."""

    type: str = ""
    text: str | None = None
    content: Any = None
    summary: Any = None
    id: Any = None
    name: Any = None
    arguments: Any = None


class _Interaction(msgspec.Struct, gc=False):
    object: Any = None
    status: str | None = None
    steps: list[_Step] | None = None
    errors: Any = None
    usage: Any = None


class _Event(_Interaction, gc=False):
    """Or a whole interaction."""

    event_type: str = ""
    index: int | None = None
    delta: _Step | None = None
    step: _Step | None = None
    interaction: _Interaction | None = None
    continuation_token: Any = None
    error: Any = None


def _read_step(step: _Step, index: int | None, pieces: list[Piece]) -> Kind:
    """Adds all that the model wrote in it, as against what the user said or a tool returned."""
    if step.type.endswith("_input"):
        return STRUCTURE
    if step.type.endswith("_result"):
        return ACTIVITY
    parts = as_dicts(step.summary or step.content) or [as_dict(step.content)]
    text = step.text or "".join(as_text(part.get("text")) for part in parts)
    is_thought = step.type.startswith("thought")
    if text:
        pieces.append((("reasoning" if is_thought else "text", index), text))
        return REASONING if is_thought else TEXT
    if is_thought or (step.type in ("text", "model_output") and all(p.get("type") in (None, "text") for p in parts)):
        return STRUCTURE
    if label := as_text(step.id) + as_text(step.name):
        pieces.append((("label", 0), label))
    if step.arguments:
        pieces.append((("tool", 0, index), as_text(step.arguments)))
    return ACTIVITY


class InteractionsReader(Reader):
    """Its position is whether the last event was a checkpoint, from which google-genai can resume."""

    decoder = msgspec.json.Decoder(_Event)
    ordinary_finishes = ("completed", "requires_action")
    _has_content = False

    def tokens(self) -> tuple[int | None, int | None]:
        read, *written = (as_int(self.usage.get(f"total_{kind}_tokens")) for kind in ("input", "output", "thought"))
        return read, sum(filter(None, written)) or None

    def done(self, raw: bytes) -> Event:
        return self.event(raw, TERMINAL) if self.finished else self.failed(self.stand_in or UNFINISHED)

    def raises_on(self, name: bytes, payload: bytes, document: dict[str, Any]) -> bool:
        return document.get("event_type") == "error"

    def interpret(self, raw: bytes, name: bytes, value: _Event) -> Event | None:
        if (delta := value.delta) and (flow := _FLOWS.get(delta.type)):
            text = delta.text or as_dict(delta.content).get("text")
            if type(text) is str and 0 < len(text) < MEDIA_BYTES:
                self.recognised = self._has_content = True
                self.position = None
                size = len(text) if text.isascii() else len(utf8(text))
                return Event(raw, flow[0], size, (((flow[1], value.index), text),))
        kind = value.event_type
        is_whole = name is BARE and (value.steps is not None or value.object == "interaction")
        if not (kind or is_whole):
            return None
        is_news, self.recognised = not self.recognised, True
        if is_whole or kind == "interaction.completed":
            return self._end(raw, value.interaction or value, TERMINAL)
        if kind in ("interaction.created", "interaction.status_update"):
            self.position = self.position or bool(value.continuation_token)
            if value.status not in _RUNNING:
                return self._end(raw, value, STRUCTURE)
            return self.event(raw, STRUCTURE if is_news or value.continuation_token else EMPTY)
        self.position = None
        if step := delta or value.step:
            return self._read_step_event(raw, step, value.index)
        return self.close_call(self.event(raw, STRUCTURE), value.index) if kind == "step.stop" else None

    def _read_step_event(self, raw: bytes, step: _Step, index: int | None) -> Event:
        self.opened_reasoning |= step.type == "thought"
        if step.type == "arguments_delta":
            self.add_arguments((0, index), as_text(step.arguments))
        pieces: list[Piece] = []
        kind = _read_step(step, index, pieces)
        self._has_content |= kind >= REASONING
        is_empty_delta = step.type in ("text", "arguments_delta") and not pieces
        return self.event(raw, EMPTY if is_empty_delta else kind, pieces)

    def _end(self, raw: bytes, interaction: _Interaction, kind: Kind) -> Event:
        self.usage = as_dict(interaction.usage) or self.usage
        status = interaction.status or "completed"
        if status == "failed":
            errors = as_dicts(interaction.errors)
            failure = read_error({"error": errors[0]}) if errors else broken_off(status)
            # After a mere update, an error event may yet give the reason.
            return self.failed(failure) if kind is TERMINAL else Event(raw, EMPTY, failure=failure)
        if status == "cancelled":  # Only its client cancels an interaction.
            self.finish_reason = status
        elif fault := self.finish(status):
            return self.failed(fault)
        pieces: list[Piece] = []
        # After deltas, the steps only repeat them.
        for index, step in enumerate(() if self._has_content else interaction.steps or ()):
            self.ended_with_content |= _read_step(step, index, pieces) >= REASONING
        return self.event(raw, kind, pieces, status)


class Interactions(Generation):
    name = "interactions"
    operation = "generate_content"
    path_endings = ("/interactions",)
    reader = InteractionsReader
    turns_field = "input"
    effort_fields = (("generation_config", "thinking_level"),)
    token_fields: TokenFields | None = TokenFields(
        names=("max_output_tokens", "maxOutputTokens"), within=("generation_config", "generationConfig")
    )
    # google-genai yields an error event like any other, and most programs look only for deltas.
    breaks_off_after_error = True

    def __init__(self) -> None:
        super().__init__("google")

    def claim(self, method: str, path: str, query: str, headers: dict[bytes, bytes]) -> Dialect | None:
        if method == "GET" and _STORED.search(path) and asks_for_stream(query):
            return _Resumed()
        return super().claim(method, path, query, headers)

    def given(self, body: JsonObject) -> Dialect:
        return _Agent() if body.has("agent") and not body.has("model") else self

    def may_answer_empty(self, body: JsonObject) -> bool:
        has_stops = bool(body.small("generation_config", "stop_sequences"))
        return has_stops or body.has("continuation_token") or super().may_answer_empty(body)

    def opens_at_once(self, body: JsonObject) -> bool:
        # The opening carries the id by which a background interaction is resumed or cancelled.
        return body.has("background")

    def has_side_effects(self, body: JsonObject) -> bool:
        tools = body.fields.get("tools")
        return any(map(body.has, _ACTING_FIELDS)) or has_hosted_action(tools, lambda t: t["type"] in _HARMLESS_TOOLS)

    def is_pinned(self, body: JsonObject) -> bool:
        return any(map(body.has, _STATE_FIELDS)) or self.mentions(body, _STATE_REFERENCE)

    def error_status(self, failure: Failure) -> int:
        # google-genai sends a request four more times after any 5xx, whatever x-should-retry says.
        return HTTPStatus.FAILED_DEPENDENCY.value if failure.was_generated else super().error_status(failure)

    def error_document(self, failure: Failure) -> dict[str, Any]:
        return {"error": {"code": failure.code, "message": failure.message}}

    def error_ending(self, failure: Failure, position: bool | None) -> bytes:
        if position and not failure.from_upstream and failure.code not in CAP_CODES:
            # The SDK resumes from the checkpoint when the connection breaks, but not after an error event.
            return b": %s\n\n" % failure.code.encode()
        return failure.event or encode_event(dumps({"event_type": "error"} | self.error_document(failure)), "error")


class _Agent(Interactions):
    """It takes neither a model nor a generation_config, and brings tools of its own."""

    token_fields: TokenFields | None = None

    def text_idle_seconds(self, body: JsonObject, *, announces_calls: bool) -> float | None:
        return None


class _Resumed(Resumed, _Agent):
    """Nothing tells whether a stored interaction is an agent's."""
