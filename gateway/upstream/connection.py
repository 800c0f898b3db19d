"""One connection to an upstream: bytes in and out, through TLS if there is any."""

import asyncio
import contextlib
import socket
from typing import Protocol, cast

from gateway.upstream.backlog import Backlog
from gateway.upstream.read_quota import ReadQuota
from gateway.upstream.response_parser import ResponseParser
from gateway.upstream.tls import RECORD_BYTES, TlsSession

READ_BYTES = 64 * 1024


class Reader(Protocol):
    def feed(self, data: bytes) -> None: ...

    def connection_ended(self, ending: type[Exception]) -> None:
        """*ending* is EOFError if the peer closed in good order."""


class Connection(asyncio.Protocol):
    __slots__ = (
        "_backlog",
        "_drained",
        "_is_paused",
        "_quota",
        "_spare",
        "_tls",
        "idle_since",
        "parser",
        "reader",
        "transport",
    )

    transport: asyncio.Transport
    parser: ResponseParser

    def __init__(self, tls: TlsSession | None, quota: ReadQuota, backlog: Backlog) -> None:
        self._tls = tls
        self._quota = quota
        self._backlog = backlog
        self._is_paused = False
        self._drained: asyncio.Future[None] | None = None
        self._spare: socket.socket | None = None
        self.reader: Reader | None = None
        # None until it has been in the pool.
        self.idle_since: float | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(0)
        self.parser = ResponseParser()

    def data_received(self, data: bytes) -> None:
        self._quota.note_read(self)
        if tls := self._tls:
            data = tls.decrypt(data)
        if not data:
            self.write(b"")  # TLS may have an answer of its own to give.
        elif self.reader:
            self.reader.feed(data)
        else:
            self.close()  # It would be taken for the next request's answer.
        if tls and tls.ending:
            self._end(tls.ending)

    def pause_reading(self) -> None:
        self._is_paused = True
        self._backlog.add(self.transport)
        self.transport.pause_reading()

    def resume_reading(self) -> None:
        self._is_paused = False
        self._backlog.remove(self.transport)
        self.transport.resume_reading()

    def sit_out(self, sits_out: bool) -> None:
        if sits_out:
            self.transport.pause_reading()
        elif not self._is_paused:
            self.transport.resume_reading()

    def eof_received(self) -> None:
        self._end(EOFError)

    def connection_lost(self, exc: Exception | None) -> None:
        with contextlib.suppress(OSError):
            while self._spare and (data := self._spare.recv(READ_BYTES)):
                self.data_received(data)
        self._end(type(exc) if exc else EOFError)
        self.parser.close()
        self._tls = None

    def _end(self, ending: type[Exception]) -> None:
        if self.reader:
            self.reader.connection_ended(ending)
        self.close()

    def close(self) -> None:
        self.reader = None
        self._backlog.remove(self.transport)
        self.close_spare()
        self.transport.abort()  # A graceful close waits for a peer that may never read.

    def write(self, *parts: bytes | memoryview) -> None:
        if self.transport.is_closing():
            return
        if sum(map(len, parts)) <= RECORD_BYTES:
            data = b"".join(parts)
            self.transport.write(self._tls.encrypt(data) if self._tls else data)
        else:
            self.transport.writelines(self._tls.encrypt_in_records(parts) if self._tls else parts)

    def pause_writing(self) -> None:
        self._drained = asyncio.get_running_loop().create_future()

    def resume_writing(self) -> None:
        if self._drained and not self._drained.done():
            self._drained.set_result(None)
        self._drained = None

    async def drain(self) -> None:
        """Waits until all is sent. If the connection is lost first, its reader has to cancel the wait."""
        if self.transport.is_closing():
            self.pause_writing()
        if self._drained:
            await self._drained

    def keep_spare(self) -> None:
        """A server that refuses a large body answers and resets. The event loop closes a socket at the first write
        that fails, with that answer unread, so a second descriptor is kept to read it from."""
        if not self.transport.is_closing():
            with contextlib.suppress(OSError):
                self._spare = self.transport.get_extra_info("socket").dup()

    def close_spare(self) -> None:
        if self._spare:
            self._spare.close()
            self._spare = None
