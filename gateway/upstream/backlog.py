"""Limits or counts what piles up in the kernel for a stalled connection. A container is charged for it."""

import asyncio
import contextlib
import fcntl
import socket
import sys
import termios

from gateway.guards.buffers import Buffer, BufferPool

_MEASURING_SECONDS = 0.1
# The kernel widens a socket's receive queue to about this, which a large answer from afar needs to come at full speed.
_WIDE_BYTES = 4 * 2**20
_MOST_WIDE = 256
# Linux doubles it. A stream of tokens needs far less.
_NARROW_BYTES = 128 * 1024
# A client's receive queue, as a share of MAX_BUFFERED_BYTES and within these bounds.
_UNREAD_SHARE = 1 / 1024
_LEAST_UNREAD_BYTES, _MOST_UNREAD_BYTES = 128 * 1024, 1024 * 1024
# Some builds of Python lack the name. The number is Linux's.
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)


def limit_unsent(sending: socket.socket, most_bytes: int) -> None:
    """Left alone, the kernel queues megabytes for a peer that has stopped reading. Bytes in flight do not count."""
    with contextlib.suppress(OSError):
        sending.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, most_bytes)


def limit_unread(listening: socket.socket, max_buffered_bytes: float) -> None:
    """Left alone, the kernel takes megabytes of each body that has to wait. Linux doubles the size that it is given.

    It is fixed from the start, as narrowing a queue later would drop packets that are on their way.
    """
    size = min(max(max_buffered_bytes * _UNREAD_SHARE, _LEAST_UNREAD_BYTES), _MOST_UNREAD_BYTES)
    listening.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, int(size))


class Backlog:
    """What has arrived for connections that are not being read."""

    def __init__(self, buffers: BufferPool) -> None:
        self._buffers = buffers
        self._paused: dict[asyncio.Transport, Buffer] = {}
        self._is_measuring = False
        self._wide: list[socket.socket] = []

    def allot_queue(self, new: socket.socket) -> None:
        """Counting only turns later requests away, so no more queues may widen than the limit has room for.

        Narrowing one later would drop packets that are on their way.
        """
        self._wide = [each for each in self._wide if each.fileno() >= 0]
        if len(self._wide) < min(self._buffers.limit_bytes / _WIDE_BYTES, _MOST_WIDE):
            self._wide.append(new)
        else:
            new.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _NARROW_BYTES)

    def add(self, paused: asyncio.Transport) -> None:
        self._paused.setdefault(paused, Buffer(self._buffers))
        if not self._is_measuring:
            self._measure()

    def remove(self, transport: asyncio.Transport) -> None:
        if charge := self._paused.pop(transport, None):
            charge.note_queued(0)

    def _measure(self) -> None:
        for transport, charge in self._paused.items():
            if not transport.is_closing():
                waiting = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.FIONREAD, bytes(4))
                charge.note_queued(int.from_bytes(waiting, sys.byteorder))
        self._is_measuring = bool(self._paused)
        if self._is_measuring:
            asyncio.get_running_loop().call_later(_MEASURING_SECONDS, self._measure)
