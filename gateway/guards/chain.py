"""The links of one continued answer, as the single message that the client sees."""

from typing import Any

from gateway.dialects.errors import Failure
from gateway.dialects.events import ACTIVITY, STRUCTURE, TERMINAL, TEXT, Event
from gateway.dialects.jsontext import JsonObject, utf8
from gateway.dialects.splice.base import Splicer
from gateway.guards.continuation import TokenAllowance, ask_to_go_on, sum_usage
from gateway.guards.seam import Seam

# An ending is a few events. More than this is not one, and is not held.
_MAX_ENDING_EVENTS = 64


class Chain:
    """The first link passes as it is, except for an ending that a further link may replace."""

    def __init__(self, splicer: Splicer, allowance: TokenAllowance, *, causes: tuple[str, ...]) -> None:
        self.answer = bytearray()
        # What the client gets if no further link is joined: the events after the latest text, then the failure.
        self.ending: list[Event] = []
        self.failure: Failure | None = None
        # What left the answer unfinished, if CONTINUE_ON lists it, and what stands in the way of going on.
        self.cause: str | None = None
        self.obstacle: str | None = "no_text"
        self.joined_links = 0
        self._splicer = splicer
        self._allowance = allowance
        self._causes = causes
        self._position: Any = None
        self._earlier_usage: dict[str, Any] = {}
        # Of the current link. The first has no seam.
        self._seam: Seam | None = None
        self._undecided: list[Event] = []
        self._finish_reason: str | None = None
        self._content_bytes = self._deltas = 0

    @property
    def link_is_useless(self) -> bool:
        return self._seam is not None and self._seam.lost

    def take(self, events: list[Event], usage: dict[str, Any]) -> list[Event]:
        """What the client gets now. *usage* is the current link's."""
        relayed: list[Event] = []
        for event in events:
            self._content_bytes += event.size
            self._deltas += bool(event.size)
            self._finish_reason = event.finish_reason or self._finish_reason
            text = "".join(text for channel, text in event.pieces if channel[0] == "text")
            if self._seam:
                rest = self._splicer.without_text(event, sum_usage(self._earlier_usage, usage))
                self._take_further(text, rest, self._seam, relayed)
            elif text and event.kind is TEXT and event.finish_reason and self._hit_limit:
                # The text goes now; the finish reason that came with it has to wait.
                self._relay(self._splicer.text(text), text, relayed)
                self._relay(self._splicer.without_text(event, usage), "", relayed)
            else:
                self._relay(event, text, relayed)
        return relayed

    def end_link(self, failure: Failure | None, usage: dict[str, Any], output_tokens: int | None) -> None:
        hit_limit = self._finish_reason == self._splicer.length_reason
        self._allowance.spend(
            reported=output_tokens, content_bytes=self._content_bytes, deltas=self._deltas, hit_limit=hit_limit
        )
        self._earlier_usage = sum_usage(self._earlier_usage, usage)
        if self._seam is None or self._seam.found:
            self.failure = failure
            cause = "length" if hit_limit and not failure else "interruption" if failure and failure.may_pass else None
            self.cause = cause if cause in self._causes else None
        elif self._seam.lost:
            self.obstacle = "no_overlap"
        elif not (failure.may_pass if failure else hit_limit):
            self.obstacle = "link_failed"
        # Otherwise the link was itself cut off within the overlap: nothing has changed, and another may do.

    def tokens_left(self, ceiling: float) -> float:
        return self._allowance.left(ceiling)

    def start_link(self, body: JsonObject) -> None:
        """Turns a copy of the original request into the next link's."""
        answer = bytes(self.answer)
        ask_to_go_on(body, answer)
        self._splicer.start_link(body, self._position)
        self._seam, self._undecided, self._finish_reason = Seam(answer), [], None
        self._content_bytes = self._deltas = 0

    def give_up(self, obstacle: str) -> None:
        self.obstacle, self.answer = obstacle, bytearray()

    @property
    def _hit_limit(self) -> bool:
        return self._finish_reason == self._splicer.length_reason and "length" in self._causes

    def _take_further(self, text: str, rest: Event | None, seam: Seam, relayed: list[Event]) -> None:
        if not seam.found:
            if text and self._undecided:  # The link's first block ended within the overlap.
                seam.lost = True
            text = seam.feed(text)
            text_is_over = rest is not None and (rest.finish_reason is not None or rest.kind >= ACTIVITY)
            if text_is_over and self._finish_reason != self._splicer.length_reason:
                text += seam.finish()
            if not seam.found:
                if rest and rest.kind is STRUCTURE and len(self._undecided) < _MAX_ENDING_EVENTS:
                    self._undecided.append(rest)
                return
            self.ending = []
            self.joined_links += 1
        # A block's start goes before its text, and a finish reason after it.
        opens_block = rest is not None and rest.kind is STRUCTURE and not self._undecided
        if opens_block:
            self._relay(rest, "", relayed)
        if text:
            event = self._splicer.text(text)
            event.position = self._position if self._undecided else event.position
            self._relay(event, text, relayed)
        for event in self._undecided:
            self._relay(event, "", relayed)
        self._undecided = []
        if not opens_block:
            self._relay(rest, "", relayed)

    def _relay(self, event: Event | None, text: str, relayed: list[Event]) -> None:
        if event is None:
            return
        if self.obstacle is None and not text and self._may_be_replaced(event):
            self.ending.append(event)
            return
        if self.obstacle in (None, "no_text"):
            if self.ending or event.kind or event.finish_reason:
                self.obstacle = _obstacle_after(event, text)
            self.answer += utf8(text)
            self._position = event.position
        relayed += (*self.ending, event)
        self.ending = []

    def _may_be_replaced(self, event: Event) -> bool:
        if event.kind in (ACTIVITY, TEXT) or len(self.ending) >= _MAX_ENDING_EVENTS:
            return False
        if self._finish_reason or event.kind is TERMINAL:
            return self._hit_limit
        return event.kind is STRUCTURE or bool(self.ending)


def _obstacle_after(event: Event, text: str) -> str | None:
    """Only `no_text` passes again, with the next text."""
    channels = {channel[0] for channel, _ in event.pieces}
    if not channels.isdisjoint(("tool", "label")):
        return "tool_call"
    if channels - {"text", "reasoning"} or (event.size and not channels):
        return "not_plain_text"
    if event.finish_reason or event.kind is TERMINAL:
        return "already_finished"
    return None if text else "no_text"
