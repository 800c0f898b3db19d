"""The contract between the relay and the transport: httpx's request and stream, with what a proxy adds to them."""

import functools
from abc import ABC, abstractmethod
from typing import Protocol

import httpx

from gateway.model.failure import Headers

DESCRIBE_THE_ENCODED_BODY = frozenset({b"content-encoding", b"content-length"})
# A body that is known whole. In parts, so that changing one field of a large one takes no copy of the rest.
Parts = tuple[bytes | memoryview, ...]


class UpstreamRequest(httpx.Request):
    """It goes out exactly as given. httpx's own views of it, which normalise, are made only if they are asked for."""

    def __init__(
        self,
        method: str,
        origin: str,
        target: bytes,
        header_lines: Headers,
        body: Parts | httpx.AsyncByteStream,
        *,
        connect_seconds: float,
        decodes: bool,
    ) -> None:
        self.method = method
        self.origin = origin
        # The path and the query.
        self.target = target
        # Names are in lower case. The transport adds the host, and the length of a body in parts.
        self.header_lines = header_lines
        self.body = body
        self.connect_seconds = connect_seconds
        # Whether a compressed success is inflated. An error always is.
        self.decodes = decodes
        self.extensions = {}

    @functools.cached_property
    def url(self) -> httpx.URL:  # type: ignore[override]
        return httpx.URL(self.origin + self.target.decode("latin-1"))

    @functools.cached_property
    def headers(self) -> httpx.Headers:  # type: ignore[override]
        return httpx.Headers(self.header_lines)

    @functools.cached_property
    def stream(self) -> httpx.AsyncByteStream:  # type: ignore[override]
        return httpx.ByteStream(b"".join(self.body)) if isinstance(self.body, tuple) else self.body


class Receiver(Protocol):
    """Is called straight from the socket's callback, and may pause or close the body from there."""

    def body_received(self, chunk: bytes, is_last: bool) -> None:
        """*chunk* is empty only if it is the last. After the last, the body is whole and nothing more is called."""

    def body_broke(self, error: httpx.RequestError) -> None:
        """Comes after all the bytes that came before it."""


class FlowingBody(httpx.AsyncByteStream, ABC):
    """A response's body that is pushed to its receiver, so that an event wakes no task."""

    @abstractmethod
    def flow_to(self, receiver: Receiver) -> None:
        """What has arrived already is passed on before this returns."""

    @abstractmethod
    def pause(self) -> None:
        """Nothing is passed on until `resume`, not even the end or a break."""

    @abstractmethod
    def resume(self) -> None:
        """Never calls the receiver before it returns."""

    @abstractmethod
    def close(self) -> None:
        """The receiver is not called again, and is let go of."""


class UpstreamResponse(httpx.Response):
    stream: FlowingBody

    def __init__(self, status_code: int, header_lines: Headers, stream: FlowingBody) -> None:
        self.status_code = status_code
        # Names are in lower case, and every line is fit to be sent on.
        self.header_lines = header_lines
        self.stream = stream

    @functools.cached_property
    def headers(self) -> httpx.Headers:  # type: ignore[override]
        return httpx.Headers(self.header_lines)


class Transport(httpx.AsyncBaseTransport, ABC):
    @abstractmethod
    async def handle_async_request(self, request: UpstreamRequest) -> UpstreamResponse:  # type: ignore[override]
        """Returns at the response's head. An httpx.ConnectError or ConnectTimeout means that nothing was sent."""


class Misconfigured(httpx.ConnectError):
    """No connection was made, and another try would end the same way."""


class OutOfDescriptors(httpx.ConnectError):
    """No connection was made, for a reason that is this process's and not the upstream's."""
