"""`GET /v1/models` across the routes that requests can reach by naming a model."""

import asyncio
import re
from typing import Any

from msgspec.structs import replace

from gateway.config.routes import Route
from gateway.config.values import OFF
from gateway.dialects.jsontext import as_dict, as_dicts, as_text, dumps, loads_or_none
from gateway.dialects.lookup import Lookup
from gateway.model.call import Call, Leg
from gateway.model.codes import own_failure
from gateway.model.event import joined
from gateway.model.failure import Failure
from gateway.relay.acquire import acquire
from gateway.relay.delivery import Delivery
from gateway.server.intake import Intake
from gateway.upstream import credentials, providers

# A model picker is waiting: a route that takes longer counts as down.
_PATIENCE_SECONDS = 5


async def merge_model_lists(call: Call, intake: Intake, delivery: Delivery) -> Failure | None:
    routes = intake.snapshot.config.routes
    listing = [route for route in routes.by_name.values() if route.models or route is routes.default]
    listing = [route for route in listing if not intake.refusal_by(route)]
    if not listing and (refusal := intake.refusal_by(call.route)):
        return refusal.failure
    delivery.begin(call, replace(call.legs[0].limits, heartbeat_interval=OFF, observe_only=False))
    async with asyncio.TaskGroup() as group:
        fetches = [group.create_task(_fetch(call, r, intake.snapshot.legs[r.name][0], delivery)) for r in listing]
    results = [fetch.result() for fetch in fetches]
    if all(isinstance(result, Failure) for result in results):
        return next(result for result in results if isinstance(result, Failure))
    is_google = call.dialect.vendor == "google"
    merged: dict[str, dict[str, Any]] = {}
    for route, result in zip(listing, results, strict=True):
        if isinstance(result, Failure):
            continue
        # A name that the route replaces with its MODEL is in no upstream's list.
        aliases = [{"id": name} for name in route.models if route.model and not re.search(r"[*?[]", name)]
        for entry in (*result, *aliases):
            name = as_text(entry.get("id") or entry.get("name")).removeprefix("models/")
            if name and routes.for_model(name) is route:
                identity = {"name": f"models/{name}"} if is_google else {"id": name}
                merged.setdefault(name, {"object": "model", "created": 0, "owned_by": route.name} | entry | identity)
    entries = list(merged.values())
    document = {"models": entries} if is_google else {"object": "list", "data": entries, "has_more": False}
    delivery.send_document(dumps(document))
    return None


async def _fetch(call: Call, route: Route, leg: Leg, delivery: Delivery) -> list[dict[str, Any]] | Failure:
    limits = replace(leg.limits, nonstream_max_attempts=1, hedge_after=OFF, rate_limit_wait=0.0, observe_only=False)
    vendor, path, query, headers = call.dialect.vendor, call.path, call.query, call.headers
    if own_way := providers.model_list_request(leg.lane.route):
        vendor, path, page_size = own_way
        query = f"{query}&{page_size}".lstrip("&")
        if vendor == "anthropic":
            headers = credentials.with_replaced(headers, [(b"anthropic-version", b"2023-06-01")])
    legs = (Leg(leg.lane, limits),)
    call = replace(call, route=route, legs=legs, dialect=Lookup(vendor), path=path, query=query, headers=headers)
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            attempt = await acquire(call, delivery)
    except TimeoutError:
        return own_failure("upstream_unreachable", f"the upstream listed no models within {_PATIENCE_SECONDS}s")
    document = loads_or_none(joined(attempt.hold.take()))
    attempt.close()
    return attempt.failure or as_dicts(as_dict(document).get("data") or as_dict(document).get("models") or document)
