"""More work than the gateway takes, clients that leave, and what is let go of."""

import asyncio
import gc
import os
import sys
import tracemalloc
from pathlib import Path

import pytest

from gateway.server.connection import ClientConnection
from tests.support.gateway import eventually
from tests.support.upstream import CLOSE, DONE, HANG, RESET, chat_chunk, json_reply, reply
from tests.support.wire_client import STREAMED, WHOLE, connected, exchange, request

OPENING = chat_chunk({"role": "assistant", "content": ""})
FIRST, REST = chat_chunk("Hi"), chat_chunk("!", "stop") + DONE


def padded(size):
    return request({**STREAMED, "padding": "a" * size})


def assert_overloaded(response, variable):
    assert (response.status, response.code, response.headers["retry-after"]) == (503, "overloaded", "1")
    assert variable.encode() in response.body


async def test_past_max_in_flight_requests_are_refused_while_streams_and_probes_go_on(start_upstream, start_gateway):
    go_on = asyncio.Event()
    upstream = await start_upstream(reply(FIRST, go_on, REST))
    gateway = await start_gateway(upstream=upstream.url, max_in_flight=2)
    async with connected(gateway, request()) as one, connected(gateway, request()) as other:
        await eventually(lambda: len(upstream.requests) == 2)
        assert_overloaded(await exchange(gateway, request()), "GATEWAY_MAX_IN_FLIGHT")
        assert (await exchange(gateway, request(b"", method="GET", path="/readyz"))).status == 200
        go_on.set()
        assert (await one.response()).body == (await other.response()).body == FIRST + REST
    assert (await exchange(gateway, request())).body == FIRST + REST


@pytest.mark.parametrize("late", [padded(200_000), request(bytes(200_000), path="/v1/files")], ids=["chat", "upload"])
async def test_past_max_buffered_bytes_requests_are_refused_while_streams_go_on(start_upstream, start_gateway, late):
    go_on, answer = asyncio.Event(), asyncio.Event()
    large = chat_chunk("".join(map(str, range(42_000))))
    upstream = await start_upstream(
        reply(FIRST, go_on, large[:-9], 0.01, large[-9:], REST), [answer, *reply(FIRST, REST)]
    )
    gateway = await start_gateway(upstream=upstream.url, max_buffered_bytes=1_000_000)
    # The running stream's own body no longer counts.
    async with connected(gateway, padded(900_000)) as running:
        await running.first_bytes()
        async with connected(gateway, padded(900_000)) as waiting:
            await eventually(lambda: len(upstream.requests) == 2)
            assert_overloaded(await exchange(gateway, late), "GATEWAY_MAX_BUFFERED_BYTES")
            go_on.set()
            assert (await running.response()).body == FIRST + large + REST
            answer.set()
            await waiting.response()
    assert (await exchange(gateway, late)).status == 200


@pytest.mark.parametrize(
    ("failures", "settings"),
    [
        ([], {}),
        ([], {"max_output_tokens": 10}),
        ([json_reply({}, status=503)], {}),
        ([[CLOSE]], {}),
        ([[RESET]], {}),
        ([reply(OPENING, then=CLOSE)], {}),
        ([[HANG]], {"hedge_after": "0.3s"}),
        ([[HANG]], {"first_content_timeout": "0.5s", "max_attempts": 9}),
    ],
    ids=["as-it-is", "rewritten", "status", "dropped", "reset", "cut", "hedged", "timed-out"],
)
async def test_a_body_leaves_memory_once_it_cannot_be_sent_again(
    stack, start_upstream, start_gateway, failures, settings
):
    upstream = await start_upstream(*failures, reply(FIRST, then=HANG))
    gateway = await start_gateway(upstream=upstream.url, **settings)
    sent = padded(2**22)
    # A serving gateway seldom runs the collector, so a reference cycle would be as bad as a reference.
    gc.disable()
    stack.callback(gc.enable)
    tracemalloc.start()
    stack.callback(tracemalloc.stop)
    async with connected(gateway, sent) as client:
        await client.first_bytes()
        for received in upstream.requests:
            received.body = None
        assert client.responses[0].body == FIRST
        assert tracemalloc.get_traced_memory()[0] < 2**21


