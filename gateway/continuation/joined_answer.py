"""The links of one continued answer, as the single message that the client sees."""

from dataclasses import dataclass
from typing import Any

from gateway.continuation.prefill import Method, PrefillSeam
from gateway.continuation.prompt import ask_to_go_on
from gateway.continuation.seam import TAIL_TAGS, Seam, TagWatch
from gateway.continuation.splice.base import Splicer
from gateway.continuation.usage import TokenAllowance, sum_usage
from gateway.dialects.conversation import turns_of
from gateway.dialects.jsontext import JsonObject, utf8
from gateway.dialects.reader import HUGE_EVENT_BYTES
from gateway.model.event import ACTIVITY, EMPTY, REASONING, STRUCTURE, TERMINAL, TEXT, Event
from gateway.model.failure import Failure

# An ending is a few events. More than this is not one, and is not held.
_MAX_ENDING_EVENTS = 64
_NO_EVENT = Event(b"", EMPTY)


@dataclass(slots=True)
class _Link:
    # The first has none.
    seam: Seam | PrefillSeam | None = None
    tags: TagWatch | None = None
    finish_reason: str | None = None
    content_bytes: int = 0
    # Reasoning after the seam.
    dropped_bytes: int = 0
    deltas: int = 0
    # Its pieces lack its media, so it cannot be written anew.
    has_huge_event: bool = False


