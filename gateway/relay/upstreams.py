"""What all requests share: the transport, the buffer pool, and each route's health and slots."""

import asyncio

import httpx

from gateway.config.load import Config
from gateway.config.routes import Route
from gateway.config.values import OFF
from gateway.guards.buffers import BufferPool
from gateway.guards.failover import RouteHealth


class Upstreams:
    def __init__(self, config: Config, transport: httpx.AsyncBaseTransport) -> None:
        routes = config.routes.by_name
        self.transport = transport
        self.buffers = BufferPool(
            limit_bytes=config.process.max_buffered_bytes, buffer_limit_bytes=config.process.max_body_bytes
        )
        self.health = {name: RouteHealth(route) for name, route in routes.items()}
        self.slots = {
            name: asyncio.Semaphore(int(route.max_concurrency))
            for name, route in routes.items()
            if route.max_concurrency != OFF
        }
        # Each route, followed by its fallbacks.
        self.chains: dict[str, list[Route]] = {
            name: [route, *(routes[fallback] for fallback in route.fallbacks)] for name, route in routes.items()
        }

    def is_full(self, route: Route) -> bool:
        """Whether a request on *route* would have to wait its turn."""
        return route.name in self.slots and self.slots[route.name].locked()
