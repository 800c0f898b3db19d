"""The client's clocks: when it is owed a sign of life, when it will give up, and when its time is over."""

import contextlib
from collections.abc import Callable, Iterator

from gateway.config.values import OFF
from gateway.guards.heartbeat import Heartbeat
from gateway.model.call import Call
from gateway.model.failure import Failure
from gateway.model.limits import Limits
from gateway.relay.attempt import Attempt
from gateway.relay.timing import RESOLUTION_SECONDS, Timers
from gateway.relay.writer import Writer

# The share of the time until a heartbeat that leaves room for one more round trip.
_BEFORE_BEAT = 0.9


class Pulse:
    def __init__(
        self, call: Call, limits: Limits, writer: Writer, timers: Timers, now: float, expire: Callable[[Failure], None]
    ) -> None:
        interval = limits.heartbeat_interval
        if interval is not None and not call.streams:
            interval = OFF
        self.heartbeat = Heartbeat(now, interval, call.client_timeout, call.client_times_from_head)
        self._limits = limits
        self._writer = writer
        self._timers = timers
        # None once it has been stopped.
        self._expire: Callable[[Failure], None] | None = expire
        self._began_at = now
        self._client_timeout = call.client_timeout
        self._ends_at = now + limits.total_timeout
        # The attempt whose bytes were last held back.
        self._mirrored: Attempt | None = None
        self._next_look = min(self._ends_at, now + (interval or OFF))
        timers.set(self, self._next_look)

    def stop(self) -> None:
        self._timers.cancel(self)
        self._expire = None

    def client_gives_up_at(self) -> float:
        """When the client's own timeout ends a wait that an error status would have let it start afresh."""
        return OFF if self._writer.has_started else self._began_at + self._client_timeout

    def status_due_at(self) -> float:
        """When a silent wait has to end, so that what follows it is in time and can still be a status."""
        if self._writer.has_started:
            return self.heartbeat.wrote_at + self._client_timeout / 2
        return self._began_at + min(self._client_timeout / 2, (self.heartbeat.due_at() - self._began_at) * _BEFORE_BEAT)

    def held_back(self, attempt: Attempt) -> None:
        self._mirrored = attempt
        self.heartbeat.held_back(self._timers.loop.time(), longest_silence=max(attempt.clocks.silences))
        self._look_in_time()

    @contextlib.contextmanager
    def in_queue(self, is_waiting: bool) -> Iterator[None]:
        clock, heartbeat = self._timers.loop.time, self.heartbeat
        heartbeat.queued_at = clock() if is_waiting and self._writer.streams else None
        self._look_in_time()
        try:
            yield
            if heartbeat.queued_at is not None and self._writer.has_started:
                self._beat(clock())  # The upstream is to have all of the client's timeout.
        finally:
            heartbeat.queued_at = None

    def _look_in_time(self) -> None:
        if (due := self.heartbeat.due_at()) < self._next_look:
            self._next_look = due
            self._timers.set(self, due)

    def look_at_clocks(self, now: float) -> None:
        if self._expire is None:
            return
        if self._ends_at - now < RESOLUTION_SECONDS:
            self._ends_at = OFF
            self._expire(self._limits.timed_out("total_timeout"))
        elif self.heartbeat.due_at() - now < RESOLUTION_SECONDS:
            self._beat(now)
        self._next_look = min(self._ends_at, self.heartbeat.due_at())
        self._timers.set(self, self._next_look)

    def _beat(self, now: float) -> None:
        self.heartbeat.wrote_at = now
        source, writer = self._mirrored, self._writer
        if writer.client.is_behind or writer.has_terminal or self._expire is None:
            return
        if source and source.is_raw:
            # Nothing can be added to its bytes, and no other attempt's body would fit its head.
            source.stop_holding()
        else:
            is_mirroring = self._limits.heartbeat_interval is None and self.heartbeat.queued_at is None
            writer.beat(source, head_will_do=is_mirroring)
