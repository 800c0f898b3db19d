"""One request and its response, on a connection that goes back to its pool if both came to their end."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, AsyncIterator

import httpx

from gateway.model.codes import Refusal
from gateway.model.failure import Headers
from gateway.upstream.connection import READ_BYTES, Connection
from gateway.upstream.contract import FlowingBody, Parts, Receiver
from gateway.upstream.pool import Pool

# A body up to this size goes out in one write with its head, and a larger one in pieces as the upstream takes them.
_PIECE_BYTES = 512 * 1024


class RoundTrip(FlowingBody):
    """Sends a request, and is then its response's body."""

    def __init__(self, connection: Connection, pool: Pool, *, expects_body: bool) -> None:
        self._loop = asyncio.get_running_loop()
        # None once the response has ended, in whatever way.
        self._connection: Connection | None = connection
        self._pool = pool
        self._parser = connection.parser
        self._parser.begin(expects_body=expects_body)
        self._upload: asyncio.Task[None] | None = None
        self._is_sent = True
        # Gives None if the response broke before its head.
        self.head: asyncio.Future[tuple[int, Headers] | None] = self._loop.create_future()
        self._receiver: Receiver | None = None
        self._is_paused = False
        self._unread = b""
        # Why it broke. An exception, once raised, would refer back to this object through its frames.
        self.breakage = ""
        connection.reader = self

    def send(self, head: bytes, body: Parts | AsyncIterable[bytes], *, chunked: bool) -> None:
        connection = self._connection
        assert connection
        if isinstance(body, tuple) and sum(map(len, body)) <= _PIECE_BYTES:
            connection.write(head, *body)
            if not connection.transport.get_write_buffer_size():
                return
            body = ()  # The event loop has the rest, and the task below only waits for that to go.
        else:
            connection.write(head)
        connection.keep_spare()
        self._is_sent = False
        pieces = _in_pieces(body) if isinstance(body, tuple) else _in_chunks(body) if chunked else body
        # In a task of its own, as the upstream may answer before it has read it all.
        self._upload = self._loop.create_task(self._write_all(connection, pieces))

    async def _write_all(self, connection: Connection, pieces: AsyncIterable[bytes | memoryview]) -> None:
        # If the client breaks off, the request's own task hears of it too.
        with contextlib.suppress(OSError, Refusal):
            await connection.drain()
            async for piece in pieces:
                connection.write(piece)
                await connection.drain()
            self._is_sent = True
        connection.close_spare()

    def feed(self, data: bytes) -> None:
        parser = self._parser
        body = parser.feed(data)
        if self._receiver and body and not (self._unread or self._is_paused or parser.is_whole or parser.flaw):
            self._receiver.body_received(body, False)
            return
        self._unread += body
        if not (self._receiver or self.head.done()) and parser.status:
            self.head.set_result((parser.status, parser.headers))
        if parser.is_whole:
            self._let_go(is_reusable=parser.is_reusable)
        elif parser.flaw:
            self.breakage = parser.flaw
            self._let_go(is_reusable=False)
        if self._receiver:
            self._pass_on()
        elif self._connection and len(self._unread) > READ_BYTES:
            self._connection.pause_reading()

    def connection_ended(self, ending: type[Exception]) -> None:
        assert self._connection
        if not (self._parser.ends_with_connection and ending is EOFError):  # A reset does not end a body.
            self.breakage = "closed early" if ending is EOFError else ending.__name__
        if self._connection.idle_since is not None and not self._parser.has_begun:
            self._pool.empty()  # Whatever made the upstream forget this one has probably met its peers too.
        self._let_go(is_reusable=False)
        self._pass_on()

    def flow_to(self, receiver: Receiver) -> None:
        self._receiver = receiver
        if self._connection and len(self._unread) > READ_BYTES and not self._is_paused:
            self._connection.resume_reading()
        self._pass_on()

    def pause(self) -> None:
        self._is_paused = True
        if self._connection:
            self._connection.pause_reading()

    def resume(self) -> None:
        self._is_paused = False
        if self._connection:
            self._connection.resume_reading()
        if self._unread or not self._connection:
            self._loop.call_soon(self._pass_on)

    def close(self) -> None:
        self._receiver, self._unread = None, b""
        self._let_go(is_reusable=False)

    def _pass_on(self) -> None:
        receiver = self._receiver
        if not receiver or self._is_paused:
            return
        chunk, self._unread = self._unread, b""
        if self._connection:
            if chunk:
                receiver.body_received(chunk, False)
        elif not self.breakage:
            self._receiver = None
            receiver.body_received(chunk, True)
        elif chunk:
            receiver.body_received(chunk, False)
            self._pass_on()  # The receiver may have paused or closed.
        else:
            self._receiver = None
            receiver.body_broke(httpx.ReadError(self.breakage))

    def _let_go(self, *, is_reusable: bool) -> None:
        connection, self._connection = self._connection, None
        if not connection:
            return
        # With part of this request unsent, the next would land in the middle of it.
        if is_reusable and self._is_sent and not connection.transport.get_write_buffer_size():
            self._pool.put(connection, self._loop)
        else:
            connection.close()
        if self._upload:
            connection.close_spare()
            self._upload.cancel()
            self._upload = None  # Its traceback refers to the body, and back to this object.
        if not self.head.done():
            self.head.set_result(None)


async def _in_pieces(body: Parts) -> AsyncIterator[memoryview]:
    for part in body:
        for start in range(0, len(part), _PIECE_BYTES):
            yield memoryview(part)[start : start + _PIECE_BYTES]


async def _in_chunks(body: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    async for piece in body:
        if piece:
            yield b"%x\r\n%s\r\n" % (len(piece), piece)
    yield b"0\r\n\r\n"
