"""What continuation needs from a dialect."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from gateway.dialects.jsontext import JsonObject, utf8
from gateway.dialects.reader import counted_bytes
from gateway.model.event import MEDIA, Event


class Splicer(ABC):
    """Writes the events of further links as part of the message that the first one opened."""

    length_reason: ClassVar[str]
    # Whether the client had to send a limit, so that it says nothing about the whole answer.
    limit_is_per_link: ClassVar[bool]

    @staticmethod
    @abstractmethod
    def obstacle(body: JsonObject) -> str | None:
        """Why the request does not ask for a single plain-text answer, if it does not."""

    def leave_turn_open(self, body: JsonObject, text: str, *, marks_turn: bool) -> None:
        """Ends the conversation on the assistant's *text*, for the server to go on with."""
        body.append("messages", [{"role": "assistant", "content": text}])

    def learn(self, events: Sequence[Event]) -> None:  # noqa: B027
        """Sees every batch of events as it came, the first of which name the message."""

    def takes_text(self, position: Any) -> bool:
        """Whether text may follow where the client stands."""
        return True

    def start_link(self, body: JsonObject, position: Any) -> None:  # noqa: B027
        """Adapts the next link's request; *position* is where the client stands."""

    @abstractmethod
    def rewrite(self, event: Event, text: str, usage: dict[str, Any]) -> list[Event]:
        """A link's event with *text* and *usage* in place of its own, and without reasoning or opening."""


def with_text(event: Event, index: int, text: str) -> Event:
    """*event* as one that adds *text* to the choice or block *index*. Media in it counts as it does anywhere."""
    event.size, piece = counted_bytes(text), (("text", index), text)
    event.pieces = [piece] if event.size == len(utf8(text)) else [MEDIA, piece]
    return event
