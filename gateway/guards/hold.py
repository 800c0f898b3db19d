"""What an attempt keeps from the client while another could still take its place."""

from collections.abc import Callable

from gateway.dialects.decoder import Decoder
from gateway.guards.byte_cap import ByteCap
from gateway.guards.replay import can_be_sent_again
from gateway.model.call import Call
from gateway.model.event import EVENT_OVERHEAD_BYTES, Event, joined, raw_of
from gateway.model.limits import Limits

# Node's fetch and several agents give up on a response that has brought no event for five minutes.
HOLD_SECONDS = 240.0
# For each value of HOLD_UNTIL, and for the calls that leave no choice: whether the holding is over.
_ENDS: dict[str, Callable[[Decoder], bool]] = {
    "anything": lambda decoder: True,
    "opening": lambda decoder: bool(decoder.latest),
    "content": lambda decoder: decoder.has_content,
    "answer": lambda decoder: decoder.has_answer,
    "end": lambda decoder: decoder.complete,
    "last_byte": lambda decoder: False,
}


def what_to_hold_until(call: Call, limits: Limits) -> str:
    if limits.observe_only or not call.dialect.is_guarded:
        return "anything"
    if not call.streams:
        return "last_byte"
    if call.dialect.opens_at_once(call.body):
        return "opening"
    # Holding content only pays where another attempt could follow.
    if limits.hold_until == "content" or call.is_link or not can_be_sent_again(call, never_started=False):
        return "content"
    return limits.hold_until


class Hold:
    __slots__ = ("_cap", "events", "size", "until")

    def __init__(self, until: str, limits: Limits) -> None:
        self.until = until
        # The client's cap sees nothing that is held, and a runaway answer must not run on unseen.
        self._cap = ByteCap(limits) if until in ("answer", "end") else None
        self.events: list[Event] = []
        self.size = 0

    def add(self, events: list[Event]) -> None:
        self.events += events
        self.size += sum(map(len, map(raw_of, events))) + len(events) * EVENT_OVERHEAD_BYTES
        if self._cap and not self._cap.breach:
            self._cap.admit(events)

    def is_over(self, decoder: Decoder) -> bool:
        return _ENDS[self.until](decoder) or (self._cap is not None and self._cap.breach is not None)

    def take(self) -> list[Event]:
        events, self.events, self.size = self.events, [], 0
        return events

    def take_padding(self) -> bytes:
        """The comments and blank lines that came first. They commit the client to no attempt."""
        count = next((n for n, event in enumerate(self.events) if not is_padding(event)), len(self.events))
        padding = joined(self.events[:count])
        del self.events[:count]
        self.size -= len(padding) + count * EVENT_OVERHEAD_BYTES
        return padding


def is_padding(event: Event) -> bool:
    return not event.kind and all(line[:1] in b":" for line in map(bytes.strip, event.raw.splitlines()))
