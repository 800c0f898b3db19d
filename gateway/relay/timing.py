"""Deadlines that cost nothing per event: events store a time, and one timer looks at it now and then."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

from gateway.config.values import OFF

_Reason = TypeVar("_Reason")
# uvloop's clock and timers count whole milliseconds.
RESOLUTION_SECONDS = 0.001
_LATE_SECONDS = 0.05


def is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


class Alarm(Generic[_Reason]):
    """Calls *check* when it is due, and interrupts a task on its behalf.

    *check* returns the seconds until it wants to be called again.
    """

    __slots__ = ("_check", "_due", "_handle", "_loop", "_reason", "task")

    def __init__(self, loop: asyncio.AbstractEventLoop, check: Callable[[], float]) -> None:
        self._loop = loop
        self._check: Callable[[], float] | None = check
        self._handle: asyncio.TimerHandle | None = None
        self._due = OFF
        self._reason: _Reason | None = None
        self.task = asyncio.current_task(loop)

    def set(self, seconds: float) -> None:
        """Has *check* called within *seconds*. An earlier call that is already due will do."""
        seconds = max(seconds, RESOLUTION_SECONDS)
        if (due := self._loop.time() + seconds) < self._due:
            if self._handle:
                self._handle.cancel()
            self._handle, self._due = self._loop.call_later(seconds, self._ring), due

    def _ring(self, may_be_late: bool = True) -> None:
        if may_be_late and self._loop.time() - self._due > _LATE_SECONDS:
            # The process itself was held up, so what looks like silence may be waiting in a socket.
            self._handle = self._loop.call_later(_LATE_SECONDS, self._ring, False)
        elif self._check:
            self._handle, self._due = None, OFF
            self.set(self._check())

    def interrupt(self, reason: _Reason) -> None:
        if self.task and self._reason is None:
            self._reason = reason
            self.task.cancel()

    def claim(self) -> _Reason:
        """The reason behind a cancellation that is this alarm's alone; any other goes on."""
        reason, self._reason = self._reason, None
        if reason is None or self.task is None or self.task.uncancel() > 0:
            raise asyncio.CancelledError
        return reason

    def stop(self) -> None:
        if self._handle:
            self._handle.cancel()
        # The callback and the task both lead back to the owner, which could then wait for the collector.
        self._check = self._handle = self.task = None
