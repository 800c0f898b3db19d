"""Keeps a flood of events from starving timers and tasks, and with them probes and new requests.

libuv polls up to 48 times in a row while each poll finds 1,024 sockets ready, which makes a turn of the event loop
last seconds. Sockets that sit out the rest of the turn bring it to an end.
"""

import asyncio
from typing import Protocol

_READS_PER_POLL = 1024


class Reading(Protocol):
    def sit_out(self, sits_out: bool) -> None: ...


class ReadQuota:
    def __init__(self) -> None:
        self._reads = 0
        self._sitting_out: list[Reading] = []

    def note_read(self, connection: Reading) -> None:
        self._reads += 1
        if self._reads == _READS_PER_POLL:
            asyncio.get_running_loop().call_soon(self._begin_turn)
        elif self._reads > 2 * _READS_PER_POLL:
            connection.sit_out(True)
            self._sitting_out.append(connection)

    def _begin_turn(self) -> None:
        self._reads = 0
        while self._sitting_out:
            self._sitting_out.pop().sit_out(False)
