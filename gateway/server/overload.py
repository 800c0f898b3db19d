"""Notices when the process has no CPU or no descriptors left for new work."""

import asyncio
import contextlib
import math
import os
import resource
import sys
import time
from collections.abc import Callable

_SAMPLE_SECONDS = 0.25
# Every stream waits a turn of the event loop for each event, and from here on its reader sees it stutter.
_SLOW_TURN_SECONDS = 0.1
# A burst of requests is over sooner.
_SUSTAINED_SECONDS = 2.0
# Fewer can fill a core only with bursts, and refusing their neighbours would not shorten those.
_CROWD = 256
_WARNING_INTERVAL_SECONDS = 10
# Longer than it takes to find a connection idle.
_THRIFT_SECONDS = 10
# Kept open, to be given up for probes and refusals when there are no others.
_RESERVED_DESCRIPTORS = 16
# The reserve, the process's own files, name lookups and some hedges.
_OTHER_DESCRIPTORS = 64
_SATURATED = "the gateway's process is using all the CPU it can; run more replicas"


class Overload:
    def __init__(self, warn: Callable[[str], object], free_descriptors: Callable[[], None]) -> None:
        self._short_until = -math.inf
        self._is_saturated = False
        self._warn = warn
        self._free_descriptors = free_descriptors
        self._warned_at = -math.inf
        self._reserve: list[int] = []
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._sockets_limit = sys.maxsize if limit == resource.RLIM_INFINITY else limit - _OTHER_DESCRIPTORS
        self._no_descriptors = f"the gateway is near its limit of {limit} open files; raise it with `ulimit -n`"
        self._fill_reserve()

    def lacks_descriptors(self) -> bool:
        """Whether they ran short lately, so that none should be spent on an idle connection."""
        return time.monotonic() < self._short_until

    def spare_descriptors(self, connections: int, running: int) -> int:
        """Each *running* request needs a socket to its upstream."""
        return self._sockets_limit - connections - running

    def reason(self, connections: int, running: int) -> str | None:
        """Why a new request is to be refused, if it is."""
        if self.spare_descriptors(connections, running) <= 0 or not self._reserve:
            self._note_shortage()
            return self._no_descriptors
        if self._is_saturated and running >= _CROWD:
            self._warn_at_intervals(_SATURATED)
            return _SATURATED
        return None

    def run_out_of_descriptors(self) -> None:
        self.release_reserve()
        self._free_descriptors()
        self._note_shortage()

    def release_reserve(self) -> None:
        while self._reserve:
            os.close(self._reserve.pop())

    async def watch(self) -> None:
        """Time is the thread's CPU time here, so that a pause of the process is not taken for load."""
        slow_since = math.inf
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS)
            if not self._reserve:
                self._fill_reserve()
            before = time.thread_time()
            await asyncio.sleep(0)
            now = time.thread_time()
            slow_since = min(slow_since, now) if now - before >= _SLOW_TURN_SECONDS else math.inf
            self._is_saturated = now - slow_since >= _SUSTAINED_SECONDS

    def _fill_reserve(self) -> None:
        with contextlib.suppress(OSError):
            while len(self._reserve) < _RESERVED_DESCRIPTORS:
                self._reserve.append(os.open(os.devnull, os.O_RDONLY))
        if len(self._reserve) < _RESERVED_DESCRIPTORS:
            self.run_out_of_descriptors()

    def _note_shortage(self) -> None:
        self._short_until = time.monotonic() + _THRIFT_SECONDS
        self._warn_at_intervals(self._no_descriptors)

    def _warn_at_intervals(self, reason: str) -> None:
        if (now := time.monotonic()) - self._warned_at >= _WARNING_INTERVAL_SECONDS:
            self._warned_at = now
            self._warn(reason)
