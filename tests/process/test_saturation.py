"""A process with no CPU or no descriptors to spare: probes are answered, new work is refused, and streams finish."""

import asyncio
import collections
import resource
import signal
import socket
import time
from types import SimpleNamespace

import pytest

from gateway.guards.buffers import BufferPool
from gateway.server import overload
from gateway.server.sockets import raise_open_file_limit
from gateway.upstream.backlog import Backlog
from gateway.upstream.connection import Connection
from gateway.upstream.read_quota import ReadQuota
from tests.support.gateway import eventually, gateway_process
from tests.support.upstream import DONE, chat_chunk, json_reply, reply
from tests.support.wire_client import connected, exchange, request

FIRST, REST = chat_chunk("Hi"), chat_chunk("!", "stop") + DONE
PROBE = request(b"", method="GET", path="/healthz")


class Hog:
    """Uses this much CPU in each turn of the event loop, as many streams would."""

    def __init__(self, seconds):
        self.turns, self._seconds = 0, seconds
        self._turn()

    def _turn(self):
        self.turns += 1
        until = time.thread_time() + self._seconds
        while time.thread_time() < until:
            pass
        self._next = asyncio.get_running_loop().call_soon(self._turn)

    def stop(self):
        self._next.cancel()


@pytest.fixture(autouse=True)
def _enough_descriptors():
    raise_open_file_limit()


async def answer_with_status(gateway, status):
    async with asyncio.timeout(60):
        while (response := await exchange(gateway, request())).status != status:
            await asyncio.sleep(0.02)
    return response


async def test_a_probe_does_not_wait_a_turn_for_each_connection_ahead_of_it(stack, start_gateway, dead_url):
    gateway = await start_gateway(upstream=dead_url)
    address = gateway.running.address
    for _ in range(200):
        stack.enter_context(socket.create_connection((address.host, address.port)))
    stack.callback((hog := Hog(0)).stop)
    assert (await exchange(gateway, PROBE)).status == 200
    assert hog.turns < 50


async def test_upstreams_that_never_rest_do_not_starve_tasks(stack):
    loop, quota, reads = asyncio.get_running_loop(), ReadQuota(), collections.Counter()
    connections = []

    def answer_at_once(far):
        def feed(data):
            reads[far] += 1
            far.send(data)

        return SimpleNamespace(feed=feed, connection_ended=lambda ending: None)

    for _ in range(1500):
        near, far = socket.socketpair()
        _, connection = await loop.create_connection(lambda: Connection(None, quota, Backlog(BufferPool())), sock=near)
        connection.reader = answer_at_once(stack.enter_context(far))
        stack.callback(connection.close)
        connections.append(connection)
    for connection in connections:
        connection.reader.feed(b"a")
    for _ in range(5):
        before = reads.total()
        await asyncio.sleep(0)
        # Left alone, the loop makes 49,152.
        assert reads.total() - before < 10_000
    assert min(reads.values()) > 3


async def test_lasting_saturation_refuses_new_work_only(stack, start_upstream, start_gateway, monkeypatch):
    monkeypatch.setattr(overload, "_SUSTAINED_SECONDS", 0.1)
    monkeypatch.setattr(overload, "_SLOW_TURN_SECONDS", 0.01)
    monkeypatch.setattr(overload, "_CROWD", 1)
    go_on = asyncio.Event()
    upstream = await start_upstream(reply(FIRST, go_on, REST), reply(FIRST, REST))
    gateway = await start_gateway(upstream=upstream.url)
    async with connected(gateway, request()) as running:
        await running.first_bytes()
        stack.callback((hog := Hog(0.012)).stop)
        refusal = await answer_with_status(gateway, 503)
        assert (refusal.code, refusal.headers["retry-after"], b"CPU" in refusal.body) == ("overloaded", "1", True)
        assert (await exchange(gateway, PROBE)).status == 200
        go_on.set()
        assert (await running.response()).body == FIRST + REST
    # With no crowd, a busy process serves all the same.
    await answer_with_status(gateway, 200)
    hog.stop()
    async with connected(gateway, request()[:-1]):
        await asyncio.sleep(0.02)
        assert (await answer_with_status(gateway, 200)).body == FIRST + REST
    await eventually(lambda: '"event":"overloaded"' in gateway.log.read_text())


