"""Every use of aiohttp's private API. tests/test_transport.py holds the failure that each one prevents."""

import asyncio
import functools
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler


class _Handler(ResponseHandler):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        # Otherwise the TLS layer reads ahead of a paused reader, and drops that when the peer closes.
        if set_limits := getattr(transport, "set_read_buffer_limits", None):
            set_limits(1, 0)

    def pause_reading(self) -> None:
        # The parser is left running: input that it put aside would be lost with the connection.
        # It decompresses nothing, so what it can add is bounded by one read.
        self._reading_paused = True
        self._pause_transport_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        # aiohttp calls this for every chunk that it hands out, and would run the parser again for each event.
        if self._reading_paused:
            super().resume_reading(resume_parser=False)

    def close(self) -> None:
        # A graceful close waits for a peer that may never read or answer.
        self.abort()

    def set_exception(self, exc: BaseException, *cause: Any) -> None:
        # After a malformed chunk, the body's reader would wait for ever.
        self._fail_unfinished_body()
        super().set_exception(exc, *cause)

    def connection_lost(self, exc: BaseException | None) -> None:
        # A body that ends with its connection would count as whole even after a reset.
        if exc is not None:
            self._fail_unfinished_body()
        super().connection_lost(exc)

    def _fail_unfinished_body(self) -> None:
        if self._payload is not None and not self._payload.is_eof() and self._payload.exception() is None:
            self._payload.set_exception(aiohttp.ClientPayloadError())


def harden(session: aiohttp.ClientSession) -> None:
    assert session.connector is not None
    handler: type[ResponseHandler] = _Handler
    session.connector._factory = functools.partial(handler, loop=asyncio.get_running_loop())
    # aiohttp would send a GET, PUT or DELETE again by itself, outside the retry policy.
    session._retry_connection = False


def salvage(reader: aiohttp.StreamReader) -> bytes:
    """What arrived before an error, which aiohttp would raise ahead of it."""
    unread = b"".join(reader._buffer)[reader._buffer_offset :]
    reader._buffer.clear()
    return unread
