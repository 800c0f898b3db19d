import argparse
import asyncio
import os
import sys
from collections.abc import Iterable

from pydantic import BaseModel

from gateway.cli import ENV_FILE, flags_of
from gateway.config.load import load_config
from gateway.config.routes import RouteTable
from gateway.config.settings import DEFAULT_ROUTE, ProcessSettings, RouteSettings, show_setting
from gateway.config.sources import Given, ignored_variables
from gateway.guards.buffers import BufferPool
from gateway.upstream.transport import PooledTransport


def run(arguments: argparse.Namespace) -> int:
    config = load_config(flags_of(arguments), os.environ, ENV_FILE)
    asyncio.run(_check_transport(config.routes))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    for name, route in config.routes.by_name.items():
        members = [
            f"  member {member.name}: {member.upstream}" for member in config.routes.members(route) if route.pool
        ]
        has_upstream = not route.pool or "upstream" in route.own_settings
        names = [setting for setting in RouteSettings.model_fields if has_upstream or setting != "upstream"]
        print(f"route {name}", *members, *_rows(route, names, config.given[name]), "", sep="\n")
    print("process", *_rows(config.process, ProcessSettings.model_fields, config.given[DEFAULT_ROUTE]), "", sep="\n")
    if ignored := ignored_variables(os.environ, ENV_FILE):
        print("ignored, as they are not settings", *ignored, sep="\n  ", end="\n\n")
    print("The settings are valid.")
    return 0


async def _check_transport(routes: RouteTable) -> None:
    """Making one reads the proxy and certificate variables as `serve` does, and connects to nothing."""
    await PooledTransport(routes, BufferPool()).aclose()


def _rows(settings: BaseModel, names: Iterable[str], given: dict[str, Given]) -> list[str]:
    shown = {name: show_setting(settings, name) for name in names}
    width = max(map(len, shown.values()))
    return [f"  {name.upper():24}{value:{width}}  {given.get(name, 'default')}" for name, value in shown.items()]