async def test_neither_a_burst_nor_a_pause_is_taken_for_saturation(stack, start_upstream):
    upstream = await start_upstream(reply(FIRST, REST))
    gateway = await stack.enter_async_context(gateway_process(upstream=upstream.url))
    clients = []
    for _ in range(2):
        gateway.process.send_signal(signal.SIGSTOP)
        clients += [await stack.enter_async_context(connected(gateway, request())) for _ in range(500)]
        await asyncio.sleep(1.1)
        gateway.process.send_signal(signal.SIGCONT)
        await asyncio.sleep(0.02)
    assert [(await client.response()).status for client in clients] == [200] * 1000
    assert (await exchange(gateway, request())).status == 200


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize(("limit", "streams"), [(200, 110), (1024, 520), (200, 600), (1024, 1500)])
async def test_more_streams_than_descriptors(stack, start_upstream, limit, streams, at_once):
    go_on = asyncio.Event()
    upstream = await start_upstream(reply(FIRST, go_on, REST))
    limits = {resource.RLIMIT_NOFILE: limit}
    gateway = await stack.enter_async_context(gateway_process(upstream=upstream.url, limits=limits))
    if at_once:
        gateway.process.send_signal(signal.SIGSTOP)
    clients = [await stack.enter_async_context(connected(gateway, request())) for _ in range(streams)]
    gateway.process.send_signal(signal.SIGCONT)
    for client in clients:
        await client.first_bytes()
    assert (await exchange(gateway, PROBE)).status == 200
    go_on.set()
    responses = [await client.response() for client in clients]
    served = [response for response in responses if response.body == FIRST + REST]
    # Two descriptors each, less those of the process and of the connections being refused.
    assert len(served) >= (limit - 100) / 2
    assert {(each.status, each.code) for each in responses if each not in served} == {(503, "overloaded")}
    assert "ulimit" in (await eventually(lambda: gateway.lines("overloaded")))[0]["reason"]
    await answer_with_status(gateway, 200)


async def test_idle_connections_that_use_up_the_descriptors_make_way(stack, start_upstream):
    upstream = await start_upstream(reply(FIRST, REST))
    limits = {resource.RLIMIT_NOFILE: 128}
    gateway = await stack.enter_async_context(gateway_process(upstream=upstream.url, limits=limits))
    for _ in range(150):
        await stack.enter_async_context(connected(gateway))
    assert (await exchange(gateway, PROBE)).status == 200
    await answer_with_status(gateway, 200)


async def test_idle_connections_to_a_failing_upstream_make_way_for_its_fallback(stack, start_upstream):
    streams, fails, go_on = 200, asyncio.Event(), asyncio.Event()
    failing = await start_upstream([fails, *json_reply({}, status=503)])
    spare = await start_upstream(reply(FIRST, go_on, REST))
    routes = {"upstream": failing.url, "max_attempts": 1, "fallbacks": "spare", "routes__spare__upstream": spare.url}
    routes |= {"routes__spare__api_key": "none", "hedge_after": "off"}
    gateway = await stack.enter_async_context(gateway_process(limits={resource.RLIMIT_NOFILE: 512}, **routes))
    clients = [await stack.enter_async_context(connected(gateway, request())) for _ in range(streams)]
    await eventually(lambda: len(failing.requests) == streams)
    fails.set()
    for client in clients:
        await client.first_bytes()
    go_on.set()
    assert collections.Counter([(await client.response()).status for client in clients]) == {200: streams}
