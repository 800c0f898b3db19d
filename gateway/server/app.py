"""Sends each request to the proxy or to the operations endpoints."""

from collections.abc import Awaitable

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.server.operations import operations_app
from gateway.server.proxy import OPERATIONS_PATHS, Proxy


def create_app(proxy: Proxy, *, admin_port: int | None = None) -> ASGIApp:
    operations = operations_app(proxy)
    guarded: ASGIApp = proxy
    if origins := proxy.config.process.allowed_origins:
        guarded = CORSMiddleware(
            proxy,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
            allow_private_network=True,
        )

    # The proxy stands beside FastAPI, not inside it: its middleware would wrap every write.
    def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        is_own = scope["server"][1] == admin_port if admin_port else scope["path"] in OPERATIONS_PATHS
        return (operations if is_own else guarded)(scope, receive, send)

    return app
