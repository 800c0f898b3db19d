"""What continuation needs from a dialect."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from gateway.dialects.events import Event
from gateway.dialects.jsontext import JsonObject


class Splicer(ABC):
    """Writes the events of several responses as one message. Continuation alone uses it."""

    length_reason: ClassVar[str]
    # Whether the client had to send a limit, so that it says nothing about the whole answer.
    limit_is_per_link: ClassVar[bool]

    def learn(self, events: Sequence[Event]) -> None:  # noqa: B027
        """Sees every batch of events as it came, the first of which name the message."""

    @staticmethod
    @abstractmethod
    def obstacle(body: JsonObject) -> str | None:
        """Why the request does not ask for a single plain-text answer, if it does not."""

    def start_link(self, body: JsonObject, position: Any) -> None:  # noqa: B027
        """Adapts the next link's request; *position* is where the client stands."""

    @abstractmethod
    def text(self, text: str) -> Event: ...

    @abstractmethod
    def without_text(self, event: Event, usage: dict[str, Any]) -> Event | None:
        """What is left of an event without its text, reasoning and opening, reporting *usage*."""
