"""The heaviest legal traffic, against a process with the sidecar's settings and under its memory limit.

The cap is RLIMIT_DATA, which needs no privileges. A container is also charged for its sockets' queues, so those are
added to the peak. Needs Linux. Run with `pytest -m optin -s tests/optin/test_memory.py`.
"""

import asyncio
import collections
import gzip
import json
import random
import resource
import ssl
import sys
import time

import pytest
import trustme

from gateway.config import values
from gateway.server.sockets import raise_open_file_limit
from gateway.upstream.compression import zstd
from tests.support.deployments import DEPLOY, resources_of
from tests.support.events import whole
from tests.support.gateway import eventually, gateway_process
from tests.support.upstream import CLOSE, DONE, HANG, chat_chunk, json_reply, reply, sse
from tests.support.wire_client import CHAT, STREAMED, WHOLE, connected, exchange, request

pytestmark = [pytest.mark.optin, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

MIB = 2**20
[SIDECAR] = resources_of(DEPLOY / "kubernetes" / "sidecar.yaml")["Deployment"]["spec"]["template"]["spec"][
    "initContainers"
]
LIMIT = int(values.size_limit(SIDECAR["resources"]["limits"]["memory"] + "B"))
SETTINGS = {entry["name"]: entry["value"] for entry in SIDECAR["env"] if entry["name"].startswith("GATEWAY_MAX_")}
ANSWER = chat_chunk("Hi", "stop") + DONE
PROBE = request(b"", method="GET", path="/healthz")


@pytest.fixture
def start_sidecar(stack):
    raise_open_file_limit()
    limits = {resource.RLIMIT_DATA: LIMIT}
    return lambda upstream, environment={}, **settings: stack.enter_async_context(
        gateway_process(upstream=upstream, environment=SETTINGS | environment, limits=limits, backoff="1ms", **settings)
    )


async def assert_within_limit(gateway):
    assert (await exchange(gateway, PROBE)).status == 200
    peak, queued = gateway.memory_bytes("VmHWM"), gateway.queued_in_kernel()
    print(f"\npeak {peak // MIB} MiB, now {gateway.memory_bytes() // MIB}, in the kernel {queued // MIB}")
    assert peak + queued < LIMIT
    assert not any(sign in gateway.output.read_text() for sign in ("MemoryError", '"bug":'))


def padded(size, start="", path=CHAT):
    return request({**STREAMED, "messages": [{"role": "user", "content": start + "a" * size}]}, path=path)


@pytest.mark.parametrize("fault", ["closed port", "bad certificate"])
async def test_requests_that_reach_no_upstream_leave_nothing_behind(start_sidecar, start_upstream, dead_url, fault):
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    gateway = await start_sidecar(dead_url if fault == "closed port" else (await start_upstream([HANG], tls=tls)).url)
    before, sent = gateway.memory_bytes(), padded(4_000_000)
    assert {(await exchange(gateway, sent)).code for _ in range(150)} == {"upstream_unreachable"}
    await assert_within_limit(gateway)
    assert gateway.memory_bytes() - before < 50 * MIB


@pytest.mark.timeout(300)
async def test_480_clients_stop_reading(stack, start_sidecar, start_upstream):
    tokens = [chat_chunk(f" {number}", system_fingerprint="f" * 100) for number in range(8000)]
    answer = b"".join(tokens) + ANSWER
    upstream = await start_upstream(reply(*(answer[at : at + 2**16] for at in range(0, len(answer), 2**16))))
    gateway = await start_sidecar(upstream.url)
    clients = []
    for _ in range(480):
        clients.append(await stack.enter_async_context(connected(gateway, request())))
        await clients[-1].first_bytes()
    await asyncio.sleep(3)
    await assert_within_limit(gateway)
    served = [client for client in clients if client.responses[0].status == 200]
    print(f"{len(served)} were served")
    assert {client.responses[0].code for client in clients if client not in served} <= {"overloaded"}
    # Each holds up to a megabyte, most of it in the kernel.
    assert len(served) > 100
    for client in served[::20]:
        assert (await client.response()).body == answer


async def test_25_large_errors_go_unread(stack, start_sidecar, start_upstream):
    upstream = await start_upstream(json_reply({"error": {"message": "a" * 20_000_000}}, status=400))
    gateway = await start_sidecar(upstream.url)
    for _ in range(25):
        await (await stack.enter_async_context(connected(gateway, request(WHOLE)))).first_bytes()
    await assert_within_limit(gateway)


@pytest.mark.parametrize("settings", [{}, {"max_output_tokens": 100}], ids=["as-it-is", "rewritten"])
async def test_a_large_request_with_an_emoji_and_a_lone_surrogate(start_sidecar, start_upstream, settings):
    gateway = await start_sidecar((await start_upstream(reply(ANSWER))).url, **settings)
    sent = padded(45_000_000, "\ud83d ....").replace(b"....", "\N{ROCKET}".encode())
    assert (await exchange(gateway, sent)).body == ANSWER
    await assert_within_limit(gateway)


@pytest.mark.parametrize("settings", [{}, {"max_output_tokens": 100}], ids=["as-it-is", "rewritten"])
@pytest.mark.parametrize(("count", "size"), [(8, 63 * MIB), (40, 15 * MIB), (490, MIB)])
async def test_many_large_requests_at_once(start_sidecar, start_upstream, settings, count, size):
    def answer_slowly(received):
        received.body = None
        return [1, *reply(ANSWER)]

    gateway = await start_sidecar((await start_upstream(answer_slowly)).url, **settings)
    sent = padded(size)
    statuses = collections.Counter(
        each.status for each in await asyncio.gather(*(exchange(gateway, sent) for _ in range(count)))
    )
    await assert_within_limit(gateway)
    assert statuses[200] and statuses.keys() <= {200, 503}


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(
    ("path", "size", "taken"),
    [(CHAT, 500_000, 0), (CHAT, 4 * MIB, 0), ("/v1/files", 40 * MIB, 0), ("/v1/files", 40 * MIB, 8 * MIB)],
)
async def test_the_upstream_stops_reading_480_bodies(stack, start_sidecar, tmp_path, scheme, path, size, taken):
    authority, stalled = trustme.CA(), asyncio.Queue()
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    authority.issue_cert("127.0.0.1").configure_cert(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))

    async def take_a_little(reader, writer):
        stack.callback(writer.transport.abort)
        for _ in range(0, taken, 2**16):
            await reader.readexactly(2**16)
        stalled.put_nowait(writer)

    server = await asyncio.start_server(take_a_little, "127.0.0.1", 0, ssl=tls if scheme == "https" else None)
    stack.callback(server.close)
    url = f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    gateway = await start_sidecar(url, environment={"SSL_CERT_FILE": str(tmp_path / "authority.pem")})
    sent, served = padded(size, path=path), 0
    for _ in range(480):
        client = await stack.enter_async_context(connected(gateway))
        stack.callback(asyncio.ensure_future(client.send(sent)).cancel)
        outcomes = [asyncio.ensure_future(each) for each in (stalled.get(), client.response())]
        [first], [other] = await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        other.cancel()
        if first is outcomes[0]:
            served += 1
        else:
            assert first.result().code == "overloaded"
            client.close()
    await asyncio.sleep(1)
    print(f"\n{served} were sent on")
    await assert_within_limit(gateway)
    assert served > 20


