"""A request that ends while its body is still going out leaves no copy of it, no descriptor and no timer."""

import asyncio
import gc
import socket
import ssl
import sys
import tracemalloc
from pathlib import Path

import pytest
import trustme

import gateway as gateway_package
from tests.support.gateway import eventually
from tests.support.upstream import HANG
from tests.support.wire_client import STREAMED, connected, exchange, request

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# One write takes the first, and the second goes in pieces.
SIZES = (400_000, 2_000_000)
CEILINGS = {"as-it-is": {}, "rewritten": {"max_output_tokens": 5}}


def sockets():
    return sum(descriptor.is_socket() for descriptor in Path("/proc/self/fd").iterdir())


def large_blocks():
    """The gateway's. In a process that has run many tests, the interpreter's own tables grow as large."""
    own = tracemalloc.Filter(True, str(Path(gateway_package.__file__).parent / "*"))
    return [trace for trace in tracemalloc.take_snapshot().filter_traces([own]).traces if trace.size > 300_000]


@pytest.fixture(params=SIZES)
def sent(request):
    """From here on, large blocks are traced and no cycle is collected."""
    large = padded(request.param)
    gc.disable()
    tracemalloc.start()
    yield large
    tracemalloc.stop()
    gc.enable()


def padded(size):
    return request({**STREAMED, "padding": "a" * size})


@pytest.fixture
def deaf(stack):
    """Reads nothing. With a real network's segments, the kernel takes little on its behalf."""
    listener = stack.enter_context(socket.socket())
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    listener.setblocking(False)
    return listener


async def assert_all_is_freed(gateway):
    await gateway.log_lines()
    timers = gateway.running.proxy.resources.timers
    await eventually(lambda: not large_blocks())
    await eventually(lambda: not (timers._deferred or timers._running))


@pytest.mark.parametrize("ceiling", CEILINGS)
@pytest.mark.parametrize("ending", ["client leaves", "time is up", "upstream resets", "upstream refuses"])
async def test_a_body_that_is_stuck_on_its_way(start_gateway, deaf, sent, ending, ceiling):
    limit = {"total_timeout": "1s"} if ending == "time is up" else {}
    url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
    gateway = await start_gateway(upstream=url, max_attempts=1, **limit, **CEILINGS[ceiling])
    at_rest, loop = sockets(), asyncio.get_running_loop()
    async with connected(gateway, sent) as client:
        with (await loop.sock_accept(deaf))[0] as accepted:
            await loop.sock_recv(accepted, 1)
            assert large_blocks()
            if ending == "client leaves":
                client.close()
            elif ending == "upstream resets":
                accepted.close()
            elif ending == "upstream refuses":
                accepted.send(b"HTTP/1.1 413 \r\ncontent-length: 2\r\n\r\n{}")
            if status := {"time is up": 504, "upstream resets": 502, "upstream refuses": 413}.get(ending):
                assert (await client.response()).status == status
            await assert_all_is_freed(gateway)
    await eventually(lambda: sockets() == at_rest)


@pytest.mark.parametrize("ceiling", CEILINGS)
@pytest.mark.parametrize("fault", ["closed port", "bad certificate"])
async def test_a_body_that_reaches_no_upstream(start_upstream, start_gateway, dead_url, sent, fault, ceiling):
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    url = dead_url if fault == "closed port" else (await start_upstream([HANG], tls=tls)).url
    gateway = await start_gateway(upstream=url, **CEILINGS[ceiling])
    assert (await exchange(gateway, sent)).code == "upstream_unreachable"
    await assert_all_is_freed(gateway)