class JoinedAnswer:
    """The first link passes as it is. Nothing of a further one does until its seam is found."""

    def __init__(
        self, splicer: Splicer, allowance: TokenAllowance, *, causes: tuple[str, ...], cap_bytes: float
    ) -> None:
        # What the client gets if no further link is joined: the events held back, then the failure.
        self.ending: list[Event] = []
        self.failure: Failure | None = None
        # What left the answer unfinished, if CONTINUE_ON lists it.
        self.cause: str | None = None
        self.joined_links = 0
        self._splicer = splicer
        self.allowance = allowance
        self._causes = causes
        self._cap_bytes = cap_bytes
        self._link = _Link()
        self._earlier_usage: dict[str, Any] = {}
        self._obstacle: str | None = None
        self._trusts_prefill = True
        # What the client has, and where it stands.
        self._text = bytearray()
        self._position: Any = None

    @property
    def held_bytes(self) -> int:
        return len(self._text) + (sum(len(event.raw) for event in self.ending) if self.ending else 0)

    @property
    def link_is_joined(self) -> bool:
        return self._link.seam is None or self._link.seam.found

    @property
    def link_quotes_request(self) -> bool:
        return self._link.tags is not None and self._link.tags.saw_tag

    @property
    def link_passed_cap(self) -> bool:
        """The cap never sees what is dropped, so it would not stop a link that reasons for ever."""
        link = self._link
        return (link.dropped_bytes if self.link_is_joined else link.content_bytes) > self._cap_bytes

    @property
    def link_has_huge_event(self) -> bool:
        return self._link.has_huge_event

    @property
    def link_is_useless(self) -> bool:
        """Whether reading on could bring nothing for the client."""
        seam = self._link.seam
        is_spoiled = self.link_quotes_request or self.link_passed_cap or self.link_has_huge_event
        return seam is not None and (seam.lost or is_spoiled)

    def obstacle(self) -> str | None:
        """What stands in the way of a further link."""
        has_text = self._answer().strip() and self._splicer.takes_text(self._position)
        return self._obstacle or (None if has_text else "no_text")

    def give_up(self, obstacle: str) -> None:
        self._obstacle, self._text = obstacle, bytearray()

    def start_link(self, body: JsonObject, method: Method) -> None:
        """Turns a copy of the original request into the next link's."""
        answer = self._answer()
        # The client may have left a turn of the assistant's open itself. Servers refuse a second, or close it.
        if method == "prompt" or not self._trusts_prefill or turns_of(body)[-1].role == "assistant":
            # In a conversation about such tags, they are part of the answer.
            conversation = bytes(body.fields["messages"]) + utf8(answer)
            tags = None if any(utf8(tag) in conversation for tag in TAIL_TAGS) else TagWatch()
            ask_to_go_on(body, answer)
            self._link = _Link(Seam(utf8(answer)), tags)
        else:
            seam = PrefillSeam(answer)
            self._splicer.leave_turn_open(body, seam.given, marks_turn=method == "marked_turn")
            self._link = _Link(seam)
        self._splicer.start_link(body, self._position)

    def take(self, events: list[Event], usage: dict[str, Any]) -> list[Event]:
        """What the client gets now. *usage* is the current link's."""
        link, relayed = self._link, []
        self._splicer.learn(events)
        for event in events:
            if link.seam:
                link.has_huge_event |= len(event.raw) > HUGE_EVENT_BYTES
                if self.link_is_useless:
                    break
            link.content_bytes += event.size
            link.deltas += bool(event.size)
            link.finish_reason = event.finish_reason or link.finish_reason
            for due in self._splice(event, link.seam, usage) if link.seam else (event,):
                if self._keep_if_plain_text(due):
                    relayed.append(due)
                    continue
                is_held = self._may_be_replaced(due)
                self.ending.append(due)
                if not is_held:
                    relayed += self._release()
        return relayed

    def end_link(self, failure: Failure | None, usage: dict[str, Any], output_tokens: int | None) -> None:
        link = self._link
        hit_limit = link.finish_reason == self._splicer.length_reason
        self.allowance.spend(
            reported=output_tokens, content_bytes=link.content_bytes, deltas=link.deltas, hit_limit=hit_limit
        )
        self._earlier_usage = sum_usage(self._earlier_usage, usage)
        cause = ("interruption" if failure.is_transient else None) if failure else "length" if hit_limit else None
        if self.link_quotes_request:
            self.failure = failure  # The answer is unfinished for the same cause as before.
        elif self.link_is_joined:
            self.failure, self.cause = failure, cause if cause in self._causes else None
        elif isinstance(link.seam, PrefillSeam) and link.seam.lost:
            self._trusts_prefill = False  # A prompt's overlap shows whether the model goes on or starts over.
        elif self.link_is_useless:
            self.give_up("no_overlap")
        elif cause is None:
            # A model that only echoes the tail has not shown that the answer was whole.
            self.give_up("link_failed" if failure else "nothing_new")
        # Otherwise the link was itself cut off within the overlap: nothing has changed, and another may do.

    def _answer(self) -> str:
        return self._text.decode("utf-8", "surrogatepass") + _text_of(*self.ending)

    def _splice(self, event: Event, seam: Seam | PrefillSeam, usage: dict[str, Any]) -> list[Event]:
        link, was_found = self._link, seam.found
        obstacle = _obstacle_in(event)
        is_last, at_break = obstacle == "tool_call", event.kind not in (EMPTY, TEXT) or bool(obstacle)
        reasoning_bytes = sum(len(utf8(piece)) for channel, piece in event.pieces if channel[0] == "reasoning")
        if isinstance(seam, PrefillSeam):
            text = seam.feed(_text_of(event), is_last=is_last, at_break=at_break, reasons=bool(reasoning_bytes))
        else:
            text = seam.feed(_text_of(event), is_last=is_last)
        if not seam.found:
            return []
        link.dropped_bytes += reasoning_bytes
        if link.tags:
            text = link.tags.feed(text, is_last=at_break)
            if link.tags.saw_tag:
                event = _NO_EVENT
        if not was_found:
            # Of the ending that this link replaces, only text that came with the finish reason is due.
            text, self.ending = _text_of(*self.ending) + text, []
            self.joined_links += 1
        return self._splicer.rewrite(event, text, sum_usage(self._earlier_usage, usage))

    def _keep_if_plain_text(self, event: Event) -> bool:
        """Nearly every event is one piece of text, which only has to be remembered."""
        if event.kind is not TEXT or self.ending or self._obstacle or event.finish_reason or len(event.pieces) != 1:
            return False
        channel, text = event.pieces[0]
        if channel[0] != "text":
            return False
        self._text += utf8(text)
        self._position = event.position
        return True

    def _may_be_replaced(self, event: Event) -> bool:
        """Only an ending at the output limit is held: an interruption leaves none to take back."""
        if self._obstacle or "length" not in self._causes or len(self.ending) >= _MAX_ENDING_EVENTS:
            return False
        if event.kind in (REASONING, ACTIVITY, TEXT):
            return event.finish_reason == self._splicer.length_reason and _is_only_text(event)
        if self._link.finish_reason or event.kind is TERMINAL:
            return self._link.finish_reason == self._splicer.length_reason
        # A block's end comes before the reason for it, and the text should go on in the same block.
        if event.kind is STRUCTURE:
            return bool(self._text) and self._splicer.takes_text(event.position)
        return bool(self.ending)

    def _release(self) -> list[Event]:
        events, self.ending = self.ending, []
        for event in events:
            if self._obstacle:
                break
            self._text += utf8(_text_of(event))
            self._position = event.position
            if obstacle := _obstacle_in(event):
                self.give_up(obstacle)
        return events


def _text_of(*events: Event) -> str:
    return "".join([text for event in events for channel, text in event.pieces if channel[0] == "text"])


def _is_only_text(event: Event) -> bool:
    return {channel[0] for channel, _ in event.pieces} == {"text"}


def _obstacle_in(event: Event) -> str | None:
    """Why nothing can be spliced on once the client has this event."""
    channels = {channel[0] for channel, _ in event.pieces}
    if not channels.isdisjoint(("tool", "label")):
        return "tool_call"
    if channels - {"text", "reasoning"} or (event.size and not channels):
        return "not_plain_text"
    return "already_finished" if event.finish_reason or event.kind is TERMINAL else None
