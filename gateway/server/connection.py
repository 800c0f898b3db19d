"""A client's connection. All use of uvicorn's private API is here, and test_connections.py covers it.

uvicorn runs the operations endpoints over ASGI. A proxied request is only an `Exchange`, which costs half as much.
"""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import httptools
import uvicorn
from starlette.types import ASGIApp, Message
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from gateway.guards.buffers import Buffer, BufferPool
from gateway.server import heads, sockets
from gateway.server.client_timeouts import BODY, HEAD, NOTHING, ClientTimeouts, Progress
from gateway.server.exchange import Exchange
from gateway.server.overload import Overload

MAX_HEAD_BYTES = 64 * 1024
# Once parsed, a short line takes twenty times its size.
MAX_HEADER_LINES = 1000
# One read can bring ten thousand requests.
MAX_PIPELINED = 32
# Just over one read of the event loop, so that a prompt of two reads arrives without a pause.
_UNREAD_BYTES = 256 * 1024


class ServerContext(ServerState):
    """What all connections have in common."""

    def __init__(
        self,
        answer: Callable[[Exchange], Awaitable[None]],
        operations: ASGIApp,
        buffers: BufferPool,
        overload: Overload,
    ) -> None:
        super().__init__()
        self.answer = answer
        self.buffers = buffers
        self.overload = overload
        self.is_draining = False
        self.config = uvicorn.Config(
            operations,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
        )


