"""The upstream's connection, on real sockets: plain, over TLS, and through a proxy's tunnel."""

import asyncio
import base64
import contextlib
import gc
import gzip
import json
import os
import resource
import socket
import ssl
import struct
import sys
import threading
import time
import tracemalloc
import weakref
import zlib
from dataclasses import dataclass, field

import httpx
import pytest
import trustme

from gateway.config.settings import SettingsError
from gateway.guards.buffers import BufferPool
from gateway.upstream import dial, resolver
from gateway.upstream.compression import zstd
from gateway.upstream.contract import OutOfDescriptors, UpstreamRequest
from gateway.upstream.transport import PooledTransport
from tests.support.gateway import config_of, eventually, gateway_process
from tests.support.upstream import CLOSE, DONE, END, HANG, RESET, chat_chunk, chunk, head, json_reply, reply
from tests.support.wire_client import CHAT, STREAMED, connected, exchange, request

ANSWER = chat_chunk("Hi") + chat_chunk(finish_reason="stop") + DONE
DOWNLOAD = request(b"", method="GET", path="/v1/files/f/content")
UNTIL_CLOSED = b"HTTP/1.1 200 OK\r\n\r\n"


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def tls_for(authority, tmp_path, monkeypatch):
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

    def tls_for(name="127.0.0.1", issuer=authority):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        issuer.issue_cert(name).configure_cert(context)
        return context

    return tls_for


@dataclass
class Tunnel:
    """A CONNECT proxy that only ever connects to loopback."""

    url: str = ""
    tls_url: str = ""
    status: int = 200
    heads: list = field(default_factory=list)

    async def serve(self, reader, writer):
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            self.heads.append(sent := (await reader.readuntil(b"\r\n\r\n")).decode())
            if self.status != 200:
                writer.write(b"HTTP/1.1 %d No\r\ncontent-length: 0\r\n\r\n" % self.status)
                return
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", sent.split()[1].rpartition(":")[2])
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await asyncio.gather(self.copy(reader, far_writer), self.copy(far_reader, writer))

    async def copy(self, reader, writer):
        with contextlib.suppress(OSError, RuntimeError), contextlib.closing(writer):
            while data := await reader.read(2**16):
                writer.write(data)
                await writer.drain()


@pytest.fixture
async def tunnel(stack, tls_for):
    tunnel = Tunnel()
    tunnel.url, tunnel.tls_url = await serve(stack, tunnel.serve), await serve(stack, tunnel.serve, tls_for())
    return tunnel


async def serve(stack, handler, tls=None):
    server = await asyncio.start_server(handler, "127.0.0.1", 0, ssl=tls)
    stack.callback(server.close)
    return f"http{'s' * bool(tls)}://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.fixture(params=["plain", "tls", "tunnel", "tunnel in tls"])
def tls(request, tls_for, tunnel, monkeypatch):
    """An upstream's TLS context, for each way of reaching it."""
    if "tunnel" in request.param:
        monkeypatch.setenv("HTTPS_PROXY", tunnel.url if request.param == "tunnel" else tunnel.tls_url)
    yield None if request.param == "plain" else tls_for()
    assert bool(tunnel.heads) == ("tunnel" in request.param)


@pytest.fixture
def start_pair(tls, start_upstream, start_gateway):
    async def start_pair(*scripts, **settings):
        upstream = await start_upstream(*scripts, tls=tls)
        return upstream, await start_gateway(upstream=upstream.url, **settings)

    return start_pair


def upstream_request(url, body=b"", *, method="GET", decodes=False, connect_seconds=10):
    body = (body,) if isinstance(body, bytes) else body
    return UpstreamRequest(method, url, b"/", [], body, connect_seconds=connect_seconds, decodes=decodes)


class SlowReceiver:
    """Pauses at every read, and checks that nothing comes meanwhile."""

    def __init__(self, body, seconds=0):
        self.reads, self.calls_while_paused = [], 0
        self._body, self._seconds, self._is_paused = body, seconds, False
        self._ended = asyncio.get_running_loop().create_future()
        body.flow_to(self)

    def body_received(self, chunk, is_last):
        self.calls_while_paused += self._is_paused
        self.reads.append(chunk)
        if is_last:
            self._ended.set_result(None)
        else:
            self._is_paused = True
            self._body.pause()
            asyncio.get_running_loop().call_later(self._seconds, self._resume)

    def body_broke(self, error):
        self.calls_while_paused += self._is_paused
        self._ended.set_result(error)

    def _resume(self):
        self._is_paused = False
        self._body.resume()

    async def result(self):
        """The bytes, and the type of the error if there was one."""
        error = await self._ended
        assert self.calls_while_paused == 0
        return b"".join(self.reads), error and type(error)


@pytest.fixture
def transport_to(stack):
    return lambda url: stack.enter_async_context(PooledTransport(config_of(upstream=url).routes, BufferPool()))


@pytest.fixture
def fetch(transport_to):
    """The body of a GET straight from the transport, so that the test decides when it is read."""

    async def fetch(url, **options):
        return (await (await transport_to(url)).handle_async_request(upstream_request(url, **options))).stream

    return fetch


