"""How long one request puts up with rate limits."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from gateway.config.values import OFF
from gateway.guards.verdict import DELAY_HEADERS
from gateway.model.failure import Failure, Nature
from gateway.model.limits import Limits

_FORGIVEN_REFUSALS = 10
_WAIT_BEFORE_FALLBACK_SECONDS = 3.0
# From its second refusal on a request stands aside, for twice as long each time: it may be one that can never fit.
_STAND_ASIDE_SECONDS, _LONGEST_STAND_ASIDE_SECONDS = 0.1, 10.0


def is_paced(limits: Limits) -> bool:
    return limits.rate_limit_wait > 0


def is_rate_limit(failure: Failure) -> bool:
    """A spent quota is none: waiting would not help."""
    return failure.status == 429 and failure.from_upstream and failure.nature is Nature.TRANSIENT


def with_retry_after(refusal: Failure, seconds: float) -> Failure:
    others = [header for header in refusal.headers if header[0] not in DELAY_HEADERS]
    return replace(refusal, headers=[*others, (b"retry-after", b"%d" % max(1, math.ceil(round(seconds, 3))))])


class Terms(NamedTuple):
    """Those on which a request joins a line."""

    arrived_at: float
    not_before: float
    deadline: float
    longest_closure: float
    # It has a refusal that used up no attempt, which only holds while others get through.
    is_forgiven: bool

    def rule_out(self, opens_at: float, now: float) -> bool:
        return opens_at > min(self.deadline, now + self.longest_closure)


@dataclass(slots=True)
class Patience:
    # The first time that a rate limit was in its way, anywhere and on the current route or pool.
    since: float = OFF
    here_since: float = OFF
    forgiven: int = 0
    # One request speaks for the others only once, or one that can never fit would keep their line closed.
    has_closed_line: bool = False

    def deadline(self, limits: Limits, now: float, *, has_fallback: bool) -> float:
        self.since, self.here_since = min(self.since, now), min(self.here_since, now)
        moves_on_at = self.here_since + _WAIT_BEFORE_FALLBACK_SECONDS if has_fallback else OFF
        return min(self.since + limits.rate_limit_wait, moves_on_at)

    def forgive(self) -> bool:
        self.forgiven += 1
        return not self.is_spent

    @property
    def is_spent(self) -> bool:
        return self.forgiven > _FORGIVEN_REFUSALS


def stand_aside_seconds(refusals: int) -> float:
    return 0.0 if refusals < 2 else min(_STAND_ASIDE_SECONDS * 2.0 ** (refusals - 2), _LONGEST_STAND_ASIDE_SECONDS)