@pytest.mark.parametrize("second_field", [0, 900_000])
async def test_a_rewritten_body_is_charged_for_what_had_to_be_copied(start_upstream, start_gateway, second_field):
    upstream = await start_upstream([HANG])
    gateway = await start_gateway(upstream=upstream.url, max_output_tokens=5)
    async with connected(gateway, request({**STREAMED, "largest": "a" * 10**6, "second": "b" * second_field})):
        await eventually(lambda: upstream.requests)
        assert gateway.running.proxy.buffers.used_bytes == pytest.approx(10**6 + 2 * second_field, abs=1000)


async def test_a_rewritten_body_has_no_second_copy_while_its_answer_is_awaited(stack, start_upstream, start_gateway):
    upstream = await start_upstream([HANG])
    gateway = await start_gateway(upstream=upstream.url, max_output_tokens=10)
    sent = padded(2**22)
    tracemalloc.start()
    stack.callback(tracemalloc.stop)
    async with connected(gateway, sent):
        await eventually(lambda: upstream.requests)
        upstream.requests[0].body = None
        assert tracemalloc.get_traced_memory()[0] < 1.5 * len(sent)


def queued_from(port):
    """What the kernel has received from *port*, and nobody has read."""
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines()[1:])
    return sum(int(row[4].partition(":")[2], 16) for row in rows if row[2].endswith(f":{port:04X}"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("then", ["reads", "leaves"])
async def test_a_client_that_stops_reading_a_burst_costs_one_read_and_the_kernels_queue(
    start_upstream, start_gateway, then
):
    upstream = await start_upstream(reply(b"".join(chat_chunk(f" {number}") for number in range(30_000)) + REST))
    gateway = await start_gateway(upstream=upstream.url)
    buffers, port = gateway.running.proxy.buffers, int(upstream.url.rpartition(":")[2])
    async with connected(gateway, request()) as client:
        await client.first_bytes()
        await asyncio.sleep(0.3)
        await eventually(lambda: (queued := queued_from(port)) and 0 < buffers.used_bytes - queued < 400_000)
        if then == "reads":
            assert (await client.response()).body.endswith(REST)
    await eventually(lambda: buffers.used_bytes == 0)


async def test_stalled_readers_turn_newcomers_away_and_cut_no_running_answer(stack, start_upstream, start_gateway):
    image = chat_chunk(f"![](data:image/png;base64,{'A' * 600_000})", "stop") + DONE
    burst = b"".join(chat_chunk(f" {number}") for number in range(30_000))
    upstream = await start_upstream(reply(FIRST, is_full := asyncio.Event(), image), reply(burst, then=HANG))
    gateway = await start_gateway(upstream=upstream.url, max_buffered_bytes="12MiB")
    running = await stack.enter_async_context(connected(gateway, request()))
    await running.first_bytes()
    for _ in range(60):
        await (stalled := await stack.enter_async_context(connected(gateway, request()))).first_bytes()
        if stalled.responses[0].status == 503:
            break
        await asyncio.sleep(0.05)
    is_full.set()
    assert (stalled.responses[0].status, (await running.response()).body == FIRST + image) == (503, True)


@pytest.mark.parametrize("newcomer", [padded(100_000), request(bytes(100_000), path="/v1/files")], ids=["chat", "file"])
async def test_new_work_that_fills_the_buffers_cuts_no_running_answer(stack, start_upstream, start_gateway, newcomer):
    image = chat_chunk(f"![](data:image/png;base64,{'A' * 900_000})", "stop") + DONE
    is_full = asyncio.Event()
    upstream = await start_upstream(reply(FIRST, is_full, image[:-99], 0.05, image[-99:]), [HANG])
    gateway = await start_gateway(upstream=upstream.url, max_buffered_bytes=4_000_000)
    running = await stack.enter_async_context(connected(gateway, request()))
    await running.first_bytes()
    for _ in range(39):
        await stack.enter_async_context(connected(gateway, newcomer))
    await eventually(lambda: len(upstream.requests) == 40)
    assert_overloaded(await exchange(gateway, padded(100_000)), "GATEWAY_MAX_BUFFERED_BYTES")
    is_full.set()
    assert (await running.response()).body == FIRST + image


async def test_uploads_that_have_gone_leave_room_for_more(stack, start_upstream, start_gateway):
    upstream = await start_upstream([HANG])
    gateway = await start_gateway(upstream=upstream.url, max_buffered_bytes="4MiB")
    for count in range(1, 9):
        await stack.enter_async_context(connected(gateway, request(bytes(2**21), path="/v1/audio/transcriptions")))
        await eventually(lambda count=count: len(upstream.requests) == count)
    assert gateway.running.proxy.buffers.used_bytes < 3 * 2**20


async def test_a_closed_connection_is_freed_without_the_collector(stack, start_upstream, start_gateway):
    gateway = await start_gateway(upstream=(await start_upstream(reply(FIRST, REST))).url)
    gc.disable()
    stack.callback(gc.enable)
    for sent in (request(), request() * 3, request(bytes(300_000), path="/v1/files")[:-1], b"not HTTP\r\n"):
        async with connected(gateway, sent):
            await asyncio.sleep(0.02)
    port = gateway.running.address.port
    await eventually(
        lambda: port not in [each.server[1] for each in gc.get_objects() if type(each) is ClientConnection]
    )


@pytest.mark.parametrize(
    ("document", "script"),
    [
        (STREAMED, [HANG]),
        (STREAMED, reply(OPENING, then=HANG)),
        (STREAMED, reply(OPENING, FIRST, then=HANG)),
        (STREAMED, json_reply({}, status=503, headers={"connection": "close"})),
        (WHOLE, [HANG]),
        (WHOLE, reply(b'{"choices":', content_type="application/json", then=HANG)),
    ],
    ids=["before-headers", "held-opening", "content", "backoff", "whole", "half-of-whole"],
)
async def test_a_client_that_leaves_takes_its_upstream_along(start_upstream, start_gateway, document, script):
    upstream = await start_upstream(script)
    gateway = await start_gateway(upstream=upstream.url, backoff="10s")
    async with connected(gateway, request(document)):
        await eventually(lambda: upstream.requests)
        await asyncio.sleep(0.02)
    [line] = await gateway.log_lines()
    await eventually(lambda: upstream.open_connections == 0)
    assert (line["ended_by"], len(line["attempts"]), len(upstream.requests)) == ("client", 1, 1)


@pytest.mark.parametrize("settings", [{}, {"hedge_after": "2ms", "heartbeat_interval": "3ms"}], ids=["plain", "hedged"])
async def test_timeouts_and_disconnects_that_land_together_leak_nothing(start_upstream, start_gateway, settings):
    scripts = {"silent": [HANG], "opening": reply(OPENING, then=HANG), "content": reply(FIRST, then=HANG)}
    upstream = await start_upstream(lambda received: scripts[received.json["model"]])
    gateway = await start_gateway(
        upstream=upstream.url,
        idle_timeout="4ms",
        total_timeout="12ms",
        max_concurrency=8,
        retry_budget="off",
        **settings,
    )
    slots = gateway.running.proxy.snapshot.lanes["default"].slots

    def in_use():
        return len(os.listdir("/dev/fd")), len(asyncio.all_tasks())

    async def come_and_go(first):
        for number in range(first, 1000, 10):
            async with connected(gateway, request({**STREAMED, "model": list(scripts)[number % 3]})):
                await asyncio.sleep((2 + number % 13) / 1000)

    descriptors, tasks = in_use()
    await asyncio.gather(*map(come_and_go, range(10)))
    lines = await gateway.log_lines(1000)
    assert {"client", "idle_timeout", "total_timeout"} >= {line["ended_by"] for line in lines} > {"client"}
    await eventually(lambda: in_use()[0] <= descriptors and in_use()[1] <= tasks)
    async with asyncio.timeout(10):
        for _ in range(8):
            await slots.acquire()
    assert slots.locked()
    assert not gateway.running.proxy.running
