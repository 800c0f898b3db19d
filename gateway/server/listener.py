"""Accepts connections. The event loop would take one in each turn, and close unanswered what it has no room for."""

import asyncio
import errno
import socket
from collections.abc import Callable

from gateway.server.sockets import BACKLOG
from gateway.upstream.backlog import limit_unsent

# A burst is in within a few turns, and no turn keeps running streams waiting for long.
_MOST_PER_TURN = 128
# A connection takes four turns to ask for its second descriptor. A burst that got all of them could only be refused.
_ROOM_PER_ACCEPT = 8
# With no room, probes and refusals still get through.
_FEWEST_PER_TURN = 8
_RETRY_SECONDS = 0.05
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_KERNEL_UNSENT_BYTES = 64 * 1024


class Listener:
    def __init__(
        self,
        listening: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        spare_descriptors: Callable[[], int],
        on_exhausted: Callable[[], None],
    ) -> None:
        # Connections that are accepted, and that their protocol has yet to hear of.
        self.arriving: set[asyncio.Task[object]] = set()
        self._socket = listening
        self._protocol = protocol
        self._spare_descriptors = spare_descriptors
        self._on_exhausted = on_exhausted
        self._loop = asyncio.get_running_loop()
        listening.setblocking(False)
        limit_unsent(listening, _KERNEL_UNSENT_BYTES)
        self._watch()

    def close(self) -> None:
        """Closing would reset the connections that wait in the kernel, so those are taken first."""
        if self._is_open():
            self._accept(BACKLOG)
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()

    def _is_open(self) -> bool:
        return self._socket.fileno() >= 0

    def _watch(self) -> None:
        if self._is_open():
            self._loop.add_reader(self._socket.fileno(), self._accept_some)

    def _accept_some(self) -> None:
        room = self._spare_descriptors() - len(self.arriving)
        self._accept(min(max(room // _ROOM_PER_ACCEPT, _FEWEST_PER_TURN), _MOST_PER_TURN))

    def _accept(self, most: int) -> None:
        for _ in range(most):
            try:
                accepted, _ = self._socket.accept()
            except OSError as error:
                if error.errno in _OUT_OF_RESOURCES:
                    self._on_exhausted()
                    self._loop.remove_reader(self._socket.fileno())
                    self._loop.call_later(_RETRY_SECONDS, self._watch)
                return
            task = self._loop.create_task(self._loop.connect_accepted_socket(self._protocol, accepted))
            task.add_done_callback(self.arriving.discard)
            self.arriving.add(task)
