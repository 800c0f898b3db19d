"""The transport's exceptions as failures."""

from dataclasses import replace

import httpx

from gateway.model.call import Leg
from gateway.model.codes import own_failure
from gateway.model.failure import Failure, Nature
from gateway.upstream.contract import Misconfigured, OutOfDescriptors


def explain(error: httpx.RequestError, leg: Leg) -> Failure:
    if isinstance(error, OutOfDescriptors):
        return own_failure("overloaded", "the gateway is out of file descriptors; `ulimit -n` changes this limit")
    if isinstance(error, httpx.ConnectTimeout):
        return leg.limits.timed_out("connect_timeout")
    if isinstance(error, httpx.ConnectError):
        message = f"the upstream cannot be reached ({error}); {leg.lane.route.variable('upstream')} names it"
        failure = own_failure("upstream_unreachable", message, never_started=True)
        return replace(failure, nature=Nature.ROUTE_BOUND) if isinstance(error, Misconfigured) else failure
    if isinstance(error, httpx.DecodingError):
        failure = own_failure("upstream_interrupted", f"the upstream's response cannot be read: {error}")
        return replace(failure, nature=Nature.FINAL)
    return own_failure("upstream_interrupted", f"the connection to the upstream broke ({error})")
