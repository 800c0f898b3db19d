"""Where one call has been, and where it may still go."""

from collections.abc import Callable

from gateway.guards.pool import best_member, by_affinity
from gateway.guards.replay import obstacle_to
from gateway.guards.retry import RetryPolicy
from gateway.model.call import Call, Leg


def stage_of(leg: Leg) -> str:
    """A stage is one route, or the members of a pool, which share their attempts."""
    return leg.pool or leg.lane.name


class Itinerary:
    """*skip* is told of each fallback that the call may not use, and why."""

    # The current leg.
    leg: Leg
    # A member's name for each time that it failed the call, other than by a rate limit.
    failed: tuple[str, ...] = ()
    _ruled_out: tuple[str, ...] = ()
    # Whether the later legs are known to be open to the call. Finding out may read all of its body.
    _is_vetted = False

    def __init__(self, call: Call, skip: Callable[[str, str], None], nonce: str) -> None:
        self._call = call
        self._skip = skip
        self._nonce = nonce
        # Those of the current stage, if it is a pool; and the legs of the stages still to come.
        self.members: list[Leg] = []
        self.later = call.legs
        # Attempts used up by stage, and those made by lane.
        self.attempts: dict[str, int] = {}
        self.visits: dict[str, int] = {}

    def enter_next_stage(self, now: float) -> Leg:
        leg, later, self.members = self.later[0], self.later[1:], []
        if pool := leg.pool:
            self.members = by_affinity([each for each in self.later if each.pool == pool], self._call, self._nonce)
            leg, later = self.best_member(now), tuple(each for each in later if each.pool != pool)
        self.leg, self.later = leg, later
        return leg

    def count(self, leg: Leg, *, uses_attempt: bool = True) -> None:
        name, stage = leg.lane.name, stage_of(leg)
        self.visits[name] = self.visits.get(name, 0) + 1
        self.attempts[stage] = self.attempts.get(stage, 0) + uses_attempt

    def visits_to(self, leg: Leg) -> int:
        return self.visits.get(leg.lane.name, 0)

    def rule_out(self, leg: Leg) -> None:
        self._ruled_out += (leg.lane.name,)

    def is_ruled_out(self, leg: Leg) -> bool:
        return leg.lane.name in self._ruled_out

    def has_attempts(self, leg: Leg) -> bool:
        most = RetryPolicy.of(self._call, leg.limits).attempts
        return not self.is_ruled_out(leg) and self.attempts.get(stage_of(leg), 0) < most

    def best_member(self, now: float) -> Leg:
        members = [leg for leg in self.members if not self.is_ruled_out(leg)] or self.members
        return best_member(members, self._call, now, visits=self.visits, failed=self.failed)

    def peers(self) -> list[Leg]:
        """The other members of the current pool that may yet serve."""
        return [leg for leg in self.members if leg is not self.leg and not self.is_ruled_out(leg)]

    def fallbacks(self) -> tuple[Leg, ...]:
        later = self.later if self._is_vetted else filter(self._may_use, self.later)
        self.later, self._is_vetted = tuple(filter(self.has_attempts, later)), True
        return self.later

    def _may_use(self, leg: Leg) -> bool:
        if obstacle := obstacle_to(leg.lane.route, self._call):
            self._skip(f"fallback {leg.lane.name}", obstacle)
        return obstacle is None
