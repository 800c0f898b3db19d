"""More events than one core can relay. Run with `pytest -m optin -s tests/optin/test_saturation_under_load.py`."""

import asyncio
import collections
import os
import socket
import sys
import time
import urllib.request
from pathlib import Path

import pytest

from gateway.server.listener import Listener
from gateway.server.sockets import raise_open_file_limit
from tests.support.gateway import eventually, gateway_process
from tests.support.upstream import DONE, END, chat_chunk, chunk, head
from tests.support.wire_client import connected, request

pytestmark = [pytest.mark.optin, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

EVENTS_PER_SECOND = 40
EVENTS = [chat_chunk(f" {number}") for number in range(12 * EVENTS_PER_SECOND)]
FIRST, LAST = chat_chunk("Hi"), chat_chunk("!", "stop") + DONE


class Provider(asyncio.Protocol):
    """Costs less for each event than the gateway does, which a scripted upstream would not."""

    def __init__(self, streams, wanted):
        self._streams, self._wanted = streams, wanted

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        if data.endswith(b"}"):
            self._transport.write(head() + chunk(FIRST))
            if len(self._streams) < self._wanted:
                self._streams.append(self._transport)
            else:
                self._transport.write(chunk(LAST) + END)


async def generate(streams, is_over):
    """Returns what each stream was sent."""
    started, sent = time.monotonic(), FIRST
    for number, event in enumerate(EVENTS):
        if is_over.is_set():
            break
        sent, framed = sent + event, chunk(event)
        for transport in streams:
            transport.write(framed)
        await asyncio.sleep(max(0, started + number / EVENTS_PER_SECOND - time.monotonic()))
    for transport in streams:
        transport.write(chunk(LAST) + END)
    return sent + LAST


def cpu_seconds(gateway):
    user, system = Path(f"/proc/{gateway.process.pid}/stat").read_text().split()[13:15]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def probe(gateway):
    """Its seconds by the clock, and by the gateway's CPU, which a busy machine does not stretch."""
    before, cpu_before = time.monotonic(), cpu_seconds(gateway)
    with urllib.request.urlopen(f"{gateway.url}/healthz", timeout=30):
        return time.monotonic() - before, cpu_seconds(gateway) - cpu_before


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("count", "must_refuse"), [(1200, False), (4000, True)])
async def test_probes_are_answered_and_streams_finish(stack, count, must_refuse):
    raise_open_file_limit()
    streams = []
    listening = socket.create_server(("127.0.0.1", 0), backlog=4096)
    stack.callback(Listener(listening, lambda: Provider(streams, count), lambda: sys.maxsize, pytest.fail).close)
    url = f"http://127.0.0.1:{listening.getsockname()[1]}"
    gateway = await stack.enter_async_context(gateway_process(upstream=url))
    clients = []
    for _ in range(count):
        clients.append(await stack.enter_async_context(connected(gateway, request())))
        await clients[-1].first_bytes()
    is_over, cpu_before = asyncio.Event(), cpu_seconds(gateway)
    generating = asyncio.create_task(generate(streams, is_over))
    await eventually(lambda: cpu_seconds(gateway) - cpu_before > 4 or generating.done(), 120)
    newcomers = await asyncio.gather(*(stack.enter_async_context(connected(gateway, request())) for _ in range(200)))
    seconds, cpu = await asyncio.to_thread(probe, gateway)
    is_over.set()
    statuses = collections.Counter([(await client.response()).status for client in newcomers])
    print(f"\n{count} streams: a probe took {seconds:.2f} s ({cpu:.2f} of CPU), and newcomers got {dict(statuses)}")
    sent = await generating
    for client in clients:
        assert (await client.response()).body == sent
    # The manifests give a probe 5 s.
    assert cpu < 2.5
    assert statuses.keys() <= {200, 503} and (statuses[503] or not must_refuse)
