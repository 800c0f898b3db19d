"""Cuts a response into whole frames, the same ones wherever its reads happen to end."""

import re
from typing import Protocol

from sse_starlette import ServerSentEvent

from gateway.dialects.jsontext import dumps, loads_or_none

# A frame's event name and payload; the payload of a comment is None.
Fields = tuple[bytes, bytes | None]
# Names for payloads that came outside an SSE `data:` field. No real event's name has a newline.
BARE = b"\nbare"
ELEMENT = b"\nelement"

_BOM = b"\xef\xbb\xbf"
# What may precede the first bytes that tell a framing.
PADDING = _BOM + b" \t\r\n"
_SSE_STARTS = (b"data:", b"event:", b"id:", b"retry:", b"error:", b":")
# A blank line. After LF, a CR may yet be half of a CRLF, so it needs the byte that follows.
_BLANK_LINE = re.compile(rb"\n\n|\r\r|\n\r\n|\n\r(?=[^\n])")
_NAME_LINE = re.compile(rb"event: ([^\r\n]*)\r?\n").fullmatch


class Framer(Protocol):
    pending: bytearray

    def feed(self, chunk: bytes) -> list[bytes]: ...

    def fields(self, frame: bytes) -> Fields: ...


class SseFramer:
    __slots__ = ("pending",)

    def __init__(self) -> None:
        self.pending = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        if self.pending:
            return self._finish_pending(chunk)
        if 13 not in chunk:
            end = b"\n\n"
        elif chunk.count(13) == chunk.count(10) == chunk.count(b"\r\n"):
            end = b"\r\n\r\n"
        else:
            return self._split_mixed(chunk)
        *frames, rest = chunk.split(end)
        if rest:
            self.pending += rest
        elif len(frames) == 1:
            return [chunk]
        return [frame + end for frame in frames]

    def _finish_pending(self, chunk: bytes) -> list[bytes]:
        # Searching only what is new keeps a 20 MB event linear.
        tail = bytes(self.pending[-2:])
        blank = _BLANK_LINE.search(tail + chunk) if 10 in chunk or 13 in chunk or 13 in tail else None
        if not blank:
            self.pending += chunk
            return []
        end = blank.end() - len(tail)
        frame, self.pending = b"".join((self.pending, chunk[:end])), bytearray()
        return [frame, *self.feed(chunk[end:])]

    def _split_mixed(self, chunk: bytes) -> list[bytes]:
        frames, start = [], 0
        for blank in _BLANK_LINE.finditer(chunk):
            frames.append(chunk[start : blank.end()])
            start = blank.end()
        self.pending += chunk[start:]
        return frames

    def fields(self, frame: bytes) -> Fields:
        # Nearly every frame is one data line, perhaps under a name.
        before, found, payload = frame.rstrip(b"\r\n").partition(b"data: ")
        if found and 10 not in payload and 13 not in payload:
            if not before:
                return b"", payload
            if name_line := _NAME_LINE(before):
                return name_line[1], payload
        name, data, other = b"", [], []
        for line in frame.splitlines():
            field, _, value = line.removeprefix(_BOM).partition(b":")
            if field == b"data":
                data.append(value.removeprefix(b" "))
            elif field == b"event":
                name = value.removeprefix(b" ")
            elif field == b"error":  # Older llama.cpp.
                error = value if loads_or_none(value) else dumps({"message": value.strip().decode(errors="replace")})
                return BARE, b'{"error":%s}' % error
            elif field.strip() not in (b"", b"id", b"retry"):
                other.append(line)
        if data:
            return name, b"\n".join(data)
        return (BARE, b"\n".join(other)) if other else (name, None)


class ArrayFramer:
    """A streamed JSON array: each frame is an object with the `[` or `,` that precedes it."""

    __slots__ = ("_depth", "_in_string", "_scanned", "pending")
    _STRUCTURE = re.compile(rb'[^"{}]*+(?:"(?:[^"\\]++|\\.)*+"[^"{}]*+)*+', re.DOTALL)
    _STRING = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)

    def __init__(self) -> None:
        self.pending = bytearray()
        self._scanned = self._depth = 0
        self._in_string = False

    def feed(self, chunk: bytes) -> list[bytes]:
        pending = self.pending
        pending += chunk
        frames, start, position = [], 0, self._scanned
        while match := (self._STRING if self._in_string else self._STRUCTURE).match(pending, position):
            position = match.end()
            mark = bytes(pending[position : position + 1])
            if mark in (b"", b"\\"):
                break
            position += 1
            if mark == b'"':
                self._in_string = not self._in_string
            elif mark == b"{":
                self._depth += 1
            elif (depth := self._depth - 1) > 0:
                self._depth = depth
            else:
                frames.append(bytes(pending[start:position]))
                start, self._depth = position, 0
        del pending[:start]
        self._scanned = position - start
        return frames

    def fields(self, frame: bytes) -> Fields:
        payload = frame.lstrip(PADDING + b"[],")
        return ELEMENT, payload or None


class DocumentFramer:
    """A body of one event, which is whole only at its end."""

    __slots__ = ("pending",)

    def __init__(self) -> None:
        self.pending = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        self.pending += chunk
        return []

    def fields(self, frame: bytes) -> Fields:
        return BARE, frame.lstrip(PADDING) or None


def choose_framer(start: bytes, *, arrays_stream: bool) -> Framer | None:
    """The framing that a body's first bytes after any PADDING show, or None while they could be either."""
    if start.startswith(_SSE_STARTS):
        return SseFramer()
    if len(start) < 6 and any(field.startswith(start) for field in _SSE_STARTS):
        return None
    return ArrayFramer() if arrays_stream and start.startswith(b"[") else DocumentFramer()


def encode_event(payload: bytes, name: str | None = None) -> bytes:
    return ServerSentEvent(payload.decode(), event=name, sep="\n").encode()
