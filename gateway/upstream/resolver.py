"""One host's addresses, from one lookup at a time."""

import asyncio
import concurrent.futures
import copy
import math
import socket
import threading
import time

import aiohappyeyeballs

_FRESH_SECONDS = 10.0
# While the name servers are slow or failing, the last addresses serve up to this age. Later they may be a stranger's.
_USABLE_SECONDS = 300.0
_PATIENCE_SECONDS = 1.0

Addresses = list[aiohappyeyeballs.AddrInfoType]
_Lookup = concurrent.futures.Future[OSError | None]


class Resolver:
    def __init__(self, host: bytes, port: int) -> None:
        self._address = (host, port)
        self._lookup: _Lookup | None = None
        self._known: Addresses = []
        self._asked_at = self._found_at = -math.inf

    async def addresses(self) -> Addresses:
        if (age := time.monotonic() - self._found_at) >= _FRESH_SECONDS:
            await self._refresh(may_fail=age < _USABLE_SECONDS)
        addresses = (known := self._known).copy()
        known.append(known.pop(0))  # Connections are spread over them.
        return addresses

    async def _refresh(self, *, may_fail: bool) -> None:
        if self._lookup is None or self._lookup.done():
            self._lookup, self._asked_at = self._start_lookup(), time.monotonic()
        try:
            async with asyncio.timeout(self._asked_at + _PATIENCE_SECONDS - time.monotonic() if may_fail else None):
                error = await asyncio.wrap_future(self._lookup)
        except TimeoutError:
            return
        if error and not (may_fail and _is_passing(error)):
            raise copy.copy(error)  # The one that is kept would keep every waiter's frames.

    def _start_lookup(self) -> _Lookup:
        lookup = _Lookup()
        lookup.set_running_or_notify_cancel()  # One waiter that gives up cannot cancel it for the others.

        def run() -> None:
            error = self._look_up()
            # All the waiters would fail at once, which is worth a second try.
            lookup.set_result(self._look_up() if _is_passing(error) else error)

        # The event loop's own threads are waited for at exit, and a lookup cannot be interrupted.
        threading.Thread(target=run, daemon=True).start()
        return lookup

    def _look_up(self) -> OSError | None:
        try:
            socket.socket().close()  # Without a descriptor to spare, a lookup says that the name is unknown.
            self._known = list(socket.getaddrinfo(*self._address, type=socket.SOCK_STREAM))
        except OSError as error:
            self._found_at = self._found_at if _is_passing(error) else -math.inf
            return copy.copy(error)
        self._found_at = time.monotonic()
        return None


def _is_passing(error: OSError | None) -> bool:
    """Whether the name servers failed, as opposed to saying that the name is unknown."""
    return isinstance(error, socket.gaierror) and error.errno == socket.EAI_AGAIN
