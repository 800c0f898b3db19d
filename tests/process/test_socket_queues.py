"""What one side is slow to read waits at the other, and not in the gateway's sockets."""

import asyncio
import socket
import sys

import pytest

from tests.support.gateway import eventually, gateway_process
from tests.support.upstream import reply
from tests.support.wire_client import CHAT, STREAMED, connected, request

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MIB = 2**20


@pytest.mark.parametrize("taken", [1, 8 * MIB], ids=["at-once", "after-a-fast-start"])
@pytest.mark.parametrize("path", [CHAT, "/v1/files"])
async def test_little_is_queued_when_the_upstream_stops_reading(stack, path, taken):
    listener, loop = stack.enter_context(socket.create_server(("127.0.0.1", 0))), asyncio.get_running_loop()
    listener.setblocking(False)
    # Left alone, its kernel would go on taking tens of megabytes, and bytes in flight would be counted as stalled.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    gateway = await stack.enter_async_context(gateway_process(upstream=url, max_buffered_bytes="128MiB"))
    client = await stack.enter_async_context(connected(gateway))
    sent = request({**STREAMED, "padding": "a" * 50 * MIB}, path=path)
    stack.callback(asyncio.ensure_future(client.send(sent)).cancel)
    accepted = stack.enter_context((await loop.sock_accept(listener))[0])
    while taken > 0:
        taken -= len(await loop.sock_recv(accepted, 2**18))
    await asyncio.sleep(0.3)
    assert 0 < gateway.queued_in_kernel() < 1.5 * MIB


async def test_little_is_queued_for_a_crowd_that_stops_reading_its_downloads(stack, start_upstream):
    all_are_in, crowd = asyncio.Event(), 12
    upstream = await start_upstream([all_are_in, *reply(*[bytes(MIB)] * 12, content_type="audio/mpeg")])
    gateway = await stack.enter_async_context(gateway_process(upstream=upstream.url, max_buffered_bytes="4MiB"))
    # One connection may have a wide queue, and this takes it.
    first = await stack.enter_async_context(connected(gateway, sent := request(path="/v1/audio/speech")))
    await eventually(lambda: upstream.requests)
    clients = [await stack.enter_async_context(connected(gateway, sent)) for _ in range(crowd)]
    await eventually(lambda: len(upstream.requests) > crowd)
    all_are_in.set()
    await first.response()
    for client in clients:
        await client.read_until(lambda client=client: client.responses and len(client.responses[0].body) > 4 * MIB)
    await asyncio.sleep(0.3)
    assert 0 < gateway.queued_in_kernel() < crowd * 0.6 * MIB
