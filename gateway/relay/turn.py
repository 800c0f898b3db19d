"""Which line an attempt belongs in. An upstream has one for each credential and model that has met a rate limit."""

import hashlib

from gateway.config.routes import Route
from gateway.guards.pace import Pace
from gateway.guards.patience import is_rate_limit
from gateway.model.call import Call
from gateway.model.failure import Failure
from gateway.relay.line import Line, Ticket
from gateway.telemetry.record import clipped
from gateway.telemetry.route_state import PaceState
from gateway.upstream.credentials import credential_sent

# Clients choose their keys and models. Beyond this many, a further one is only retried.
_MAX_LINES = 1024
_IDLE_SECONDS = 10.0
_SWEEP_SECONDS = 1.0
# Before a line exists nobody notes whose requests succeed, so the upstream's latest answer counts for this long.
_FIRST_HOPE_SECONDS = 10.0


class Turn(Ticket):
    """One attempt on an upstream. Until that has a line, it is only counted."""

    line: Line | None = None
    sent_at: float | None = None
    _key: bytes | None = None

    def __init__(self, lines: "Lines", call: Call, route: Route, *, is_paced: bool, is_newcomer: bool = True) -> None:
        self._lines = lines
        # Not the call itself, whose body would then be held for as long as the answer takes.
        self._sender = (call.headers, call.query, route, call.addressed) if is_paced else None
        # Counting a model's tokens has an allowance apart from that for its answers.
        self.model, self._generates = route.model or call.model, call.dialect.generates
        self.is_newcomer = is_newcomer
        self.size = call.kept_bytes

    @property
    def key(self) -> bytes | None:
        if self._key is None and self._sender:
            allowance = credential_sent(*self._sender), self.model, self._generates
            self._key = hashlib.blake2b(repr(allowance).encode()).digest()
        return self._key

    def find_line(self, now: float) -> Line | None:
        if self.flight is None:
            self.line = self._lines.find(self, now) if self._lines.by_key else None
        return self.line

    def begin(self) -> None:
        self._lines.turns[self] = None

    def depart(self, now: float) -> None:
        self.sent_at = now
        if self.flight is None and (line := self.find_line(now)):
            self.flight = line.pace.adopt(now)

    def give_back(self, now: float, *, was_answered: bool = False) -> None:
        if self.line:
            self.line.take_back(self, now, was_answered=was_answered)

    def end(self, now: float, failure: Failure | None, *, has_content: bool) -> None:
        lines = self._lines
        if self not in lines.turns:
            return
        if has_content:
            lines.answered_at = now
        elif failure and self._sender and is_rate_limit(failure):
            lines.open(self, now)
            if self.line:
                self.line.note_refusal(self, failure, now)
        del lines.turns[self]
        self.give_back(now, was_answered=has_content)


class Lines:
    """Those of one upstream."""

    def __init__(self) -> None:
        self.by_key: dict[bytes | None, Line] = {}
        # Every attempt that is running, the oldest first.
        self.turns: dict[Turn, None] = {}
        self.answered_at = -_FIRST_HOPE_SECONDS
        self._swept_at = 0.0

    def find(self, turn: Turn, now: float) -> Line | None:
        self._sweep(now)
        return self.by_key.get(turn.key)

    def open(self, refused: Turn, now: float) -> None:
        if self.find(refused, now) or len(self.by_key) >= _MAX_LINES:
            return
        pace = Pace(hopeful_until=self.answered_at + _FIRST_HOPE_SECONDS)
        line = self.by_key[refused.key] = Line(clipped(refused.model or ""), pace)
        for turn in self.turns:
            if turn.sent_at is not None and turn.key == refused.key:
                turn.line, turn.flight = line, line.pace.adopt(turn.sent_at)

    def states(self, now: float) -> list[PaceState]:
        self._sweep(now)
        return [
            PaceState(line.model, line.waiting, line.pace.per_second(now), max(0.0, line.pace.closed_until() - now))
            for line in self.by_key.values()
        ]

    def _sweep(self, now: float) -> None:
        if now >= self._swept_at + _SWEEP_SECONDS:
            self._swept_at = now
            self.by_key = {
                key: line
                for key, line in self.by_key.items()
                if line.waiting or now < max(line.refused_at, line.pace.closed_until()) + _IDLE_SECONDS
            }
