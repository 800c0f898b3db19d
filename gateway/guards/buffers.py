"""Counts the bytes that all requests hold in memory against one limit."""

from gateway.config.values import OFF, show_size
from gateway.model.codes import Refusal

_ALWAYS_HELD_BYTES = 256 * 1024
# Beyond the limit, for answers alone. One that is larger than all of it gets none, as reading it takes copies.
_RESERVE_SHARE = 0.25


class BufferPool:
    def __init__(self) -> None:
        # For all holders together, and for one.
        self.limit_bytes = self.buffer_limit_bytes = OFF
        self.used_bytes = 0
        # The part of that which lies in the kernel's queues.
        self.queued_bytes = 0

    @property
    def is_full(self) -> bool:
        return self.used_bytes >= self.limit_bytes


class Buffer:
    """One holder's share of the pool."""

    __slots__ = ("_pool", "size")

    def __init__(self, pool: BufferPool) -> None:
        self._pool = pool
        self.size = 0

    def check_request(self, size: float) -> None:
        self._check(size, "request_too_large", "the request body")
        self._check_pool(size)

    def hold_request(self, size: int) -> None:
        self.check_request(size)
        self.resize(size)

    def hold_upload(self, size: int) -> None:
        """The start of a body that is relayed unread, and so may be of any length."""
        self._check_pool(size)
        self.resize(size)

    def hold_response(self, size: int) -> None:
        self._check(size, "response_too_large", "a response, event or opening that has to be held whole")
        # A full pool turns new work away, not running streams: half an ordinary event always fits, a larger one may
        # use the reserve, and what the kernel queues for other clients, which nothing can refuse, takes none of it.
        if size > max(self.size, _ALWAYS_HELD_BYTES):
            reserve = self._pool.limit_bytes * _RESERVE_SHARE
            self._check_pool(size, beyond=self._pool.queued_bytes + (reserve if size <= reserve else 0))
        self.resize(size)

    def note_queued(self, size: int) -> None:
        """For a buffer that stands for a queue in the kernel."""
        self._pool.queued_bytes += size - self.size
        self.resize(size)

    def resize(self, size: int) -> None:
        self._pool.used_bytes += size - self.size
        self.size = size

    def _check(self, size: float, code: str, what: str) -> None:
        if size > (limit := self._pool.buffer_limit_bytes):
            raise Refusal(code, f"{what} passed {show_size(limit)}; GATEWAY_MAX_BODY_BYTES changes this limit")

    def _check_pool(self, size: float, *, beyond: float = 0) -> None:
        if self._pool.used_bytes + size - self.size > (limit := self._pool.limit_bytes) + beyond:
            raise Refusal(
                "overloaded",
                f"the gateway holds {show_size(limit)} already; GATEWAY_MAX_BUFFERED_BYTES changes this limit",
            )
