"""A client's connection. It builds on uvicorn's private API; tests/test_connections.py covers each use."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from gateway.dialects.errors import Failure
from gateway.dialects.jsontext import dumps
from gateway.dialects.vendors import ERROR_SHAPES

MAX_HEAD_BYTES = 64 * 1024
# Past this many requests waiting their turn, a connection is not read until some are answered.
_MAX_PIPELINED = 8


@dataclass(frozen=True, slots=True)
class Patience:
    """How long a client may keep the gateway waiting."""

    # Longer than a load balancer's usual 60 s, so that it never reuses a connection as it closes.
    idle_seconds: float = 75
    head_seconds: float = 30
    # In each such span a body has to bring this much: a twentieth of what a 56k modem would.
    body_seconds: float = 60
    body_bytes: int = 16 * 1024
    unread_seconds: float = 300
    sweep_seconds: float = 2


class _Reading(Enum):
    NOTHING = auto()
    HEAD = auto()
    BODY = auto()


class ClientConnection(HttpToolsProtocol):
    on_lost: Callable[[], None] | None = None
    is_lost = False
    _reading = _Reading.NOTHING
    # Bytes of the head, or of the body in its current span.
    _received = 0
    _head_reads = 0
    # uvicorn's own `cycle` is the latest request, which in a pipeline is not the one being answered.
    _running: RequestResponseCycle | None = None
    _upgrade_head: bytes | None = None
    # Set by `sweep`, and cleared by any sign of life, so that requests themselves read no clock.
    _waiting_since: float | None = None
    _blocked: tuple[int, float] | None = None

    def abort(self) -> None:
        """Ends the connection after what was written, without the ending that a whole response has."""
        self.transport.close()
        self._disconnect_running()

    def _disconnect_running(self) -> None:
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self.is_lost = True
        self._disconnect_running()
        if self.on_lost:
            self.on_lost()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        was_in_head = self._reading is _Reading.HEAD
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._ignore_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            if self._received > MAX_HEAD_BYTES and self._reading is _Reading.HEAD:
                self._refuse_head()
            else:
                self._refuse(400, "invalid_request", "the request is not valid HTTP/1.1")
        else:
            # The parser keeps an unfinished header to itself, so whole reads are counted as well.
            self._head_reads = self._head_reads + len(data) if was_in_head and self._reading is _Reading.HEAD else 0
            if self._head_reads > MAX_HEAD_BYTES:
                self._refuse_head()

    def _ignore_upgrade(self, rest: bytes) -> None:
        """httptools stops at an upgrade's head, so the request is parsed again as an ordinary one."""
        head, self._upgrade_head = self._upgrade_head, None
        if head is None:
            self._refuse(400, "invalid_request", "the gateway is not a forward proxy")
            return
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(head + rest)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["connection"] = self  # type: ignore[typeddict-unknown-key]
        self._begin(_Reading.HEAD)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._received += len(name) + len(value) + 4
        if self._reading is _Reading.HEAD:  # Trailers would be added to a request that is already running.
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._received += len(self.url)
        if self._received > MAX_HEAD_BYTES:
            raise OverflowError
        if not self.parser.should_upgrade():
            self._begin(_Reading.BODY)
            super().on_headers_complete()
        elif (method := self.parser.get_method()) != b"CONNECT":
            lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
            lines += (b"%s: %s" % header for header in self.headers if not header[0].endswith(b"connection"))
            self._upgrade_head = b"\r\n".join([*lines, b"", b""])

    def on_body(self, body: bytes) -> None:
        self._received += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._reading is _Reading.BODY:
            super().on_message_complete()
            # A connection that is not being read hides its client's departure.
            if len(self.pipeline) < _MAX_PIPELINED:
                self.flow.resume_reading()
        self._begin(_Reading.NOTHING)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._blocked = None

    def _begin(self, reading: _Reading) -> None:
        self._reading, self._received, self._waiting_since = reading, 0, None

    def sweep(self, now: float, patience: Patience) -> None:
        """Drops the connection if its client has kept it waiting for too long."""
        unsent = self.transport.get_write_buffer_size()
        if not unsent or self._blocked is None or unsent < self._blocked[0]:
            self._blocked = (unsent, now) if unsent else None
        elif now - self._blocked[1] >= patience.unread_seconds:
            self.transport.abort()
        is_answering = self.cycle is not None and not self.cycle.response_complete
        if self._reading is _Reading.BODY:
            limit = patience.body_seconds
            is_excused = self.flow.read_paused or self._received >= patience.body_bytes
        else:
            limit = patience.head_seconds if self._reading is _Reading.HEAD else patience.idle_seconds
            is_excused = is_answering
        if is_excused or self._waiting_since is None:
            self._waiting_since = now
            if self._reading is _Reading.BODY:
                self._received = 0
        elif now - self._waiting_since >= limit:
            self.transport.close()

    def _refuse_head(self) -> None:
        self._refuse(431, "request_too_large", f"the request's headers passed {MAX_HEAD_BYTES // 1024}KiB")

    def _refuse(self, status: int, code: str, message: str) -> None:
        if self._running is None or self._running.response_complete or not self._running.response_started:
            body = dumps(ERROR_SHAPES["openai"](Failure(status=status, code=code, message=f"{code}: {message}")))
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINE[status] + head + body)
        self.abort()
