"""One attempt, and the hedges that join it while it is late."""

import asyncio

from gateway.config.values import OFF
from gateway.guards.failover import Plan, Step
from gateway.guards.hold import HOLD_SECONDS
from gateway.guards.lateness import LEAST_STREAM_SECONDS
from gateway.guards.limit_forms import LimitForm
from gateway.model.call import Call
from gateway.model.codes import own_failure
from gateway.model.failure import Nature
from gateway.relay.attempt import Attempt
from gateway.relay.delivery import Delivery
from gateway.relay.lesson import Lesson, lateness_of
from gateway.relay.phases import FAILED, HOLDING
from gateway.relay.scout import Scout
from gateway.relay.sending import start_attempt
from gateway.relay.timing import RESOLUTION_SECONDS
from gateway.relay.turn import Turn
from gateway.relay.waiting import new_turn, take_slot

_PASSED_OVER = own_failure("upstream_unreachable", "the route's breaker opened during the wait", never_started=True)
# A held answer that has stopped for this long gets a hedge, in time for two more before it would be released.
_STALL_SECONDS = 60.0


class Race:
    def __init__(self, call: Call, plan: Plan, delivery: Delivery, step: Step, turn: Turn | None = None) -> None:
        self._call = call
        self._plan = plan
        self._delivery = delivery
        self._timers = delivery.resources.timers
        self._loop = self._timers.loop
        limits = step.leg.limits
        self._hedge_after = OFF if limits.hedge_after is None and not call.dialect.is_guarded else limits.hedge_after
        self._no_hedge_before = 0.0
        self._is_probe = step.is_probe
        self._running: list[Attempt] = []
        # Those that were late enough to get an automatic hedge.
        self._hedged: list[Attempt] = []
        self._outcome: asyncio.Future[Attempt] = self._loop.create_future()
        self._leader = self._start(step, turn=turn)

    async def run(self) -> Attempt:
        """The first attempt to have something for the client; if none does, the one that came first."""
        now = self._leader.started_at
        if self._is_probe or now >= self._plan.began_at + HOLD_SECONDS:
            self._timers.set(self, now)
        else:
            first_look = self._hedge_after or min(LEAST_STREAM_SECONDS, self._call.client_timeout / 2)
            self._timers.set(self, min(now + first_look, self._plan.began_at + HOLD_SECONDS))
        outcome = None
        try:
            return (outcome := await self._outcome)
        finally:
            self._timers.cancel(self)
            for attempt in self._running:
                if attempt is not outcome:
                    self._dismiss(attempt, winner=outcome if outcome and outcome.phase is not FAILED else None)
            if self._leader is not outcome and self._leader.phase is FAILED:
                self._leader.close()

    def _start(self, step: Step, form: LimitForm | None = None, turn: Turn | None = None) -> Attempt:
        call, leg = self._call, step.leg
        queue = self._wait_for_slot if leg.lane.slots and not leg.limits.observe_only else None
        attempt = start_attempt(call, step, turn or new_turn(call, step), form, self, queue, self._delivery)
        self._running.append(attempt)
        return attempt

    async def _wait_for_slot(self, attempt: Attempt) -> None:
        was_open = attempt.leg.lane.breaker.is_open
        await take_slot(attempt, self._plan, self._delivery)
        # A probe keeps its turn: its breaker was open already.
        if not was_open and self._plan.passes_over(attempt.leg):
            attempt.close()
            attempt.failure = _PASSED_OVER
            self._drop(attempt)

    def attempt_held_back(self, attempt: Attempt) -> None:
        if self._outcome.done():
            return
        if self._is_mirrored(attempt):
            self._delivery.pulse.held_back(attempt)
        if attempt.content_at is not None and len(self._running) > 1:
            # Otherwise both would write a whole answer. Keep-alives do not show that a stall is over.
            progress_at = attempt.clocks.progress_at
            for rival in [each for each in self._running if each.content_at is None and each.started_at <= progress_at]:
                self._running.remove(rival)
                self._dismiss(rival, winner=attempt)
                self._leader = attempt if rival is self._leader else self._leader
        if attempt.has_news and self._loop.time() >= self._plan.began_at + HOLD_SECONDS:
            self._release()

    def _is_mirrored(self, attempt: Attempt) -> bool:
        """A hedge that merely opens is not to move the client's clocks."""
        first = self._running[0]
        # A client that declares no timeout may have one that only runs from the head, which the first attempt has sent.
        is_head_owed = first.phase is HOLDING and self._call.client_timeout == OFF
        return attempt is first or is_head_owed or not attempt.has_only_opened

    def _release(self) -> None:
        """Ends the race before it is won. A hedge with no content must not cost the answer of the attempt before it."""
        holding = [attempt for attempt in self._running if attempt.phase is HOLDING]
        if with_content := [attempt for attempt in holding if attempt.content_at is not None]:
            max(with_content, key=lambda attempt: attempt.clocks.progress_at).stop_holding()
        elif self._running[0].has_news:
            self._running[0].stop_holding()

    def attempt_decided(self, attempt: Attempt) -> None:
        lane, failure = attempt.leg.lane, attempt.failure if attempt.phase is FAILED else None
        if self._outcome.done():
            return
        if failure and attempt.sent_limit and (form := lane.health.limit_forms.after(attempt.sent_limit, failure)):
            self._running.remove(attempt)
            attempt.close()
            successor = self._start(Step(attempt.leg, "retry"), form)
            self._leader = successor if attempt is self._leader else self._leader
            return
        if failure:
            lane.breaker.record(failure, self._loop.time())
            if not failure.is_transient:
                self._plan.rule_out(attempt.leg)
            self._drop(attempt)
            return
        has_overtaken = attempt is not self._leader and self._leader in self._running
        if has_overtaken and attempt.decoder.is_empty and self._plan.doubts_empty(attempt.leg):
            self._drop(attempt)
            attempt.entry.outcome = "empty"
            return
        if attempt.content_at is None:
            self._delivery.lesson = self._lesson(attempt) if attempt.has_news and not self._call.is_link else None
        elif attempt.is_raw:
            lane.breaker.record(None, self._loop.time())
        else:
            self._lesson(attempt).answered(attempt.content_at, hedge_was_needless=attempt in self._hedged)
        self._outcome.set_result(attempt)

    def _drop(self, failed: Attempt) -> None:
        failure = failed.failure
        self._running.remove(failed)
        if failed is not self._leader:
            failed.close()
        if not self._running or (failed is self._leader and failure and failure.nature is Nature.FINAL):
            if not self._outcome.done():
                self._outcome.set_result(self._leader)
        elif self._hedge_after is None:
            wait = max((failure and failure.delay_seconds) or 0.0, failed.leg.limits.backoff)
            self._no_hedge_before = self._loop.time() + wait
            self.look_at_clocks(self._loop.time())

    def look_at_clocks(self, now: float) -> None:
        release_at = self._plan.began_at + HOLD_SECONDS
        if release_at - now < RESOLUTION_SECONDS and self._running:
            release_at = OFF
            self._release()
        if self._outcome.done():
            return
        if self._hedge_due_at() - now < RESOLUTION_SECONDS:
            self._hedge(now)
        # What is due changes unannounced: a queue ends, a held answer stalls, another call teaches a delay.
        self._timers.set(self, min(self._hedge_due_at(), release_at, now + LEAST_STREAM_SECONDS))

    def _hedge_due_at(self) -> float:
        return OFF if self._hedge_after == OFF else max(self._no_hedge_before, *map(self._late_at, self._running))

    def _late_at(self, attempt: Attempt) -> float:
        if attempt.content_at is not None:
            return attempt.clocks.progress_at + _STALL_SECONDS
        if self._hedge_after is not None:
            return OFF if self._delivery.was_hedged else attempt.started_at + self._hedge_after
        if self._is_probe and attempt is self._leader and attempt.leg.lane.breaker.streak.hangs:
            return attempt.started_at  # Its client is not to pay for finding out.
        if attempt.sent_at is None and not self._scouts_in_the_way(attempt):
            return OFF  # Time in a queue is not lateness.
        since, lateness = attempt.sent_at or attempt.started_at, lateness_of(self._call, attempt)
        return since + lateness.delay(client_timeout=self._call.client_timeout, is_thinking=attempt.decoder.is_thinking)

    def _scouts_in_the_way(self, attempt: Attempt) -> list[Scout]:
        slots = attempt.leg.lane.slots if attempt.sent_at is None else None
        return [scout for scout in self._delivery.resources.scouts if slots and scout.slots is slots]

    def _hedge(self, now: float) -> None:
        newest = self._running[-1]
        is_stalled = newest.content_at is not None
        step = self._plan.hedge(now, suspects_overload=self._hedge_after is None and not is_stalled)
        if step is None:
            for scout in self._scouts_in_the_way(newest)[:1]:
                scout.close()
            self._no_hedge_before = now + LEAST_STREAM_SECONDS if self._hedge_after is None else OFF
            return
        self._delivery.was_hedged = True
        if self._hedge_after is None:
            self._hedged += [each for each in self._running if each.content_at is None]
        self._start(step).entry.hedge_delay = now - (newest.clocks.progress_at if is_stalled else newest.started_at)

    def _dismiss(self, attempt: Attempt, *, winner: Attempt | None) -> None:
        """Ends an attempt that is still running, and learns from it what there is to learn."""
        call, lane = self._call, attempt.leg.lane
        is_waited_for = attempt.owner and attempt.sent_at is not None and attempt.content_at is None
        # Losing to a hedge at a fixed time is no failure.
        if is_waited_for and call.dialect.is_guarded and (self._hedge_after is None or winner is None):
            lesson = self._lesson(attempt)
            is_late = lesson.broken_off(self._loop.time())
            self._delivery.upstream_hung |= is_late and winner is None
            is_probe = self._is_probe and attempt is self._leader and not is_late
            is_scouted = lesson.was_hedged and (is_probe or not lesson.lateness.has_scout)
            # A route that has just answered needs its last slot more than it needs a scout.
            if winner and is_scouted and not (lane.is_full and winner.leg.lane is lane):
                size = call.kept_bytes
                Scout(lesson, self._delivery.resources, request_bytes=size)
                return
        attempt.close()

    def _lesson(self, attempt: Attempt) -> Lesson:
        call = self._call
        assert attempt.sent_at is not None
        return Lesson(
            attempt, lateness_of(call, attempt), attempt.sent_at, call.client_timeout, attempt in self._hedged
        )
