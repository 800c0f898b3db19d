"""How long a client may keep the gateway waiting, and whether one has."""

from dataclasses import dataclass
from enum import Enum, auto


@dataclass(frozen=True, slots=True)
class ClientTimeouts:
    # Longer than a load balancer's usual 60 s, so that it never reuses a connection as it closes.
    idle_seconds: float = 75
    head_seconds: float = 30
    # In each such span a body has to bring this much: a twentieth of what a 56k modem would.
    body_seconds: float = 60
    body_bytes: int = 16 * 1024
    unread_seconds: float = 300
    # A connection can outlast its limit by two of these: one sweep notices the wait, and a later one ends it.
    sweep_seconds: float = 2


class Reading(Enum):
    NOTHING = auto()
    HEAD = auto()
    BODY = auto()


NOTHING, HEAD, BODY = Reading


class Progress:
    """A client's. Only the periodic sweep tells it the time, so that requests themselves read no clock."""

    __slots__ = ("blocked", "reading", "received", "unreported", "waiting_since")

    def __init__(self) -> None:
        # How much was unsent at the last sweep, and since when none of it has gone.
        self.blocked: tuple[int, float] | None = None
        self.begin(NOTHING)

    def begin(self, reading: Reading) -> None:
        self.reading = reading
        # Bytes of the head, or of the body in its current span.
        self.received = 0
        # Bytes read since a request began or its body grew. The parser keeps an unfinished header to itself.
        self.unreported = 0
        self.waiting_since: float | None = None

    def has_stopped_reading(self, now: float, timeouts: ClientTimeouts, *, unsent: int) -> bool:
        since = self.blocked[1] if self.blocked and unsent >= self.blocked[0] else now
        self.blocked = (unsent, since) if unsent else None
        return now - since >= timeouts.unread_seconds

    def has_stopped_sending(self, now: float, timeouts: ClientTimeouts, *, is_held_up: bool, is_answered: bool) -> bool:
        """It *is_held_up* while the gateway takes no more of its body, and *is_answered* while a response is due."""
        if self.reading is BODY:
            limit, is_excused = timeouts.body_seconds, is_held_up or self.received >= timeouts.body_bytes
        else:
            limit, is_excused = timeouts.head_seconds if self.reading is HEAD else timeouts.idle_seconds, is_answered
        if not is_excused and self.waiting_since is not None:
            return now - self.waiting_since >= limit
        self.waiting_since = now
        if self.reading is BODY:
            self.received = 0
        return False
