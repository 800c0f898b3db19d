"""A beaten attempt that runs on without its client, to show whether its upstream was slow or dead."""

from msgspec.structs import replace

from gateway.config.values import OFF
from gateway.model.codes import HUNG
from gateway.relay.attempt import Attempt
from gateway.relay.lesson import Lesson
from gateway.relay.phases import SENT
from gateway.relay.resources import Resources


class Scout:
    def __init__(self, lesson: Lesson, resources: Resources, *, request_bytes: int) -> None:
        """One of each kind may take as long as its clocks allow. Any other is a probe, and ends once it is late."""
        attempt, lateness = lesson.attempt, lesson.lateness
        self.slots = attempt.leg.lane.slots
        self._lesson = lesson
        self._resources = resources
        self._is_patient = not lateness.has_scout
        lateness.has_scout = True
        # The request's record is about to be reported, and must not change after that.
        attempt.write_entry()
        attempt.owner, attempt.entry = self, replace(attempt.entry)
        if attempt.hold.until != "last_byte":
            attempt.hold.until = "content"
        if attempt.phase is SENT:
            attempt.buffer.resize(attempt.buffer.size + request_bytes)
        resources.scouts.add(self)
        resources.timers.set(self, OFF if self._is_patient else lesson.sent_at + lateness.delay())

    def attempt_held_back(self, attempt: Attempt) -> None:
        pass

    def attempt_decided(self, attempt: Attempt) -> None:
        lesson = self._lesson
        if attempt.content_at is not None:
            # If later ones have been answered since, this attempt was stuck, and the model is not slow.
            lesson.answered(attempt.content_at, hedge_was_needless=lesson.lateness.latest_sent_at <= lesson.sent_at)
        elif not lesson.is_hang:  # Else it has been counted.
            attempt.leg.lane.breaker.record(attempt.failure, self._resources.timers.loop.time())
        self.close()

    def look_at_clocks(self, now: float) -> None:
        self._lesson.attempt.leg.lane.breaker.record(HUNG, now)
        self.close()

    def close(self) -> None:
        if self._is_patient:
            self._lesson.lateness.has_scout = False
        self._resources.scouts.discard(self)
        self._resources.timers.cancel(self)
        self._lesson.attempt.close()
