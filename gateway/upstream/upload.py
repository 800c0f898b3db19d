"""A request body too large to keep, passed on as it arrives."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

import httpx


class Upload(httpx.AsyncByteStream):
    def __init__(
        self,
        start: bytes,
        read: Callable[[], Awaitable[tuple[bytes, bool]]],
        length: bytes | None,
        *,
        on_sent: Callable[[], None],
    ) -> None:
        """*read* gives the next piece, and whether more follows."""
        self._start = start
        self._read = read
        self._on_sent = on_sent
        self.length = length
        # When the upstream last took a piece.
        self.sent_at: float | None = None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        loop = asyncio.get_running_loop()
        self.sent_at = loop.time()
        chunk, self._start, more = self._start, b"", True
        yield chunk
        while more:
            chunk, more = await self._read()
            self.sent_at = loop.time()
            yield chunk
        self._on_sent()
