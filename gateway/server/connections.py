"""All client connections: accepting them, dropping those that hang, and closing them at the end."""

import asyncio
import socket
from dataclasses import replace

from gateway.server.client_timeouts import ClientTimeouts
from gateway.server.connection import ClientConnection, ServerContext
from gateway.server.listener import Listener

# Ten thousand in one go would delay events.
_SWEPT_PER_TURN = 500
_LAST_LINES_SECONDS = 0.1


class Connections:
    def __init__(self, context: ServerContext, sockets: list[socket.socket], timeouts: ClientTimeouts) -> None:
        """The first of *sockets* is the proxy's, and a second is the operations endpoints'."""
        self._timeouts = timeouts
        self._context = context
        self._proxy_port = sockets[0].getsockname()[1]
        self._listeners = [
            Listener(
                each,
                lambda: ClientConnection(context),
                self._spare_descriptors,
                context.overload.run_out_of_descriptors,
            )
            for each in sockets
        ]

    def _spare_descriptors(self) -> int:
        return self._context.overload.spare_descriptors(len(self._context.connections), len(self._context.tasks))

    def _open(self) -> list[ClientConnection]:
        return [connection for connection in self._context.connections if isinstance(connection, ClientConnection)]

    def _to_proxy(self) -> list[ClientConnection]:
        return [connection for connection in self._open() if connection.port == self._proxy_port]

    async def sweep(self) -> None:
        loop = asyncio.get_running_loop()
        without_idling = replace(self._timeouts, idle_seconds=0)
        while True:
            await asyncio.sleep(self._timeouts.sweep_seconds)
            timeouts = without_idling if self._context.overload.lacks_descriptors() else self._timeouts
            for position, connection in enumerate(self._open(), 1):
                if connection in self._context.connections:
                    connection.sweep(loop.time(), timeouts)
                if position % _SWEPT_PER_TURN == 0:
                    await asyncio.sleep(0)

    def have_unsent_bytes(self) -> bool:
        return any(connection.transport.get_write_buffer_size() for connection in self._open())

    def stop_keeping_alive(self) -> None:
        """Each further response closes its connection, which sends its client on to another replica."""
        self._context.is_draining = True

    def stop_listening(self) -> None:
        """A refused connection is the one failure on which every load balancer tries its next replica."""
        self._listeners[0].close()

    def have_requests_on_their_way(self) -> bool:
        return bool(self._listeners[0].arriving) or any(connection.expects_head for connection in self._to_proxy())

    def close_idle(self) -> None:
        for connection in self._to_proxy():
            connection.close_if_idle()

    async def close(self) -> None:
        for listener in self._listeners:
            listener.close()
        await asyncio.gather(*(task for each in self._listeners for task in each.arriving), return_exceptions=True)
        for connection in self._open():
            connection.transport.abort()
        # Requests see their connection go, and log their line. The status feed has to be told.
        if tasks := list(self._context.tasks):
            await asyncio.wait(tasks, timeout=_LAST_LINES_SECONDS)
        for task in tasks:
            task.cancel()
