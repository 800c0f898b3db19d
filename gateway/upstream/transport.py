"""An httpx transport over pools of our own, whose exceptions say whether the request can have been sent."""

import asyncio
import contextlib
import functools
import ssl

import httpx

from gateway.config.routes import RouteTable
from gateway.guards.buffers import BufferPool
from gateway.upstream import network
from gateway.upstream.backlog import Backlog
from gateway.upstream.compression import is_compressed
from gateway.upstream.connection import Connection
from gateway.upstream.contract import (
    DESCRIBE_THE_ENCODED_BODY,
    OutOfDescriptors,
    Transport,
    UpstreamRequest,
    UpstreamResponse,
)
from gateway.upstream.dial import Dialler, proxy_authorization
from gateway.upstream.inflated_body import InflatedBody
from gateway.upstream.pool import Pool
from gateway.upstream.read_quota import ReadQuota
from gateway.upstream.round_trip import RoundTrip

_BODILESS_METHODS = ("GET", "HEAD", "OPTIONS")
# A socket closes in a later turn of the event loop, and another request may get its descriptor first.
_PAUSES_FOR_DESCRIPTORS = (0.01, 0.02, 0.04)


class _Origin:
    def __init__(self, url: httpx.URL, proxy: httpx.URL | None, dialler: Dialler) -> None:
        self.pool = Pool()
        self.dialler = dialler
        self.host_line = b"host: %s\r\n" % url.netloc
        self.target_prefix = self.proxy_line = b""
        if proxy and url.scheme == "http":  # There is no tunnel: the proxy reads each request.
            self.target_prefix, self.proxy_line = b"http://" + url.netloc, proxy_authorization(proxy)


class PooledTransport(Transport):
    def __init__(self, routes: RouteTable, buffers: BufferPool) -> None:
        self._origins: dict[str, _Origin] = {}
        self._trust: ssl.SSLContext | None = None
        self._backlog = Backlog(buffers)
        self._protocol = functools.partial(Connection, quota=ReadQuota(), backlog=self._backlog)
        self.prepare(routes)

    def prepare(self, routes: RouteTable) -> None:
        """Raises SettingsError if one of *routes* cannot be used. Earlier origins stay, for calls that are running."""
        for route in routes.by_name.values():
            if route.upstream.origin not in self._origins:
                url, proxy = network.origin_url(route), network.find_proxy(route)
                if url.scheme == "https" or proxy:
                    self._trust = self._trust or network.load_trust()
                self._origins[route.upstream.origin] = _Origin(
                    url, proxy, Dialler(url, proxy, self._trust, self._protocol, self._backlog)
                )

    async def handle_async_request(self, request: UpstreamRequest) -> UpstreamResponse:  # type: ignore[override]
        origin = self._origins[request.origin]
        connection = origin.pool.take() or await self._dial(origin, request.connect_seconds)
        round_trip = RoundTrip(connection, origin.pool, expects_body=request.method != "HEAD")
        try:
            _send(request, origin, round_trip)
            head = await round_trip.head
        except BaseException:
            round_trip.close()
            raise
        if head is None:
            raise httpx.ReadError(round_trip.breakage)
        status, headers = head
        if (request.decodes or status >= 400) and is_compressed(
            encoding := dict(headers).get(b"content-encoding", b"")
        ):
            headers = [header for header in headers if header[0] not in DESCRIBE_THE_ENCODED_BODY]
            return UpstreamResponse(status, headers, InflatedBody(round_trip, encoding))
        return UpstreamResponse(status, headers, round_trip)

    async def _dial(self, origin: _Origin, seconds: float) -> Connection:
        """Idle connections make way: in an outage, each request that falls back leaves one behind."""
        for pause in _PAUSES_FOR_DESCRIPTORS:
            with contextlib.suppress(OutOfDescriptors):
                return await origin.dialler.dial(seconds)
            self.close_idle()
            await asyncio.sleep(pause)
        return await origin.dialler.dial(seconds)

    def close_idle(self) -> None:
        for origin in self._origins.values():
            origin.pool.empty()

    async def aclose(self) -> None:
        self.close_idle()


def _send(request: UpstreamRequest, origin: _Origin, round_trip: RoundTrip) -> None:
    """Names and values come from the client's parsed request and from checked settings, so none has a line break."""
    body, lines = request.body, b"\r\n".join([b"", *map(b": ".join, request.header_lines), b""])
    framing, is_chunked = b"", False
    if isinstance(body, tuple):
        if (size := sum(map(len, body))) or request.method not in _BODILESS_METHODS:
            framing = b"content-length: %d\r\n" % size
    elif is_chunked := b"\r\ncontent-length: " not in lines:
        framing = b"transfer-encoding: chunked\r\n"
    host_line = b"" if b"\r\nhost: " in lines else origin.host_line
    start = (request.method.encode(), b" ", origin.target_prefix, request.target, b" HTTP/1.1\r\n")
    head = b"".join((*start, host_line, lines[2:], origin.proxy_line, framing, b"\r\n"))
    round_trip.send(head, body, chunked=is_chunked)
