"""An httpx transport over aiohttp, whose exceptions say whether the request can have been sent.

Messages name only an exception's type: aiohttp's own quote URLs and headers, with their keys.
"""

import asyncio
import functools
import re
import socket
import ssl
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Self

import aiohttp
import httpx
from yarl import URL

from gateway.config.routes import RouteTable
from gateway.config.settings import SettingsError
from gateway.config.values import OFF
from gateway.relay import aiohttp_internals
from gateway.relay.compression import BadEncoding, Inflater, is_compressed

_BAD_HEADER_NAME = re.compile(rb"[^!#$%&'*+.^_`|~0-9a-z-]")
_BAD_HEADER_VALUE = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
# Reading pauses at twice this, which is all that a client that stops reading can cost here.
_READ_BUFFER_BYTES = 64 * 1024


class Misconfigured(httpx.ConnectError):
    """No connection was made, and another try would end the same way."""


def _keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Probes keep a NAT from forgetting a connection while a model thinks for minutes."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    return connection


def find_proxies(routes: RouteTable) -> dict[str, URL]:
    """The proxy for each upstream origin that the environment sends through one."""
    configured = urllib.request.getproxies_environment()
    proxies = {}
    for route in routes.by_name.values():
        scheme, _, authority = route.upstream.origin.partition("://")
        proxy = configured.get(scheme) or configured.get("all")
        if proxy and not any(
            urllib.request.proxy_bypass_environment(name, configured)  # type: ignore[attr-defined]
            for name in (authority, route.upstream.host)
        ):
            try:
                url = URL(proxy if "://" in proxy else f"http://{proxy}")
            except ValueError:
                url = URL()
            if url.scheme not in ("http", "https") or not url.host:
                variable = f"{scheme if scheme in configured else 'all'}_proxy".upper()
                raise SettingsError(f"{variable}: use an http:// or https:// proxy, or list the upstream in NO_PROXY")
            proxies[route.upstream.origin] = url
    return proxies


@functools.cache
def _timeout(connect_seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(connect=None if connect_seconds == OFF else connect_seconds, ceil_threshold=OFF)


class AiohttpTransport(httpx.AsyncBaseTransport):
    """Reads the `origin`, `target`, `timeout` and `decode` extensions of a request.

    The target is the path and query to send exactly as they are, as in httpcore.
    """

    def __init__(self, routes: RouteTable) -> None:
        self._proxies: Mapping[str, URL] = find_proxies(routes)
        uses_tls = any(route.upstream.origin.startswith("https") for route in routes.by_name.values())
        try:
            tls = httpx.create_ssl_context() if uses_tls or self._proxies else True
        except OSError:
            raise SettingsError("SSL_CERT_FILE: name a readable file of certificates in PEM form") from None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=tls, socket_factory=_keepalive_socket),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=_READ_BUFFER_BYTES,
            max_line_size=2**16,
            max_field_size=2**16,
            max_headers=1024,
        )
        aiohttp_internals.harden(self._session)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        options = request.extensions
        headers = [(name.decode(), value.decode()) for name, value in request.headers.raw]
        absent = {"accept", "content-type", "user-agent"}.difference(dict(headers))
        stream = request.stream
        try:
            response = await self._session.request(
                request.method,
                URL(options["origin"] + options["target"].decode(), encoded=True),
                headers=headers,
                skip_auto_headers=absent or None,
                data=(b"".join(stream) or None) if isinstance(stream, httpx.ByteStream) else stream,
                allow_redirects=False,
                proxy=self._proxies.get(options["origin"]),
                timeout=_timeout(options["timeout"]["connect"]),
            )
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _translate(error) from None
        try:
            return _adopt(response, decode=options["decode"])
        except BaseException:
            response.close()
            raise

    async def aclose(self) -> None:
        await self._session.close()


def _translate(error: Exception) -> httpx.RequestError:
    name = type(error).__name__
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return Misconfigured("its certificate was not accepted; SSL_CERT_FILE names the authorities to trust")
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return httpx.ConnectTimeout(name)
    if isinstance(error, aiohttp.ClientHttpProxyError):
        refusal = httpx.ConnectError if error.status >= 500 else Misconfigured
        return refusal(f"the proxy answered {error.status}")
    if isinstance(error, aiohttp.ClientConnectorError):
        is_protocol_error = isinstance(error.os_error, ssl.SSLError) and not isinstance(error.os_error, ssl.SSLEOFError)
        if is_protocol_error:
            return Misconfigured("the TLS handshake failed; check that the upstream speaks https")
        return httpx.ConnectError(type(error.os_error).__name__)
    return httpx.ReadError(name)


def _adopt(response: aiohttp.ClientResponse, *, decode: bool) -> httpx.Response:
    if not 200 <= response.status <= 599:
        raise httpx.ReadError("invalid status")
    headers = [(name.lower(), value) for name, value in response.raw_headers]
    names, values = (b"".join(column) for column in zip(*headers, (b"", b""), strict=True))
    if _BAD_HEADER_NAME.search(names) or _BAD_HEADER_VALUE.search(values):
        headers = [(n, v) for n, v in headers if not (_BAD_HEADER_NAME.search(n) or _BAD_HEADER_VALUE.search(v))]
    if response.status in (204, 304):  # No body follows, whatever length is declared.
        headers = [header for header in headers if header[0] != b"content-length"]
    body = _Body(response)
    encoding = dict(headers).get(b"content-encoding") if b"content-encoding" in names else None
    if encoding and is_compressed(encoding) and (decode or response.status >= 400):
        headers = [header for header in headers if header[0] not in (b"content-encoding", b"content-length")]
        body = _InflatedBody(response, encoding)
    return httpx.Response(response.status, headers=headers, stream=body)


class _Body(httpx.AsyncByteStream):
    """A class, not a generator: a wait for the next chunk can be cancelled and then taken up again."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self._reader = response.content

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            chunk = await self._reader.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, RuntimeError) as error:
            if chunk := aiohttp_internals.salvage(self._reader):
                return chunk
            raise httpx.ReadError(type(error).__name__) from None
        if not chunk:
            raise StopAsyncIteration
        return chunk

    async def aclose(self) -> None:
        """Never suspends. A connection whose response was read to its end is back in the pool already."""
        self._response.close()


class _InflatedBody(_Body):
    def __init__(self, response: aiohttp.ClientResponse, encoding: bytes) -> None:
        super().__init__(response)
        self._encoding = encoding
        self._inflater: Inflater | None = None
        self._pieces: Iterator[bytes] = iter(())

    async def __anext__(self) -> bytes:
        try:
            while True:
                await asyncio.sleep(0)  # One small read may inflate to many pieces.
                if (piece := next(self._pieces, None)) is None:
                    chunk = await super().__anext__()
                    self._inflater = self._inflater or Inflater(self._encoding)
                    self._pieces = self._inflater.feed(chunk)
                elif piece:
                    return piece
        except StopAsyncIteration:
            if self._inflater and not self._inflater.is_finished:
                raise httpx.ReadError("its compressed data is cut short") from None
            raise
        except BadEncoding as error:
            raise httpx.DecodingError(str(error)) from None
