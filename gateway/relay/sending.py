"""Starts an attempt, and takes it as far as the head of its response. httpx's exceptions end here."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

import httpx

from gateway.guards.buffers import Buffer
from gateway.guards.deadlines import Deadlines
from gateway.guards.failover import Step
from gateway.guards.hold import Hold, what_to_hold_until
from gateway.guards.limit_forms import LimitForm
from gateway.model.call import Call
from gateway.model.codes import Refusal
from gateway.model.failure import Failure, Headers
from gateway.relay.attempt import Attempt, Owner
from gateway.relay.delivery import Delivery
from gateway.relay.phases import WAITING
from gateway.relay.turn import Turn
from gateway.upstream import providers, redirects
from gateway.upstream.contract import Transport, UpstreamRequest, UpstreamResponse
from gateway.upstream.errors import explain
from gateway.upstream.outgoing import build_request, copied_bytes

_REDIRECTS = range(300, 400)
# Returns once the attempt may be sent, or has been closed.
Queue = Callable[[Attempt], Awaitable[None]]


def start_attempt(
    call: Call, step: Step, turn: Turn, form: LimitForm | None, owner: Owner, queue: Queue | None, delivery: Delivery
) -> Attempt:
    """Without a *form*, the limit goes in the one that the route's model is known to take."""
    resources, record, leg = delivery.resources, delivery.record, step.leg
    loop = resources.timers.loop
    entry = record.begin_attempt(leg.lane.name, step.role, now := loop.time())
    hold = Hold(what_to_hold_until(call, leg.limits), leg.limits)
    attempt = Attempt(leg, turn, hold, Buffer(resources.buffers), entry, now, record, resources.timers, owner)
    turn.begin()
    delivery.note_attempt(attempt)
    trace_headers = delivery.trace() if delivery.trace else ()
    attempt.task = loop.create_task(_send(call, attempt, queue, form, trace_headers, resources.transport))
    return attempt


async def _send(
    call: Call, attempt: Attempt, queue: Queue | None, form: LimitForm | None, trace: Headers, transport: Transport
) -> None:
    try:
        if queue:
            await queue(attempt)
            del queue  # As a scout, the attempt outlives all that this refers to.
            if attempt.phase is not WAITING:
                return
        attempt.depart(_clocks(call, attempt), None if isinstance(call.content, bytes) else call.content)
        request = _build(call, attempt, form, trace)
        response = await transport.handle_async_request(request)
        is_moved = response.status_code in _REDIRECTS and call.dialect.is_guarded
        outcome = await _follow(request, response, attempt, transport) if is_moved else response
        attempt.task = None
        if isinstance(outcome, Failure):
            attempt.interrupt(outcome)
        else:
            attempt.begin(call, outcome)
    except httpx.RequestError as error:
        attempt.interrupt(explain(error, attempt.leg))
    except Refusal as refusal:
        attempt.interrupt(refusal.failure)
    except Exception as bug:
        attempt.break_down(bug)


def _clocks(call: Call, attempt: Attempt) -> Deadlines:
    text_idle = None
    if call.streams:
        announces_calls = providers.announces_tool_calls(attempt.leg.lane.route)
        text_idle = call.dialect.text_idle_seconds(call.body, announces_calls=announces_calls)
    return Deadlines(attempt.leg.limits, attempt.timers.loop.time(), call.streams, text_idle)


def _build(call: Call, attempt: Attempt, form: LimitForm | None, trace_headers: Headers) -> UpstreamRequest:
    lane, limits, entry = attempt.leg.lane, attempt.leg.limits, attempt.entry
    form = form or lane.health.limit_forms.first(call.model)
    request, sent = build_request(call, lane.route, limits, form=form, extra_headers=trace_headers)
    attempt.sent_limit = sent
    if copied := copied_bytes(request, call):
        attempt.buffer.resize(copied)
    if sent and not call.is_link:
        if not limits.observe_only:
            entry.lowered_to, entry.had_no_limit = sent.lowered_to, sent.is_missing
        elif sent.lowered_to is not None:
            attempt.record.note_would_trip("max_output_tokens")
    return request


async def _follow(
    request: UpstreamRequest, response: UpstreamResponse, attempt: Attempt, transport: Transport
) -> UpstreamResponse | Failure:
    hops = 0
    while response.status_code in _REDIRECTS:
        response.stream.close()
        moved = redirects.follow(request, response.status_code, response.header_lines, hops=hops)
        if isinstance(moved, Failure):
            return moved
        request, hops = moved, hops + 1
        try:
            response = await transport.handle_async_request(request)
        except httpx.RequestError as error:
            return replace(explain(error, attempt.leg), never_started=False)
    return response
