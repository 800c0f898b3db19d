"""Retries and fallbacks: finds the one attempt that the client is to hear of."""

import asyncio
import random
from dataclasses import replace

from gateway.guards.failover import Plan, Step
from gateway.guards.patience import is_rate_limit, with_retry_after
from gateway.model.call import Call
from gateway.model.failure import Failure
from gateway.relay.attempt import Attempt
from gateway.relay.delivery import Delivery
from gateway.relay.line import Outcome
from gateway.relay.phases import COLLECTED, READY
from gateway.relay.race import Race
from gateway.relay.turn import Turn
from gateway.relay.waiting import get_turn

_KEPT_ERROR_BYTES = 8192


async def acquire(call: Call, delivery: Delivery) -> Attempt:
    """An attempt with something for the client, or else the failed one whose error stands. The caller closes it."""
    plan = Plan(call, delivery.note_skipped, delivery.resources.timers.loop.time(), nonce=delivery.record.id)
    attempt = await _follow(plan, call, delivery)
    if not has_answer(attempt):
        return attempt
    if attempt.decoder.is_empty:
        attempt = await _ask_once_more(attempt, call, plan, delivery)
    attempt.entry.chosen = True
    if len(call.legs) > 1 and not call.is_link:
        delivery.unused_fallbacks = [leg.lane.name for leg in plan.unused_legs()]
    return attempt


def has_answer(attempt: Attempt) -> bool:
    return attempt.phase is READY or attempt.phase is COLLECTED


async def _follow(plan: Plan, call: Call, delivery: Delivery) -> Attempt:
    clock = delivery.resources.timers.loop.time
    step, attempt = plan.first(clock()), None
    while True:
        step, turn, outcome = await get_turn(call, step, plan, delivery)
        # A 429 that was forgiven counts after all if the wait for another turn led nowhere. A request that has no
        # refusal of its own to show its client is sent even then, as only the provider may say no.
        refusal_stands = step.is_forgiven and outcome is not Outcome.GO
        if attempt is None or not refusal_stands:
            attempt = await Race(call, plan, delivery, step, turn).run()
        if has_answer(attempt):
            return attempt
        assert attempt.failure
        is_refused, next_step = is_rate_limit(attempt.failure), None
        if not (is_refused and outcome is Outcome.TOO_LONG):
            next_step = _step_after(attempt, attempt.failure, plan, delivery, may_forgive=not refusal_stands)
        if next_step is None:
            if is_refused and (outcome is Outcome.TOO_LONG or plan.patience.is_spent):
                attempt.failure = _with_time_left(attempt.failure, attempt.ended_at, turn, clock())
            return attempt
        step = next_step
        await _back_off(attempt, step, delivery)


def _step_after(
    attempt: Attempt, failure: Failure, plan: Plan, delivery: Delivery, *, may_forgive: bool
) -> Step | None:
    now, turn = delivery.resources.timers.loop.time(), attempt.turn
    if may_forgive and turn.line and is_rate_limit(failure):
        plan.patience.has_closed_line |= turn.closed_line
        is_closed = turn.line.pace.closed_until(turn.size) > now
        others_get_through = turn.line.forgives(delivery.began_at, now)
        if others_get_through and (step := plan.forgive(failure, now, line_keeps_delay=is_closed)):
            return step
    # The next attempt may well take as long as this one.
    must_start_by = delivery.pulse.client_gives_up_at() - (0 if attempt.sent_at is None else now - attempt.sent_at)
    return plan.after(failure, now, chance=random.random(), must_start_by=must_start_by)


async def _back_off(failed: Attempt, step: Step, delivery: Delivery) -> None:
    """Nothing large is held through the wait. After a forgiven 429 the waiting is left to the line."""
    assert failed.failure
    failed.close()
    delay = 0.0 if step.is_forgiven else step.delay_seconds
    if is_rate_limit(failed.failure):
        delivery.record.paced_seconds += delay
    failed.failure = _abridged(failed.failure) if step.is_forgiven else None
    await asyncio.sleep(delay)


def _with_time_left(refusal: Failure, refused_at: float, turn: Turn, now: float) -> Failure:
    opens_at = turn.line.pace.closed_until(turn.size) if turn.line else now
    return with_retry_after(refusal, max(refused_at + (refusal.delay_seconds or 0.0), opens_at) - now)


def _abridged(failure: Failure) -> Failure:
    if len(failure.body or failure.event or b"") <= _KEPT_ERROR_BYTES:
        return failure
    return replace(failure.without_payload(), message=failure.message[:_KEPT_ERROR_BYTES])


async def _ask_once_more(empty: Attempt, call: Call, plan: Plan, delivery: Delivery) -> Attempt:
    now = delivery.resources.timers.loop.time()
    is_in_time = now + (now - empty.started_at) < delivery.pulse.client_gives_up_at()
    if not (is_in_time and (step := plan.after_empty(empty.leg, now))):
        return empty
    try:
        second = await Race(call, plan, delivery, step).run()
    except BaseException:
        empty.close()
        raise
    if not has_answer(second):
        second.close()
        return empty
    empty.close()
    empty.entry.outcome = "empty"
    return second
