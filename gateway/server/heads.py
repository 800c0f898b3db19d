"""A request's head in the other forms that its connection needs, and the response to one that cannot be taken."""

from typing import Any
from urllib.parse import unquote

from gateway.dialects.jsontext import dumps
from gateway.dialects.vendors import ERROR_SHAPES
from gateway.model.failure import Failure, Headers
from gateway.server.exchange import STATUS_LINES, Exchange


def without_upgrade(method: bytes, target: bytes, version: str, headers: Headers) -> bytes:
    lines = [b"%s %s HTTP/%s" % (method, target, version.encode())]
    for name, value in headers:
        is_option = name in (b"connection", b"proxy-connection")
        lines.append(name + b": " + (value.lower().replace(b"upgrade", b"declined") if is_option else value))
    return b"\r\n".join([*lines, b"", b""])


def asgi_scope(exchange: Exchange) -> dict[str, Any]:
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": exchange.version,
        "method": exchange.method,
        "path": unquote(exchange.raw_path),
        "raw_path": exchange.raw_path,
        "query_string": exchange.query,
        "headers": exchange.headers,
        "connection": exchange.connection,
    }


def refusal(status: int, code: str, message: str) -> bytes:
    body = dumps(ERROR_SHAPES["openai"](Failure(status=status, code=code, message=f"{code}: {message}")))
    head = b"\r\ncontent-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
    return STATUS_LINES[status] + head + body
