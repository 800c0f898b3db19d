"""Sockets, for the gateway and the simulator alike."""

import asyncio
import contextlib
import os
import resource
import select
import socket
import struct

from gateway.config import addresses
from gateway.config.addresses import Address
from gateway.config.settings import SettingsError

BACKLOG = 4096
# Only Linux reports a peer's close behind unread bytes. A reset is reported whatever is asked for.
_PEER_CLOSED = getattr(select, "POLLRDHUP", 0)


def parse_listen_flag(text: str) -> Address:
    try:
        return addresses.address(text.strip())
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


def reset_on_close(transport: asyncio.Transport, resets: bool) -> None:
    if not transport.is_closing():
        linger = struct.pack("ii", resets, 0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)


def has_peer_left(transport: asyncio.Transport) -> bool:
    """The event loop does not watch a socket that is not being read."""
    if transport.is_closing():
        return False
    watch = select.poll()
    watch.register(transport.get_extra_info("socket"), _PEER_CLOSED)
    return bool(watch.poll(0))


def raise_open_file_limit() -> None:
    """Each stream takes two descriptors, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, and then refuses more than 10,240.
    for wanted in (hard, 10_240):
        with contextlib.suppress(OSError, ValueError):
            return resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return None