async def test_480_downloads_begin_at_once_and_go_unread(stack, start_sidecar, start_upstream):
    all_are_in = asyncio.Event()
    upstream = await start_upstream([all_are_in, *reply(*[bytes(2**16)] * 400, content_type="audio/mpeg")])
    gateway, sent = await start_sidecar(upstream.url), request(path="/v1/audio/speech")
    clients = [await stack.enter_async_context(connected(gateway, sent)) for _ in range(480)]
    await eventually(lambda: len(upstream.requests) == 480)
    all_are_in.set()
    for client in clients:
        await client.read_until(lambda client=client: client.responses and len(client.responses[0].body) > MIB)
    await assert_within_limit(gateway)


@pytest.mark.parametrize("size", [MIB, 4 * MIB])
@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress)])
async def test_480_compressed_requests_at_once(start_sidecar, start_upstream, encoding, compress, size):
    gateway = await start_sidecar((await start_upstream([1, *reply(ANSWER)])).url)
    text = (random.Random(1).randbytes(4000).hex() + " word" * 5000) * (size // 33_000)
    sent = request(compress(json.dumps({**STREAMED, "padding": text}).encode()), headers={"content-encoding": encoding})
    statuses = {each.status for each in await asyncio.gather(*(exchange(gateway, sent) for _ in range(480)))}
    await assert_within_limit(gateway)
    assert statuses == {200, 503}


async def test_the_links_of_large_prompts_are_hedged(stack, start_sidecar, start_upstream):
    all_are_in, count = asyncio.Event(), 8
    cut = [all_are_in, *reply(chat_chunk("Some words that begin a long answer"), then=CLOSE)]
    upstream = await start_upstream(*[cut] * count, [HANG])
    gateway = await start_sidecar(upstream.url, continue_on="interruption", hedge_after="3s", breaker_failures="off")
    for _ in range(count):
        await stack.enter_async_context(connected(gateway, padded(15 * MIB)))
    await eventually(lambda: len(upstream.requests) == count)
    all_are_in.set()
    await eventually(lambda: len(upstream.requests) == 3 * count, 30)
    await assert_within_limit(gateway)


@pytest.mark.parametrize("form", ["delta", "message in an event", "document", "document for a stream"])
async def test_a_60_mb_image_beside_an_emoji(start_sidecar, start_upstream, form):
    image = "A" * 60_000_000
    document = whole("chat", text := f"\N{ROCKET} ![](data:image/png;base64,{image})")
    answers = {"delta": chat_chunk(text, "stop") + DONE, "message in an event": sse(document) + DONE}
    gateway = await start_sidecar((await start_upstream(reply(answers.get(form) or json.dumps(document).encode()))).url)
    response = await exchange(gateway, request(WHOLE if form == "document" else STREAMED))
    await assert_within_limit(gateway)
    assert (response.status, image.encode() in response.body) == (200, True)


async def while_timing_probes(gateway, work):
    waits, task = [], asyncio.ensure_future(work)
    while not task.done():
        before = time.monotonic()
        await exchange(gateway, PROBE)
        waits.append(time.monotonic() - before)
        await asyncio.sleep(0.01)
    print(f"\nthe slowest probe took {max(waits):.2f} s")
    return task.result()


async def test_a_small_gzip_request_whose_model_is_a_huge_array(start_sidecar, start_upstream):
    gateway = await start_sidecar((await start_upstream(reply(ANSWER))).url)
    body = gzip.compress(b'{"stream":true,"model":[' + b"{}," * 20_000_000 + b"{}]}")
    sent = request(body, headers={"content-encoding": "gzip"})
    assert (await while_timing_probes(gateway, exchange(gateway, sent))).code == "invalid_request"
    await assert_within_limit(gateway)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_57_mb_answer_with_logprobs(start_sidecar, start_upstream, stream):
    choice = {"token": "a", "logprob": -0.5, "bytes": [97]}
    part = {"type": "output_text", "text": "Hi", "logprobs": [{**choice, "top_logprobs": [choice] * 20}] * 54_000}
    response = {"object": "response", "status": "completed", "output": [{"type": "message", "content": [part]}]}
    if stream:
        answer = sse({"type": "response.output_text.delta", "delta": "Hi"}, "response.output_text.delta")
        answer += sse({"type": "response.completed", "response": response}, "response.completed")
    else:
        answer = json.dumps(response).encode()
    upstream = await start_upstream(reply(answer, content_type="text/event-stream" if stream else "application/json"))
    gateway = await start_sidecar(upstream.url)
    sent = request({"model": "m", "input": "Hello", "stream": stream}, path="/v1/responses")
    is_same = (await while_timing_probes(gateway, exchange(gateway, sent))).body == answer
    await eventually(lambda: gateway.lines("request"))
    await assert_within_limit(gateway)
    assert is_same and len(answer) > 55_000_000