async def whole_body(transport, sent):
    body, error = await SlowReceiver((await transport.handle_async_request(sent)).stream).result()
    assert error is None
    return body


async def test_the_connection_is_used_again_although_clients_hang_up_at_done(start_pair, monkeypatch):
    monkeypatch.setattr("gateway.relay.attempt._LINGER_SECONDS", 10)
    ends = [asyncio.Event() for _ in range(3)]
    upstream, gateway = await start_pair(*([head(), chunk(ANSWER), end, END] for end in ends))
    for number, end in enumerate(ends, 1):
        async with connected(gateway, request()) as client:
            await client.first_bytes()
        await asyncio.sleep(0.01)
        end.set()
        assert (await gateway.log_lines(number))[-1]["outcome"] == "ok"
    assert upstream.connections_made == 1


async def test_an_upstream_that_stays_open_after_done_is_closed(start_pair):
    upstream, gateway = await start_pair(reply(ANSWER, then=HANG))
    response = await exchange(gateway, request())
    assert (response.body, response.is_whole) == (ANSWER, True)
    await eventually(lambda: upstream.open_connections == 0)


@pytest.fixture
def answer_and_hang_up(stack, tls):
    """As most servers do. asyncio's would keep the socket open until its peer had answered TLS's goodbye."""
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.settimeout(20)

    def serve(wire):
        accepted, _ = listener.accept()
        with tls.wrap_socket(accepted, server_side=True) if tls else accepted as connection:
            connection.recv(2**16)
            connection.sendall(wire)

    def start(wire):
        threading.Thread(target=serve, args=[wire], daemon=True).start()
        return f"{'https' if tls else 'http'}://127.0.0.1:{listener.getsockname()[1]}"

    return start


@pytest.mark.parametrize("framing", ["chunked", "length", "until-closed"])
@pytest.mark.parametrize("size", [200_000, 400_000, 700_000, 3_000_000])
async def test_a_lagging_reader_loses_nothing_when_the_upstream_finishes_and_closes(
    answer_and_hang_up, fetch, framing, size
):
    body = bytes(range(250)) * (size // 250)
    wire = {
        "chunked": head() + b"".join(chunk(body[start : start + 1000]) for start in range(0, size, 1000)) + END,
        "length": b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % size + body,
        "until-closed": UNTIL_CLOSED + body,
    }
    stream = await fetch(answer_and_hang_up(wire[framing]))
    await asyncio.sleep(0.02)
    received, error = await SlowReceiver(stream, 0.003).result()
    assert (len(received), error) == (size, None)
    assert received == body


@pytest.mark.parametrize("pause", [0, 0.05], ids=["behind-the-answer", "while-pooled"])
async def test_a_response_that_nobody_asked_for_reaches_no_client(start_upstream, start_gateway, pause):
    whole, foreign = b"".join(reply(ANSWER)), b"".join(reply(chat_chunk("foreign"), ANSWER))
    upstream = await start_upstream([whole, pause, foreign] if pause else [whole + foreign], [whole])
    gateway = await start_gateway(upstream=upstream.url)
    assert (await exchange(gateway, request())).body == ANSWER
    await eventually(lambda: upstream.open_connections == 0)
    assert (await exchange(gateway, request())).body == ANSWER


async def test_a_slow_client_gets_the_whole_answer_of_an_upstream_that_has_closed(start_pair):
    answer = chat_chunk("a" * 4000) * 2000 + ANSWER
    _, gateway = await start_pair([*reply(answer), CLOSE], max_response_bytes="off", max_repeat_bytes="off")
    async with connected(gateway, request()) as client:
        while not (client.ending or (client.responses and client.responses[0].is_whole)):
            await client.read()
            await asyncio.sleep(0.001)
    assert len(client.responses[0].body) == len(answer)


@pytest.mark.parametrize("cut", [CLOSE, RESET, b"not a chunk\r\n"])
async def test_what_came_before_a_cut_reaches_a_reader_that_was_busy(start_upstream, tls, fetch, cut):
    has_head = asyncio.Event()
    upstream = await start_upstream([head(), has_head, chunk(b"one"), chunk(b"two"), 0.01, cut], tls=tls)
    stream = await fetch(upstream.url)
    has_head.set()
    await eventually(lambda: upstream.open_connections == 0)
    await asyncio.sleep(0.01)
    assert await SlowReceiver(stream).result() == (b"onetwo", httpx.ReadError)


async def test_a_malformed_chunk_ends_a_waiting_stream_with_an_error(start_pair):
    has_content = asyncio.Event()
    _, gateway = await start_pair([head(), chunk(chat_chunk("Hi")), has_content, b"not a chunk\r\n", HANG])
    async with connected(gateway, request()) as client:
        await client.first_bytes()
        has_content.set()
        assert b'"code":"upstream_interrupted"' in (await client.response()).body


@pytest.mark.parametrize(("ending", "is_whole"), [(CLOSE, True), (RESET, False)])
async def test_a_body_that_ends_with_its_connection_is_whole_unless_that_is_reset(
    start_upstream, start_gateway, ending, is_whole
):
    has_content = asyncio.Event()
    upstream = await start_upstream([UNTIL_CLOSED + b"data", has_content, ending])
    async with connected(await start_gateway(upstream=upstream.url), DOWNLOAD) as client:
        await client.first_bytes()
        has_content.set()
        assert (await client.response()).is_whole == is_whole


@pytest.mark.parametrize("space", [b"", b" "])
@pytest.mark.parametrize("cut", [b"content-length%s: 9\r\n\r\ndata", b"transfer-encoding%s: chunked\r\n\r\n4\r\ndata"])
async def test_closing_does_not_end_a_body_that_declares_another_end(start_upstream, fetch, cut, space):
    upstream = await start_upstream([b"HTTP/1.1 200 OK\r\nconnection: close\r\n" + cut % space, CLOSE])
    assert await SlowReceiver(await fetch(upstream.url)).result() == (b"data", httpx.ReadError)


async def test_a_connection_that_was_answered_before_it_had_sent_its_body_is_not_used_again(stack, start_gateway, tls):
    async def refuse_unread(reader, writer):
        stack.callback(writer.transport.abort)
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 413 No\r\ncontent-length: 0\r\n\r\n")

    gateway = await start_gateway(upstream=await serve(stack, refuse_unread, tls))
    for sent in (request({**STREAMED, "padding": "a" * 2**24}), request()):
        assert (await exchange(gateway, sent)).status == 413


@pytest.fixture(params=["roomy", "narrow"])
def any_send_buffer(request, monkeypatch):
    """Loopback takes megabytes in one write, and a real network does not."""
    usual = dial._probed_socket

    def narrow(address):
        (made := usual(address)).setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**14)
        return made

    if request.param == "narrow":
        monkeypatch.setattr(dial, "_probed_socket", narrow)


