"""The life of the process: listening, serving and draining."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass

from gateway.config.addresses import Address
from gateway.config.load import Config
from gateway.guards.buffers import BufferPool
from gateway.server.app import App
from gateway.server.client_timeouts import ClientTimeouts
from gateway.server.connection import ServerContext
from gateway.server.connections import Connections
from gateway.server.overload import Overload
from gateway.server.proxy import Proxy
from gateway.server.reload import Reloader
from gateway.server.sockets import listen
from gateway.telemetry.hub import Telemetry
from gateway.upstream.backlog import limit_unread
from gateway.upstream.transport import PooledTransport

# After their `shutting_down`, clients get this long to take it.
_FAREWELL_SECONDS = 1.0
# Whoever connected before the listener closed gets this long to send a request, and is served.
_ARRIVAL_SECONDS = 1.0
_POLL_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class RunningGateway:
    proxy: Proxy
    reloader: Reloader
    address: Address
    admin_address: Address
    # Cuts the draining short.
    hurry: asyncio.Event


@contextlib.asynccontextmanager
async def running_gateway(
    config: Config, environment: Mapping[str, str], *, log_descriptor: int, timeouts: ClientTimeouts | None = None
) -> AsyncIterator[RunningGateway]:
    """Serves while the block runs, and drains on leaving it."""
    process, timeouts = config.process, timeouts or ClientTimeouts()
    async with contextlib.AsyncExitStack() as stack:
        sockets = [stack.enter_context(listen(process.listen, "GATEWAY_LISTEN"))]
        limit_unread(sockets[0], process.max_buffered_bytes)
        if process.admin_listen:
            sockets.append(stack.enter_context(listen(process.admin_listen, "GATEWAY_ADMIN_LISTEN")))
        addresses = [Address(*listener.getsockname()[:2]) for listener in sockets]
        telemetry = Telemetry(config, environment, log_descriptor)
        stack.callback(telemetry.close)
        buffers = BufferPool()
        transport = await stack.enter_async_context(PooledTransport(config.routes, buffers))
        proxy = Proxy(config, transport, buffers, telemetry)
        overload = Overload(
            lambda reason: telemetry.log.logger.warning("overloaded", reason=reason), transport.close_idle
        )
        stack.callback(overload.release_reserve)
        stack.callback(asyncio.create_task(overload.watch()).cancel)
        app = App(proxy, overload, admin_port=addresses[1].port if process.admin_listen else None)
        # uvicorn's own Server would answer SIGTERM by cutting streams unannounced.
        connections = Connections(ServerContext(app.answer, app.operations, buffers, overload), sockets, timeouts)
        stack.callback(asyncio.create_task(connections.sweep()).cancel)
        reloader = Reloader(proxy, transport)
        stack.callback(asyncio.create_task(reloader.follow_secret_files()).cancel)
        gateway = RunningGateway(proxy, reloader, addresses[0], addresses[-1], asyncio.Event())
        try:
            yield gateway
        finally:
            await _drain(gateway, connections)


async def _drain(gateway: RunningGateway, connections: Connections) -> None:
    proxy, process = gateway.proxy, gateway.proxy.config.process

    def is_quiet() -> bool:
        return not proxy.running and not connections.have_unsent_bytes()

    proxy.is_ready = False
    connections.stop_keeping_alive()
    await _wait_until(gateway.hurry.is_set, process.drain_delay)
    connections.stop_listening()
    await _wait_until(lambda: not connections.have_requests_on_their_way(), _ARRIVAL_SECONDS)
    # Lets the requests that have just been read begin.
    await asyncio.sleep(0)
    proxy.accepts_requests = False
    connections.close_idle()
    await _wait_until(lambda: gateway.hurry.is_set() or is_quiet(), process.drain_timeout)
    proxy.end_running_requests()
    await _wait_until(is_quiet, _FAREWELL_SECONDS)
    await connections.close()


async def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while loop.time() < deadline and not condition():
        await asyncio.sleep(_POLL_SECONDS)