class ClientConnection(HttpToolsProtocol):
    __slots__ = (
        "_context",
        "_exchanges",
        "_incoming",
        "_is_answering",
        "_is_behind",
        "_is_last",
        "_is_refused",
        "_progress",
        "_resets",
        "_unread",
        "_unsent",
        "_upgrade_head",
        "expects_head",
        "port",
    )

    def __init__(self, context: ServerContext) -> None:
        super().__init__(context.config, context, {})
        self._context = context
        self.headers = []
        # Whether the connection is new, or a head has begun.
        self.expects_head = True
        # The requests whose responses have yet to end, oldest first; and the one whose body is arriving.
        self._exchanges: list[Exchange] = []
        self._incoming: Exchange | None = None
        self._is_answering = self._is_behind = self._is_last = self._is_refused = self._resets = False
        self._unsent, self._unread = Buffer(context.buffers), Buffer(context.buffers)
        self._progress = Progress()
        self._upgrade_head: bytes | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.port = self.server and self.server[1]
        # The kernel's buffer is slack enough: a client is behind as soon as a byte has to wait in ours.
        transport.set_write_buffer_limits(high=0)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unsent.resize(0)
        self._unread.resize(0)
        exchanges, self._exchanges, self._incoming = self._exchanges, [], None
        for exchange in exchanges:
            exchange.lose()

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._progress.unreported += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._ignore_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            if self._is_head_too_large():
                self._refuse_head()
            else:
                self._refuse(400, "invalid_request", "the request is not valid HTTP/1.1")
        else:
            if self._progress.unreported > MAX_HEAD_BYTES or len(self.headers) > MAX_HEADER_LINES:
                self._refuse_head()
            elif self._incoming or len(self._exchanges) > 1:
                self._pace_reading()

    def _is_head_too_large(self) -> bool:
        is_too_long = self._progress.reading is HEAD and self._progress.received > MAX_HEAD_BYTES
        return is_too_long or len(self.headers) > MAX_HEADER_LINES

    def _ignore_upgrade(self, rest: bytes) -> None:
        """httptools stops at an upgrade's head, so the request is parsed again as an ordinary one."""
        head, self._upgrade_head = self._upgrade_head, None
        if head is None:
            self._refuse(400, "invalid_request", "the gateway is not a forward proxy")
            return
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        self.data_received(head + rest)

    def on_message_begin(self) -> None:
        self.url, self.headers, self.expects_head = b"", [], True
        self._progress.begin(HEAD)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser = self.parser
        self._progress.received = len(self.url) + len(b"\r\n".join(map(b": ".join, self.headers)))
        if self._is_head_too_large() or len(self._exchanges) > MAX_PIPELINED:
            raise OverflowError
        method, version = parser.get_method(), parser.get_http_version()
        if not parser.should_upgrade():
            url = httptools.parse_url(self.url)
            if not url.path.isascii():
                raise ValueError
            keeps_alive = version != "1.0" and parser.should_keep_alive()
            # Trailers go to a list of their own, not to a request that is already running.
            headers, self.headers = self.headers, []
            self._incoming = Exchange(self, method.decode(), url.path, url.query or b"", version, headers, keeps_alive)
            self._exchanges.append(self._incoming)
            self.expects_head = False
            self._progress.begin(BODY)
            self._answer_next()
        elif method != b"CONNECT":
            self._upgrade_head = heads.without_upgrade(method, self.url, version, self.headers)

    def on_body(self, body: bytes) -> None:
        assert self._incoming
        self._progress.received += len(body)
        self._progress.unreported = 0
        self._incoming.receive(body)

    def on_message_complete(self) -> None:
        self._progress.begin(NOTHING)
        if exchange := self._incoming:
            self._incoming, exchange.has_whole_body = None, True
            exchange.wake_reader()
            if exchange.has_ended and not exchange.keeps_alive and not self._is_behind:
                self.transport.close()

    def _pace_reading(self) -> None:
        if self._incoming:
            self._incoming.wake_reader()
        unread = self._unread_bytes()
        if unread > _UNREAD_BYTES or (unread and self._context.buffers.is_full):
            self.flow.pause_reading()
        else:
            self.flow.resume_reading()

    def _unread_bytes(self) -> int:
        return sum(exchange.unread_bytes for exchange in self._exchanges)

    def body_was_taken(self) -> None:
        if self._unread.size:
            self._unread.resize(self._unread_bytes())
        if self.flow.read_paused and not self.transport.is_closing():
            self._pace_reading()

    def _answer_next(self) -> None:
        """Not while the client is behind, or one that never reads could pile up responses."""
        if self._exchanges and not (self._is_answering or self._is_behind or self.transport.is_closing()):
            self._is_answering = True
            self.tasks.add(self.loop.create_task(self._answer(self._exchanges[0])))

    async def _answer(self, exchange: Exchange) -> None:
        try:
            await self._context.answer(exchange)
        except Exception:
            self.logger.exception("a request could not be answered")
        finally:
            self.tasks.discard(asyncio.current_task(self.loop))
            exchange.watcher = None
            exchange.abort()

    async def answer_over_asgi(self, exchange: Exchange, app: ASGIApp) -> None:
        """For requests whose body means nothing."""
        if exchange.is_lost:
            return
        scope: Any = heads.asgi_scope(exchange) | {"server": self.server, "client": self.client, "scheme": self.scheme}
        cycle = self.cycle = RequestResponseCycle(
            scope=scope,
            transport=self.transport,
            flow=self.flow,
            logger=self.logger,
            access_logger=self.access_logger,
            access_log=False,
            default_headers=[],
            message_event=asyncio.Event(),
            expect_100_continue=False,
            keep_alive=exchange.settle_keep_alive(),
            on_response=exchange.end,
        )
        cycle.more_body, exchange.has_started = False, True
        cycle.message_event.set()

        async def send_without_chunks(message: Message) -> None:
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            cycle.chunked_encoding = False
            cycle.expected_content_length = len(message.get("body", b"")) if is_last else sys.maxsize
            await cycle.send(message)  # type: ignore[arg-type]

        async def run(scope: Any, receive: Any, send: Any) -> None:
            await app(scope, receive, send_without_chunks if exchange.version == "1.0" else send)

        await cycle.run_asgi(run)
        if self.cycle is cycle:
            self.cycle = None  # type: ignore[assignment]

    def send(self, data: bytes) -> None:
        if not self.transport.is_closing():
            held = self._unsent.size
            self.transport.write(data)
            if self._is_behind:  # The transport keeps all of *data* until its last byte has gone.
                self._unsent.resize(held + len(data))

    def pause_writing(self) -> None:
        super().pause_writing()
        self._is_behind = True
        self._unsent.resize(self.transport.get_write_buffer_size())
        if self._is_answering and self._exchanges:
            self._exchanges[0].is_behind = True

    def resume_writing(self) -> None:
        super().resume_writing()
        self._is_behind, self._progress.blocked = False, None
        self._unsent.resize(0)
        if not self._is_answering:
            self._move_on()
        elif self._exchanges:
            exchange = self._exchanges[0]
            exchange.is_behind = False
            if exchange.watcher:
                exchange.watcher.client_caught_up()

    def is_retiring(self) -> bool:
        return self._context.is_draining or self._context.overload.lacks_descriptors()

    def close_if_idle(self) -> None:
        if self._progress.reading is NOTHING and not (self._exchanges or self._is_behind):
            self.transport.close()

    def reset_on_close(self, resets: bool) -> None:
        """HTTP/1.0 ends a body by closing, so anything short of the whole has to end in a reset."""
        self._resets = resets
        sockets.reset_on_close(self.transport, resets)

    def response_ended(self) -> None:
        if self._exchanges:
            self._is_answering, self._is_last = False, not self._exchanges.pop(0).keeps_alive
            if self._progress.reading is NOTHING:
                self._progress.waiting_since = None
            self.body_was_taken()
            if not self._is_behind:
                self._move_on()

    def _move_on(self) -> None:
        """The kernel has all of the last response."""
        if not self._is_last:
            self._answer_next()
        elif not self.transport.is_closing():
            if self._resets:
                self.reset_on_close(False)
            if self._incoming and self._incoming.has_ended:
                # Closing on an unread body resets the connection, and an early refusal would be lost with it.
                self.transport.write_eof()
            else:
                self.transport.close()

    def sweep(self, now: float, timeouts: ClientTimeouts) -> None:
        """Drops the connection if its client has kept it waiting for too long, or has left unseen."""
        self._unread.resize(self._unread_bytes())
        unsent, is_paused = self.transport.get_write_buffer_size(), self.flow.read_paused
        is_held_up, is_answered = is_paused or len(self._exchanges) > 1, bool(self._exchanges or unsent)
        if self._progress.has_stopped_reading(now, timeouts, unsent=unsent) or (
            is_paused and sockets.has_peer_left(self.transport)
        ):
            self.transport.abort()
        elif self._progress.has_stopped_sending(now, timeouts, is_held_up=is_held_up, is_answered=is_answered):
            self.transport.close()

    def _refuse_head(self) -> None:
        limits = f"{MAX_HEAD_BYTES // 1024}KiB or {MAX_HEADER_LINES} lines"
        self._refuse(431, "request_too_large", f"the request's headers passed {limits}")

    def _refuse(self, status: int, code: str, message: str) -> None:
        self._is_refused = True
        # Behind another request, or after an answer to this one, the refusal would be misread.
        if self._exchanges == [self._incoming] and not self._exchanges[0].has_started:
            self._exchanges.pop().lose()
        elif self._exchanges or self._incoming or self._is_last:
            self.transport.close()
            return
        self.send(heads.refusal(status, code, message))
        if self._incoming:
            self.transport.close()
        elif not self.transport.is_closing():
            # Closing while the client still sends would lose the refusal in a reset. `sweep` ends the wait.
            self._progress.begin(HEAD)
            self.transport.write_eof()