@pytest.mark.usefixtures("any_send_buffer")
@pytest.mark.parametrize("ceiling", [{}, {"max_output_tokens": 5}], ids=["as-it-is", "rewritten"])
async def test_bodies_of_every_size_arrive_whole_and_leave_their_connection_usable(start_pair, ceiling):
    upstream, gateway = await start_pair(reply(ANSWER), **ceiling)
    documents = [
        {"before": list(range(count // 3)), **STREAMED, "padding": list(range(count)), "after": "é"}
        for count in (1, 2_000, 3_000, 50_000, 60_000, 200_000)
    ]
    for document in documents:
        assert (await exchange(gateway, request(document))).body == ANSWER
    added = {"max_tokens": 5} if ceiling else {}
    assert all(got.json == sent | added for got, sent in zip(upstream.requests, documents, strict=True))
    assert upstream.connections_made == 1


@pytest.mark.parametrize("is_tls", [False, True])
async def test_a_stalled_upload_does_not_keep_its_socket_open(stack, start_gateway, tls_for, is_tls):
    writers = []

    def never_read(reader, writer):
        writers.append(writer)
        writer.transport.pause_reading()
        stack.callback(writer.transport.abort)

    url = await serve(stack, never_read, tls_for() if is_tls else None)
    gateway, port = await start_gateway(upstream=url), httpx.URL(url).port
    async with connected(gateway, request({**STREAMED, "padding": "a" * 2**24})):
        await eventually(lambda: writers and sockets_to(port))
        await asyncio.sleep(0.05)
    await eventually(lambda: not sockets_to(port))


def sockets_to(port):
    """The keep-alive option of each socket of this process that is connected to *port*."""
    found = []
    for descriptor in range(1024):
        with contextlib.suppress(OSError):
            connection = socket.socket(fileno=descriptor)
            try:
                if connection.getpeername() == ("127.0.0.1", port):
                    found.append(bool(connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)))
            finally:
                connection.detach()
    return found


async def test_connections_are_not_limited_and_are_probed_while_silent(start_upstream, start_gateway, stack):
    upstream = await start_upstream([HANG])
    gateway = await start_gateway(upstream=upstream.url)
    for _ in range(110):
        await stack.enter_async_context(connected(gateway, request()))
    await eventually(lambda: len(upstream.requests) == 110)
    assert set(sockets_to(int(upstream.url.rpartition(":")[2]))) == {True}


async def test_a_request_that_was_sent_and_dropped_does_not_count_as_unsent(start_pair):
    upstream, gateway = await start_pair([CLOSE])
    response = await exchange(gateway, request({"model": "m", "background": True}, path="/v1/responses"))
    assert (response.status, response.code, len(upstream.requests)) == (502, "upstream_interrupted", 1)


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE"])
async def test_nothing_is_sent_again_behind_the_retry_policys_back(start_pair, method):
    upstream, gateway = await start_pair(json_reply({}), [CLOSE], max_attempts=1)
    statuses = [(await exchange(gateway, request(b"", method=method, path="/v1/files/f"))).status for _ in range(2)]
    assert (statuses, len(upstream.requests)) == ([200, 502], 2)


@pytest.mark.parametrize("through_proxy", [False, True])
@pytest.mark.parametrize("flaw", ["other authority", "other name"])
async def test_a_certificate_error_is_not_retried(
    start_upstream, start_gateway, tls_for, tunnel, monkeypatch, flaw, through_proxy
):
    if through_proxy:
        monkeypatch.setenv("HTTPS_PROXY", tunnel.url)
    tls = tls_for("other.test") if flaw == "other name" else tls_for(issuer=trustme.CA())
    upstream = await start_upstream(reply(ANSWER), tls=tls)
    response = await exchange(await start_gateway(upstream=upstream.url), request())
    assert (response.status, response.headers["x-gateway-attempts"], upstream.requests) == (502, "1", [])
    assert b"SSL_CERT_FILE" in response.body


@pytest.mark.parametrize(
    ("greeting", "code", "attempts"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "upstream_unreachable", "1"),
        (b"", "upstream_unreachable", "3"),
        (None, "connect_timeout", "3"),
    ],
    ids=["not-tls", "hangs-up", "silent"],
)
async def test_a_failed_handshake_is_retried_only_if_it_may_pass(
    stack, start_gateway, tls_for, greeting, code, attempts
):
    async def greet(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            await reader.read(-1 if greeting is None else 2**16)
            writer.write(greeting or b"")

    url = (await serve(stack, greet)).replace("http", "https")
    gateway = await start_gateway(upstream=url, connect_timeout="50ms" if greeting is None else "10s")
    response = await exchange(gateway, request({"model": "m", "background": True}, path="/v1/responses"))
    assert (response.code, response.headers["x-gateway-attempts"]) == (code, attempts)


@pytest.mark.parametrize(("no_proxy", "tunnels"), [("other.test", 1), ("other.test, 127.0.0.1", 0), ("*", 0)])
async def test_the_proxy_gets_its_own_credential_and_no_other(
    start_upstream, start_gateway, tls_for, tunnel, monkeypatch, no_proxy, tunnels
):
    monkeypatch.setenv("HTTPS_PROXY", tunnel.url.replace("//", "//user:p%40ss@"))
    monkeypatch.setenv("NO_PROXY", no_proxy)
    upstream = await start_upstream(reply(ANSWER), tls=tls_for())
    assert (await exchange(await start_gateway(upstream=upstream.url, api_key="sk-held"), request())).body == ANSWER
    credential = base64.b64encode(b"user:p@ss").decode()
    assert [(credential in sent, "sk-held" in sent) for sent in tunnel.heads] == [(True, False)] * tunnels
    assert "proxy-authorization" not in upstream.requests[0].headers


@pytest.mark.parametrize(("status", "attempts"), [(407, 1), (403, 1), (503, 3)])
async def test_a_proxys_refusal_is_named_without_its_credential(
    start_gateway, tls_for, tunnel, dead_url, monkeypatch, status, attempts
):
    tunnel.status = status
    monkeypatch.setenv("HTTPS_PROXY", tunnel.url.replace("//", "//user:hunter2@"))
    response = await exchange(await start_gateway(upstream=dead_url.replace("http", "https")), request())
    assert (response.status, len(tunnel.heads)) == (502, attempts)
    assert b"the proxy answered %d" % status in response.body
    assert b"hunter2" not in response.body


@pytest.mark.parametrize(
    ("variable", "value"), [("HTTPS_PROXY", "socks5://user:hunter2@127.0.0.1:1"), ("SSL_CERT_FILE", "/no/such/file")]
)
async def test_an_unusable_variable_stops_start_up(start_gateway, dead_url, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SettingsError, match=f"^{variable}: (?!.*hunter2)"):
        await start_gateway(upstream=dead_url.replace("http", "https"))


@pytest.mark.parametrize(
    "sent",
    [
        b"SSH-2.0-OpenSSH\r\n\r\n",
        b"HTTP/1.1 200 OK\r\ncontent-length: many\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nx-large: " + b"a" * 2**17 + b"\r\n\r\n",
        b"HTTP/1.1 200 OK\r\ncontent-length: 3\r\ntransfer-encoding: chunked\r\n\r\n",
        b"HTTP/1.1 999 Odd\r\ncontent-length: 9\r\n\r\n",
        b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n",
    ],
    ids=["not-http", "length", "oversized", "two-framings", "status", "upgrade"],
)
async def test_a_bad_head_is_a_502_that_quotes_nothing(start_upstream, start_gateway, sent):
    upstream = await start_upstream([sent, HANG])
    gateway = await start_gateway(upstream=upstream.url, api_key="sk-private", max_attempts=1)
    response = await exchange(gateway, request(path=f"{CHAT}?note=private"))
    assert (response.status, response.code) == (502, "upstream_interrupted")
    assert "private" not in f"{response.body}{await gateway.log_lines()}"
    await eventually(lambda: upstream.open_connections == 0)


@pytest.mark.parametrize(
    "start",
    [
        b"HTTP/1.1 200 Tr\xe8s bien\r\n",
        b"HTTP/1.1 200\r\n",
        b"HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\nHTTP/1.1 200 OK\r\n",
        b"HTTP/1.1 200 OK\r\nx-control: a\x01b\r\n",
        b"HTTP/1.1 200 OK\r\nx-large: " + b"a" * 30_000 + b"\r\n",
        b"HTTP/1.1 200 OK\r\n" + b"x-many: a\r\n" * 300,
    ],
    ids=["reason", "no-reason", "interim", "control", "large", "many"],
)
async def test_an_odd_head_does_not_cost_the_answer(start_upstream, start_gateway, start):
    upstream = await start_upstream([start + b"content-length: %d\r\n\r\n" % len(ANSWER) + ANSWER])
    assert (await exchange(await start_gateway(upstream=upstream.url), request())).body == ANSWER


def flushed_gzip(*pieces):
    """Each piece as a server would send it at once, then the trailer."""
    packer = zlib.compressobj(wbits=31)
    return [*(packer.compress(piece) + packer.flush(zlib.Z_SYNC_FLUSH) for piece in pieces), packer.flush()]


async def test_a_gzipped_stream_arrives_decoded_event_by_event(start_pair):
    first, *rest = flushed_gzip(chat_chunk("first"), ANSWER)
    has_first = asyncio.Event()
    upstream, gateway = await start_pair(reply(first, has_first, *rest, headers={"content-encoding": "gzip"}))
    async with connected(gateway, request(headers={"accept-encoding": "zstd,gzip"})) as client:
        await client.first_bytes()
        has_first.set()
        response = await client.response()
    assert (response.body, response.headers.get("content-encoding")) == (chat_chunk("first") + ANSWER, None)
    assert upstream.requests[0].headers["accept-encoding"] == "identity"


@pytest.mark.parametrize("sent", [request(), DOWNLOAD], ids=["chat", "plain"])
@pytest.mark.parametrize(
    ("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress), ("zstd", zstd.compress)]
)
async def test_a_compressed_error_is_read_and_its_headers_match_its_bytes(
    start_upstream, start_gateway, sent, encoding, pack
):
    error = json.dumps({"error": {"code": "insufficient_quota"}}).encode()
    options = {"status": 429, "content_type": "application/json", "headers": {"content-encoding": encoding}}
    upstream = await start_upstream(reply(pack(error), **options))
    response = await exchange(await start_gateway(upstream=upstream.url), sent)
    assert (response.status, response.body, len(upstream.requests)) == (429, error, 1)
    assert "content-encoding" not in response.headers


@pytest.mark.parametrize(
    ("encoding", "body", "code"),
    [
        ("gzip", gzip.compress(chat_chunk("a" * 1000) * 2000), "response_too_large"),
        ("zstd", zstd.compress(b"data: " + b"a" * 2**24), "response_too_large"),
        ("gzip", flushed_gzip(b'data: {"unknown": "shape"}\n\n')[0], "upstream_interrupted"),
        ("gzip", b"not gzip", "upstream_interrupted"),
        ("br", b"\x0b\x01\x80", "upstream_interrupted"),
    ],
    ids=["byte-cap", "endless-event", "cut-short", "corrupt", "unknown"],
)
async def test_compression_gets_nothing_past_the_guards(start_upstream, start_gateway, encoding, body, code):
    upstream = await start_upstream(reply(body, headers={"content-encoding": encoding}))
    gateway = await start_gateway(upstream=upstream.url, max_body_bytes="2MiB", max_repeat_bytes="off")
    response = await exchange(gateway, request())
    assert f'"code":"{code}"'.encode() in response.body[-500:]


async def test_a_compressed_download_is_left_as_it_is(start_upstream, start_gateway):
    packed = gzip.compress(b"file")
    upstream = await start_upstream(reply(packed, headers={"content-encoding": "gzip"}))
    response = await exchange(await start_gateway(upstream=upstream.url), DOWNLOAD)
    assert (response.body, response.headers["content-encoding"]) == (packed, "gzip")


async def test_inflating_waits_for_a_paused_reader(start_upstream, fetch):
    upstream = await start_upstream(reply(gzip.compress(bytes(2**22)), headers={"content-encoding": "gzip"}))
    receiver = SlowReceiver(await fetch(upstream.url, decodes=True), 0.001)
    assert await receiver.result() == (bytes(2**22), None)
    assert max(map(len, receiver.reads)) <= 2**18


async def test_a_small_response_comes_in_one_call_and_its_connection_is_free_by_then(start_upstream, tls, transport_to):
    upstream = await start_upstream([b"".join(reply(b"a", b"b"))], tls=tls)
    transport = await transport_to(upstream.url)
    responses = [await transport.handle_async_request(upstream_request(upstream.url)) for _ in range(3)]
    assert [SlowReceiver(response.stream).reads for response in responses] == [[b"ab"]] * 3
    assert upstream.connections_made == 1


async def test_an_answer_to_head_leaves_its_connection_usable(start_upstream, transport_to):
    upstream = await start_upstream([b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n"], reply(b"next"))
    transport = await transport_to(upstream.url)
    bodies = [await whole_body(transport, upstream_request(upstream.url, method=name)) for name in ("HEAD", "GET")]
    assert (bodies, upstream.connections_made) == ([b"", b"next"], 1)


async def test_an_idle_connection_is_closed_in_time(start_upstream, transport_to, monkeypatch):
    monkeypatch.setattr("gateway.upstream.pool._IDLE_SECONDS", 0.05)
    upstream = await start_upstream(reply(b"a"))
    transport = await transport_to(upstream.url)
    await asyncio.gather(*(whole_body(transport, upstream_request(upstream.url)) for _ in range(3)))
    await eventually(lambda: upstream.open_connections == 0)


async def test_new_settings_keep_the_connections_to_an_unchanged_origin(start_upstream, transport_to):
    old, new = await start_upstream(reply(b"old")), await start_upstream(reply(b"new"))
    transport = await transport_to(old.url)
    await whole_body(transport, upstream_request(old.url))
    transport.prepare(config_of(upstream=new.url, routes__old__upstream=old.url).routes)
    assert [await whole_body(transport, upstream_request(each.url)) for each in (old, new)] == [b"old", b"new"]
    assert old.connections_made == 1


async def test_a_proxy_reads_a_plain_request_itself(start_upstream, start_gateway, dead_url, monkeypatch):
    proxy = await start_upstream(reply(ANSWER))
    monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//user:pass@"))
    assert (await exchange(await start_gateway(upstream=dead_url), request())).body == ANSWER
    (sent,) = proxy.requests
    assert (sent.target, sent.headers["host"]) == (dead_url + CHAT, dead_url.removeprefix("http://"))
    assert sent.headers["proxy-authorization"] == "Basic " + base64.b64encode(b"user:pass").decode()


@pytest.fixture
def start_forgetful(stack):
    """An upstream that answers once on each connection, the first twenty together, and resets it at its next use."""
    arrivals, all_are_here = [], asyncio.Event()

    async def answer_once(reader, writer):
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            arrivals.append(await reader.read(2**16))
            if len(arrivals) == 20:
                all_are_here.set()
            await all_are_here.wait()
            writer.write(b"".join(reply(ANSWER)))
            await reader.read(1)
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    return lambda tls=None: serve(stack, answer_once, tls)


async def test_one_forgotten_connection_empties_the_pool(start_forgetful, tls, transport_to):
    transport = await transport_to(url := await start_forgetful(tls))
    await asyncio.gather(*(whole_body(transport, upstream_request(url)) for _ in range(20)))
    with pytest.raises(httpx.ReadError):
        await whole_body(transport, upstream_request(url))
    assert await whole_body(transport, upstream_request(url)) == ANSWER


async def test_forgotten_connections_cost_no_client_its_answer(start_forgetful, start_gateway):
    gateway = await start_gateway(upstream=await start_forgetful())
    await asyncio.gather(*(exchange(gateway, request()) for _ in range(20)))
    assert [(await exchange(gateway, request())).body for _ in range(6)] == [ANSWER] * 6


async def test_a_connection_that_breaks_in_mid_answer_leaves_its_peers_in_the_pool(start_upstream, transport_to):
    upstream = await start_upstream(reply(b"a"), reply(b"a"), [b"HTTP/1.1 2", CLOSE], reply(b"b"))
    transport = await transport_to(upstream.url)
    await asyncio.gather(*(whole_body(transport, upstream_request(upstream.url)) for _ in range(2)))
    with pytest.raises(httpx.ReadError):
        await whole_body(transport, upstream_request(upstream.url))
    assert await whole_body(transport, upstream_request(upstream.url)) == b"b"
    assert upstream.connections_made == 2


class EndlessUpload(httpx.AsyncByteStream):
    def __init__(self, after_first_piece=lambda: None):
        self._after_first_piece = after_first_piece

    async def __aiter__(self):
        yield b"first"
        self._after_first_piece()
        while True:
            yield bytes(2**16)


@pytest.mark.parametrize("is_tls", [False, True])
async def test_a_refusal_is_read_although_a_write_meets_the_reset_behind_it(stack, tls_for, transport_to, is_tls):
    listener, tls = stack.enter_context(socket.create_server(("127.0.0.1", 0))), tls_for()
    listener.settimeout(20)

    def refuse():
        accepted, _ = listener.accept()
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        accepted.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with tls.wrap_socket(accepted, server_side=True) if is_tls else accepted as connection:
            connection.recv(1)
            connection.sendall(b"HTTP/1.1 413 No\r\ncontent-length: 3\r\n\r\nbig")

    (server := threading.Thread(target=refuse, daemon=True)).start()
    transport = await transport_to(url := f"http{'s' * is_tls}://127.0.0.1:{listener.getsockname()[1]}")
    # Joining blocks the event loop, so the next thing that happens on the socket is a write.
    sent = upstream_request(url, EndlessUpload(lambda: server.join(20)), method="POST")
    assert await whole_body(transport, sent) == b"big"


@pytest.mark.usefixtures("any_send_buffer")
@pytest.mark.parametrize(("path", "size"), [("/v1/files", 2**23), (CHAT, 2**21), (CHAT, 400_000)])
async def test_an_early_refusal_of_a_large_body_reaches_the_client(stack, start_gateway, path, size):
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.settimeout(20)

    def refuse_each():
        for _ in range(16):
            with listener.accept()[0] as connection:
                connection.recv(2**16)
                connection.sendall(b"HTTP/1.1 413 No\r\ncontent-length: 3\r\n\r\nbig")

    threading.Thread(target=refuse_each, daemon=True).start()
    gateway = await start_gateway(upstream=f"http://127.0.0.1:{listener.getsockname()[1]}")
    for _ in range(16):
        async with connected(gateway) as client:
            sending = asyncio.create_task(client.send(request({**STREAMED, "padding": "a" * size}, path=path)))
            response = await client.response()
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)
        assert (response.status, response.body) == (413, b"big")


@pytest.fixture
def resolve_to(monkeypatch):
    """Gives every name these URLs' addresses, and returns the list of lookups."""

    def resolve_to(*urls):
        lookups = []

        def getaddrinfo(host, *_, **__):
            lookups.append(host)
            if not urls:
                raise socket.gaierror(socket.EAI_NONAME, "unknown")
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", httpx.URL(url).port)) for url in urls]

        monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
        return lookups

    return resolve_to


@pytest.fixture
def silent_url():
    """An address at which a connection is neither made nor refused, as the queue is full."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.create_connection(full.getsockname()):
        yield f"http://127.0.0.1:{full.getsockname()[1]}"


async def test_a_name_is_looked_up_once_and_its_dead_addresses_are_passed_over(
    start_upstream, transport_to, resolve_to, dead_url, silent_url
):
    upstream = await start_upstream(reply(b"a", headers={"connection": "close"}))
    lookups = resolve_to(silent_url, dead_url, upstream.url)
    transport = await transport_to(url := "http://upstream.test")
    for _ in range(2):
        assert await asyncio.gather(*(whole_body(transport, upstream_request(url)) for _ in range(3))) == [b"a"] * 3
    assert (lookups, upstream.requests[0].headers["host"]) == ([b"upstream.test"], "upstream.test")


async def test_a_failed_lookup_is_not_remembered(start_upstream, transport_to, resolve_to):
    upstream, transport = await start_upstream(reply(b"a")), await transport_to(url := "http://upstream.test")
    resolve_to()
    with pytest.raises(httpx.ConnectError, match="gaierror"):
        await whole_body(transport, upstream_request(url))
    resolve_to(upstream.url)
    assert await whole_body(transport, upstream_request(url)) == b"a"


def fail_lookups(monkeypatch, how, times):
    healthy, tickets = socket.getaddrinfo, iter(range(times))

    def getaddrinfo(*arguments, **options):
        if next(tickets, None) is not None:
            time.sleep(2 if how == "slow" else 0.02)
            if how != "slow":
                raise socket.gaierror(socket.EAI_NONAME if how == "unknown" else socket.EAI_AGAIN, how)
        return healthy(*arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


@pytest.mark.parametrize(
    ("last_answer", "how", "times", "is_served"),
    [
        ("recent", "failing", 99, True),
        ("recent", "slow", 99, True),
        ("recent", "unknown", 99, False),
        ("old", "failing", 99, False),
        ("old", "failing", 1, True),
    ],
)
async def test_bad_name_servers_fail_no_burst_that_has_an_address_to_try(
    start_upstream, transport_to, resolve_to, monkeypatch, last_answer, how, times, is_served
):
    monkeypatch.setattr(resolver, "_FRESH_SECONDS", 0)
    monkeypatch.setattr(resolver, "_PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(resolver, "_USABLE_SECONDS", 300 if last_answer == "recent" else 0)
    resolve_to((await start_upstream(reply(b"a", headers={"connection": "close"}))).url)
    transport = await transport_to(url := "http://upstream.test")
    await whole_body(transport, upstream_request(url))
    fail_lookups(monkeypatch, how, times)
    burst = (whole_body(transport, upstream_request(url)) for _ in range(20))
    outcomes = await asyncio.wait_for(asyncio.gather(*burst, return_exceptions=True), 1.9 if how == "slow" else None)
    assert {type(outcome) for outcome in outcomes} == {bytes if is_served else httpx.ConnectError}


@pytest.mark.parametrize("turns", range(12))
async def test_a_request_cancelled_in_any_turn_of_its_dial_stays_cancelled(
    start_upstream, transport_to, resolve_to, monkeypatch, turns
):
    monkeypatch.setattr(resolver, "_FRESH_SECONDS", 0)
    resolve_to((await start_upstream(reply(b"a", headers={"connection": "close"}), [HANG])).url)
    transport = await transport_to(url := "http://upstream.test")
    await whole_body(transport, upstream_request(url))
    fail_lookups(monkeypatch, "failing", 1)
    task = asyncio.create_task(whole_body(transport, upstream_request(url)))
    await asyncio.sleep(0)
    time.sleep(0.05)  # The lookup ends before the loop's next turn.
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task], timeout=5)
    assert task.cancelled()


async def test_a_closed_connection_leaves_its_wide_queue_to_the_next(start_upstream, start_gateway, monkeypatch):
    upstream, sizes = await start_upstream(reply(ANSWER, headers={"connection": "close"})), []
    gateway = await start_gateway(upstream=upstream.url, max_buffered_bytes="4MiB")
    start_connection = dial.aiohappyeyeballs.start_connection

    async def note_size(*arguments, **options):
        made = await start_connection(*arguments, **options)
        sizes.append(made.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF))
        return made

    monkeypatch.setattr(dial.aiohappyeyeballs, "start_connection", note_size)
    for _ in range(3):
        assert (await exchange(gateway, request())).body == ANSWER
    assert sizes == [sizes[0]] * 3


async def test_a_crowd_dials_a_few_in_each_turn_of_the_loop(start_upstream, transport_to, monkeypatch):
    upstream, made, probed_socket = await start_upstream(reply(b"a")), [], dial._probed_socket
    monkeypatch.setattr(dial, "_probed_socket", lambda address: made.append(address) or probed_socket(address))
    transport, most = await transport_to(upstream.url), 0
    crowd = asyncio.gather(*(whole_body(transport, upstream_request(upstream.url)) for _ in range(100)))
    while not crowd.done():
        made.clear()
        await asyncio.sleep(0)
        most = max(most, len(made))
    assert (crowd.result(), 0 < most <= 32) == ([b"a"] * 100, True)


async def test_a_hung_lookup_does_not_keep_the_process_from_ending(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import socket, time\n"
        "real = socket.getaddrinfo\n"
        "socket.getaddrinfo = lambda host, *a, **k: time.sleep(80) if host == b'hung.test' else real(host, *a, **k)\n"
    )
    environment = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    settings = {"upstream": "http://hung.test", "connect_timeout": "50ms", "max_attempts": 1}
    async with gateway_process(environment=environment, **settings) as gateway:
        assert (await exchange(gateway, request())).code == "connect_timeout"
        assert await gateway.stop() == 0


@pytest.mark.parametrize("is_looked_up", [False, True])
async def test_running_out_of_descriptors_is_not_blamed_on_the_upstream(start_upstream, transport_to, is_looked_up):
    upstream = await start_upstream(reply(b"a", headers={"connection": "close"}))
    transport = await transport_to(upstream.url)
    if is_looked_up:
        await whole_body(transport, upstream_request(upstream.url))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(OutOfDescriptors):
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            await whole_body(transport, upstream_request(upstream.url))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("is_abandoned", [False, True])
@pytest.mark.parametrize("fault", ["closed port", "closed ports", "no name", "silence", "certificate", "reset", "hang"])
async def test_a_failed_request_is_freed_without_the_cycle_collector(
    stack, start_upstream, transport_to, resolve_to, tls_for, dead_url, silent_url, fault, is_abandoned
):
    untrusted = tls_for(issuer=trustme.CA()) if fault == "certificate" else None
    upstream = await start_upstream([RESET if fault == "reset" else HANG], tls=untrusted)
    addresses = {"closed port": [dead_url], "closed ports": [dead_url] * 2, "no name": [], "silence": [silent_url] * 2}
    resolve_to(*addresses.get(fault, [upstream.url]))
    transport = await transport_to(url := f"http{'s' * bool(untrusted)}://upstream.test")
    references = []

    class Body(bytes):
        """Holds something that can be referred to weakly."""

    async def fail():
        sent = upstream_request(url, Body(2**20), method="POST", connect_seconds=0.1)
        sent.body[0].witness = threading.Event()
        references.append(weakref.ref(sent.body[0].witness))
        with contextlib.suppress(httpx.TransportError, TimeoutError):
            async with asyncio.timeout(0.02 if is_abandoned else 0.3):
                await transport.handle_async_request(sent)
                pytest.fail("it was answered")

    gc.disable()
    stack.callback(gc.enable)
    await asyncio.create_task(fail())
    await eventually(lambda: references[0]() is None, 3)


@pytest.mark.parametrize("fault", ["closed port", "certificate"])
async def test_failed_calls_leave_no_bodies_for_the_cycle_collector(
    stack, start_upstream, start_gateway, tls_for, dead_url, fault
):
    untrusted = await start_upstream([HANG], tls=tls_for(issuer=trustme.CA()))
    gateway = await start_gateway(upstream=untrusted.url if fault == "certificate" else dead_url, max_output_tokens=9)
    sent = request({**STREAMED, "padding": "a" * 2**22})
    gc.disable()
    stack.callback(gc.enable)
    tracemalloc.start()
    stack.callback(tracemalloc.stop)
    assert [(await exchange(gateway, sent)).status for _ in range(3)] == [502] * 3
    await eventually(lambda: tracemalloc.get_traced_memory()[0] < 2**22, 3)
