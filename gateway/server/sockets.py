"""Listening sockets, for the gateway and the simulator alike."""

import contextlib
import os
import resource
import socket

from gateway.config import values
from gateway.config.settings import SettingsError
from gateway.config.values import Address

BACKLOG = 4096


def parse_listen_flag(text: str) -> Address:
    try:
        return values.address(text.strip())
    except ValueError as error:
        raise SettingsError(f"--listen: {error}") from None


def listen(address: Address, named_by: str) -> socket.socket:
    is_ipv6 = ":" in address.host
    try:
        return socket.create_server(
            (address.host, address.port),
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            dualstack_ipv6=address.host == "::",
            backlog=BACKLOG,
        )
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "unknown host"
        raise SettingsError(f"{named_by}: cannot listen on {address}: {cause}; choose another address") from None


def raise_open_file_limit() -> None:
    """Each stream takes two descriptors, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, and then refuses more than 10,240.
    for wanted in (hard, 10_240):
        with contextlib.suppress(OSError, ValueError):
            return resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return None
