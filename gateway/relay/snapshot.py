"""One set of settings, ready to serve. A request takes all that it needs from one, so a reload is a swap."""

from gateway.config.load import Config
from gateway.config.routes import Route
from gateway.model.call import Leg
from gateway.model.limits import Limits
from gateway.relay.lane import Health, Lane
from gateway.telemetry.route_state import RouteState
from gateway.upstream.masking import Mask


class Snapshot:
    def __init__(self, config: Config, earlier: "Snapshot | None" = None) -> None:
        self.config = config
        routes = config.routes.by_name
        mask = Mask.of(routes.values())
        earlier_lanes = earlier.lanes if earlier else {}
        shared = {_provider(lane.route): lane.health for lane in earlier_lanes.values()}
        in_use = set(map(_provider, routes.values()))
        self.lanes: dict[str, Lane] = {}
        for name, route in routes.items():
            before, provider = earlier_lanes.get(name), _provider(route)
            # A rotated key leads to the same provider, unless another route goes on with the old one.
            is_unchanged = before and (before.route.upstream, before.route.model) == (route.upstream, route.model)
            if before and is_unchanged and provider not in shared and _provider(before.route) not in in_use:
                shared[provider] = shared.pop(_provider(before.route), Health())
            self.lanes[name] = Lane(route, shared.setdefault(provider, Health()), mask, before)
        # By the route that a request takes.
        self.legs = {name: self._legs_from(route) for name, route in routes.items()}

    def route_states(self, now: float) -> dict[str, RouteState]:
        ways = self.legs.values()
        # An open breaker only makes requests skip a lane that another follows.
        skippable = {leg.lane.name for legs in ways for leg in legs if leg.pool or leg is not legs[-1]}
        # Lanes share what they learn, also with those that never hedge by it.
        hedging = {leg.lane.name for legs in ways for leg in legs if leg.limits.hedge_after is None}
        return {
            name: RouteState(
                breaker_open=name in skippable and lane.breaker.is_open,
                hedge_delays=[
                    (str(kind), each.delay(), each.is_learned) for kind, each in lane.health.lateness if name in hedging
                ],
                paces=lane.health.lines.states(now),
            )
            for name, lane in self.lanes.items()
        }

    def _legs_from(self, taken: Route) -> tuple[Leg, ...]:
        legs: dict[str, Leg] = {}
        fallbacks = () if taken.observe_only else taken.fallbacks
        for route in (taken, *(self.lanes[name].route for name in fallbacks)):
            limits = Limits.on(route, taken=taken)
            for name in route.pool or (route.name,):
                legs.setdefault(name, Leg(self.lanes[name], limits, route.name if route.pool else None))
        return tuple(legs.values())


def _provider(route: Route) -> object:
    return route.upstream, route.api_key, route.headers, route.model or route.models, route.pool
