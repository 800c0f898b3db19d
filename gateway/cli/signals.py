"""SIGTERM and Ctrl-C, for the commands that serve until they are stopped."""

import asyncio
import signal


def stop_requested(again: asyncio.Event | None = None) -> asyncio.Event:
    """Set by the first signal. A further Ctrl-C sets *again*; supervisors repeat SIGTERM without meaning it."""
    stop = asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, lambda: (again if again and stop.is_set() else stop).set())
    return stop
