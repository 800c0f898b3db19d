"""What a request may have to wait for before it is sent: its turn under a rate limit, and a slot."""

import asyncio

from gateway.guards.failover import Plan, Step
from gateway.guards.patience import Terms, is_paced
from gateway.model.call import Call
from gateway.relay.attempt import Attempt
from gateway.relay.delivery import Delivery
from gateway.relay.line import Line, Outcome
from gateway.relay.turn import Turn

_LOOK_AROUND_SECONDS = 1.0


def new_turn(call: Call, step: Step) -> Turn:
    lane, is_newcomer = step.leg.lane, step.role != "retry" and not call.is_sdk_retry
    return Turn(lane.health.lines, call, lane.route, is_paced=is_paced(step.leg.limits), is_newcomer=is_newcomer)


async def get_turn(call: Call, step: Step, plan: Plan, delivery: Delivery) -> tuple[Step, Turn, Outcome]:
    """Waits out any rate limit on *step*, or takes another step if that is quicker."""
    clock = delivery.resources.timers.loop.time
    while True:
        turn = new_turn(call, step)
        line = turn.find_line(clock())
        outcome = await _wait_in(line, turn, step, plan, delivery) if line else Outcome.GO
        if outcome is Outcome.LOOK_AROUND:
            step = plan.choose_again(step, clock())
        elif outcome is Outcome.TOO_LONG and (onward := plan.leave_rate_limit(step, clock())):
            step = onward
        else:
            return step, turn, outcome


async def _wait_in(line: Line, turn: Turn, step: Step, plan: Plan, delivery: Delivery) -> Outcome:
    clock, record = delivery.resources.timers.loop.time, delivery.record
    since = clock()
    turn.may_close = not plan.patience.has_closed_line
    terms = Terms(
        arrived_at=delivery.began_at,
        not_before=since + step.delay_seconds if step.is_forgiven else since,
        deadline=min(plan.rate_limit_deadline(since), delivery.pulse.status_due_at()),
        longest_closure=step.leg.limits.backoff_max,
        is_forgiven=step.is_forgiven,
    )
    try:
        async with asyncio.timeout_at(terms.not_before + _LOOK_AROUND_SECONDS if step.leg.pool else None):
            return await line.wait(turn, terms)
    except TimeoutError:
        return Outcome.LOOK_AROUND
    finally:
        record.paced_seconds += clock() - since


async def take_slot(attempt: Attempt, plan: Plan, delivery: Delivery) -> None:
    """No slot is held in a line, where it would be lost to other clients' keys."""
    clock, turn, slots = delivery.resources.timers.loop.time, attempt.turn, attempt.leg.lane.slots
    assert slots
    may_wait = True
    while True:
        since, must_queue = clock(), slots.locked()
        if must_queue:
            turn.give_back(since)
        try:
            with delivery.pulse.in_queue(must_queue):
                await slots.acquire()
        finally:
            delivery.record.queued_seconds += clock() - since
        plan.began_at += clock() - since
        line = turn.find_line(clock()) if must_queue and may_wait else None
        if line is None or line.lets_through(turn):
            attempt.give_back_slot = slots.release
            return
        slots.release()
        outcome = await _wait_in(line, turn, Step(attempt.leg, "retry"), plan, delivery)
        # A request that the line lets go without a flight would be let go again at once, and circle for ever.
        may_wait = turn.flight is not None or outcome is Outcome.LOOK_AROUND
