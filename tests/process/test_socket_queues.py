"""A body that its upstream is slow to read waits at the client, and not in the gateway's memory or its sockets."""

import asyncio
import socket
import sys

import pytest

from tests.support.gateway import gateway_process
from tests.support.wire_client import CHAT, STREAMED, connected, request

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MIB = 2**20


@pytest.mark.parametrize("taken", [1, 8 * MIB], ids=["at-once", "after-a-fast-start"])
@pytest.mark.parametrize("path", [CHAT, "/v1/files"])
async def test_little_is_queued_when_the_upstream_stops_reading(stack, path, taken):
    listener, loop = stack.enter_context(socket.create_server(("127.0.0.1", 0))), asyncio.get_running_loop()
    listener.setblocking(False)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    gateway = await stack.enter_async_context(gateway_process(upstream=url))
    client = await stack.enter_async_context(connected(gateway))
    sent = request({**STREAMED, "padding": "a" * 50 * MIB}, path=path)
    stack.callback(asyncio.ensure_future(client.send(sent)).cancel)
    accepted = stack.enter_context((await loop.sock_accept(listener))[0])
    while taken > 0:
        taken -= len(await loop.sock_recv(accepted, 2**18))
    await asyncio.sleep(0.3)
    assert 0 < gateway.queued_in_kernel() < 1.5 * MIB
