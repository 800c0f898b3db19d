"""A client that sends exactly the bytes that a test gives it, and reads only when it is told to."""

import asyncio
import contextlib
import json
import socket
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import httptools

CHAT = "/v1/chat/completions"
STREAMED = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "Hello"}]}
WHOLE = {**STREAMED, "stream": False}


def request(document=STREAMED, *, method="POST", path=CHAT, headers=(), version="1.1"):
    """*document* may be bytes. A header whose value is None is left out."""
    body = document if isinstance(document, bytes) else json.dumps(document).encode()
    fields = {"host": "localhost", "content-length": len(body), **dict(headers)}
    lines = [f"{name}: {value}" for name, value in fields.items() if value is not None]
    return "\r\n".join([f"{method} {path} HTTP/{version}", *lines, "", ""]).encode("latin-1") + body


@dataclass
class Response:
    status: int = 0
    headers: dict = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    is_whole: bool = False

    @property
    def code(self):
        return json.loads(self.body)["error"]["code"]


class WireClient:
    def __init__(self, connection):
        self._socket = connection
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self.responses = []
        # "closed" or "reset", once reading has come to that.
        self.ending = None

    async def send(self, data):
        await self._loop.sock_sendall(self._socket, data)

    async def read(self):
        try:
            data = await self._loop.sock_recv(self._socket, 2**16)
        except ConnectionResetError:
            self.ending = "reset"
        else:
            self._parser.feed_data(data)
            self.ending = None if data else "closed"

    async def read_until(self, condition):
        """Or until the connection ends."""
        async with asyncio.timeout(20):
            while not (self.ending or condition()):
                await self.read()

    async def read_to_end(self):
        await self.read_until(lambda: False)
        return self.responses

    async def response(self, number=1):
        await self.read_until(lambda: len(self.responses) >= number and self.responses[number - 1].is_whole)
        return self.responses[number - 1]

    async def first_bytes(self):
        await self.read_until(lambda: self.responses and self.responses[-1].body)

    def close(self):
        self._socket.close()

    def on_message_begin(self):
        self.responses.append(Response())

    def on_header(self, name, value):
        self.responses[-1].headers[name.decode().lower()] = value.decode()

    def on_headers_complete(self):
        self.responses[-1].status = self._parser.get_status_code()

    def on_body(self, body):
        self.responses[-1].body += body

    def on_message_complete(self):
        self.responses[-1].is_whole = True


@contextlib.asynccontextmanager
async def connected(gateway, first=b""):
    with socket.socket() as connection:
        # Left alone, the kernel would take megabytes on behalf of a client that reads nothing.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, ("127.0.0.1", urlsplit(gateway.url).port))
        client = WireClient(connection)
        await client.send(first)
        yield client


async def exchange(gateway, data):
    async with connected(gateway, data) as client:
        return await client.response()
