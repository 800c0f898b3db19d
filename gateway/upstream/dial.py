"""Makes connections to one origin: the socket, a proxy's tunnel and TLS.

Messages name only an exception's type, as its text may quote an address or a credential.
"""

import asyncio
import base64
import errno
import socket
import ssl
from collections.abc import Callable

import aiohappyeyeballs
import httpx

from gateway.config.values import OFF
from gateway.upstream.backlog import Backlog, limit_unsent
from gateway.upstream.connection import READ_BYTES, Connection
from gateway.upstream.contract import Misconfigured, OutOfDescriptors
from gateway.upstream.resolver import Addresses, Resolver
from gateway.upstream.response_parser import ResponseParser
from gateway.upstream.tls import TlsSession

# A handshake takes milliseconds of CPU. Thousands at once would stall every stream, and then all time out together.
_DIALS_PER_TURN = 32
# RFC 8305's wait before the next address is tried as well.
_NEXT_ADDRESS_SECONDS = 0.25
_SILENCE_BEFORE_PROBES_SECONDS = 60
# Most prompts still leave in one write.
_KERNEL_UNSENT_BYTES = 512 * 1024
_DEFAULT_PORTS = {"http": 80, "https": 443}


class Dialler:
    def __init__(
        self,
        origin: httpx.URL,
        proxy: httpx.URL | None,
        trust: ssl.SSLContext | None,
        protocol: Callable[[TlsSession | None], Connection],
        backlog: Backlog,
    ) -> None:
        self._backlog = backlog
        self._protocol = protocol
        self._origin = origin
        self._proxy = proxy
        self._trust = trust
        self._resolver = Resolver((proxy or origin).raw_host, _port(proxy or origin))
        self._turn = asyncio.Semaphore(_DIALS_PER_TURN)

    async def dial(self, seconds: float) -> Connection:
        clock = asyncio.get_running_loop().time
        try:
            due_at = clock() + seconds
            async with _timeout(seconds):
                addresses = await self._resolver.addresses()
            seconds_left = due_at - clock()  # The wait for a turn is not the upstream's doing.
            async with self._turn:
                await asyncio.sleep(0)
            async with _timeout(seconds_left):
                return await self._connect(addresses)
        except (OSError, RuntimeError, UnicodeError) as error:
            # The error is part of a cycle. Its frames lead to their callers', and so to the request's body.
            error.__traceback__ = None
            raise _why_unreachable(error) from None

    async def _connect(self, addresses: Addresses) -> Connection:
        connected = await aiohappyeyeballs.start_connection(
            addresses, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS, socket_factory=self._new_socket
        )
        try:
            tls = None
            if self._proxy and self._proxy.scheme == "https":
                tls = await self._start_tls(connected, self._proxy, None)
            if self._origin.scheme == "https":
                if self._proxy:
                    await _open_tunnel(connected, tls, self._origin, self._proxy)
                tls = await self._start_tls(connected, self._origin, tls)
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: self._protocol(tls), sock=connected
            )
        except BaseException:
            connected.close()
            raise
        if connection.transport.is_closing():
            raise ConnectionResetError
        return connection

    def _new_socket(self, address: aiohappyeyeballs.AddrInfoType) -> socket.socket:
        made = _probed_socket(address)
        limit_unsent(made, _KERNEL_UNSENT_BYTES)
        self._backlog.allot_queue(made)
        return made

    async def _start_tls(self, connected: socket.socket, peer: httpx.URL, outer: TlsSession | None) -> TlsSession:
        assert self._trust
        tls, received = TlsSession(self._trust, peer.raw_host.decode(), outer), b""
        # The handshake's last message goes out with the first bytes that are written.
        while not tls.shake_hands(received):
            received = await _exchange(connected, tls.encrypt(b""))
        return tls


def proxy_authorization(proxy: httpx.URL) -> bytes:
    """A header line, or nothing."""
    credential = base64.b64encode(f"{proxy.username}:{proxy.password}".encode())
    return b"proxy-authorization: Basic %s\r\n" % credential if proxy.userinfo else b""


def _timeout(seconds: float) -> asyncio.Timeout:
    return asyncio.timeout(None if seconds == OFF else seconds)


def _port(url: httpx.URL) -> int:
    return url.port or _DEFAULT_PORTS[url.scheme]


def _probed_socket(address: aiohappyeyeballs.AddrInfoType) -> socket.socket:
    """Probes keep a NAT from forgetting a connection while a model thinks for minutes."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SILENCE_BEFORE_PROBES_SECONDS)
    return made


async def _exchange(connected: socket.socket, sent: bytes) -> bytes:
    loop = asyncio.get_running_loop()
    await loop.sock_sendall(connected, sent)
    if received := await loop.sock_recv(connected, READ_BYTES):
        return received
    raise ConnectionResetError


async def _open_tunnel(connected: socket.socket, tls: TlsSession | None, origin: httpx.URL, proxy: httpx.URL) -> None:
    authority = origin.netloc if origin.port else b"%s:%d" % (origin.netloc, _port(origin))
    unsent = b"CONNECT %s HTTP/1.1\r\nhost: %s\r\n%s\r\n" % (authority, authority, proxy_authorization(proxy))
    parser = ResponseParser()
    try:
        while not (parser.status or parser.flaw):
            received, unsent = await _exchange(connected, tls.encrypt(unsent) if tls else unsent), b""
            parser.feed(tls.decrypt(received) if tls else received)
    finally:
        parser.close()
    if not parser.status:
        raise httpx.ConnectError("the proxy's answer is not valid HTTP")
    if parser.status >= 300:
        raise (httpx.ConnectError if parser.status >= 500 else Misconfigured)(f"the proxy answered {parser.status}")


def _why_unreachable(error: Exception) -> httpx.RequestError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return Misconfigured("its certificate was not accepted; SSL_CERT_FILE names the authorities to trust")
    if isinstance(error, ssl.SSLError):
        return Misconfigured("the TLS handshake failed; check that the upstream speaks https")
    if isinstance(error, TimeoutError):
        return httpx.ConnectTimeout(type(error).__name__)
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return OutOfDescriptors("the gateway is out of file descriptors")
    return httpx.ConnectError(type(error).__name__)
