"""TLS as a function of bytes.

The event loop's own layer costs more for each read, reads ahead of a paused reader, and keeps buffers as large as
the largest read and write for as long as a connection lives.
"""

import contextlib
import ssl
from collections.abc import Iterable

# The most that one record holds. OpenSSL's buffers never shrink, so they are given no more than this at a time.
RECORD_BYTES = 16 * 1024


class TlsSession:
    """*outer* is the session with a proxy, inside which this one runs."""

    __slots__ = ("_has_read", "_incoming", "_outer", "_outgoing", "_ssl", "ending")

    def __init__(self, context: ssl.SSLContext, host: str, outer: "TlsSession | None") -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host.rstrip("."))
        self._outer = outer
        self._has_read = False
        # How the session ended, if it has: EOFError stands for the peer's goodbye.
        self.ending: type[Exception] | None = None

    def shake_hands(self, received: bytes) -> bool:
        """Whether the handshake is done. Either way, `encrypt` has the next bytes to send."""
        self._incoming.write(self._outer.decrypt(received) if self._outer else received)
        try:
            self._ssl.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def encrypt(self, plain: bytes | memoryview) -> bytes:
        """For about one record at most. Includes whatever the session itself has to say."""
        if plain:
            self._ssl.write(plain)
        return self._outer.encrypt(self._outgoing.read()) if self._outer else self._outgoing.read()

    def encrypt_in_records(self, parts: Iterable[bytes | memoryview]) -> list[bytes]:
        return [self.encrypt(record) for part in parts for record in _in_records(part)]

    def decrypt(self, received: bytes) -> bytes:
        """All that came before the ending, if there is one."""
        if outer := self._outer:
            received = outer.decrypt(received)
        incoming, records = self._incoming, []
        for part in (received,) if len(received) <= RECORD_BYTES else _in_records(received):
            incoming.write(part)
            try:
                while incoming.pending and not self.ending:
                    records.append(record := self._ssl.read(RECORD_BYTES))
                    if not record:
                        self.ending = EOFError
            except ssl.SSLWantReadError:
                continue
            except ssl.SSLError as error:
                self.ending = type(error)
        if records and not self._has_read:
            self._has_read = True
            # Reading session tickets leaves OpenSSL with a write buffer of 16 KB, which any write frees.
            with contextlib.suppress(ssl.SSLError):
                self._ssl.write(b"")
        if outer:
            self.ending = self.ending or outer.ending
        return b"".join(records)


def _in_records(data: bytes | memoryview) -> list[memoryview]:
    view = memoryview(data)
    return [view[start : start + RECORD_BYTES] for start in range(0, len(view), RECORD_BYTES)]
