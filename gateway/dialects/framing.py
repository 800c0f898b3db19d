"""Cuts a response into whole frames, the same ones wherever its reads happen to end."""

import re
from codecs import BOM_UTF8

from sse_starlette import ServerSentEvent

from gateway.dialects.jsontext import dumps, loads_if_modest

# An event's name and its payload, which is empty in a comment.
Fields = tuple[bytes, bytes]
# A frame's bytes, and its fields.
Frame = tuple[bytes, bytes, bytes]
# Names for payloads that came outside an SSE `data:` field. No real event's name has a newline.
BARE = b"\nbare"
ELEMENT = b"\nelement"

# What may precede the first byte that tells a framing.
PADDING = BOM_UTF8 + b" \t\r\n"

# Nearly every frame is a comment or one data line, perhaps under a name and an id. Each of these finds a run of such
# frames with their fields, and then all the rest as one. They are so spelled because `re` is ten times as fast
# at skipping all but one character as at skipping all but two.
_USUAL_LF = re.compile(rb"((?:id:.*+\n)?+(?:event: ?+(.*+)\n)?+data: ?+(.++)\n\n|:.*+\n\n|(?s:.+))").findall
_USUAL_CRLF = re.compile(
    rb"((?:event: ?+(?=(.*)\r\n)[^\r]*+\r\n)?+data: ?+(?=(.+)\r\n)[^\r]*+\r\n\r\n|(?s:.+))"
).findall
_FRAME_END = re.compile(
    # A blank line. After LF, a CR may yet be half of a CRLF, so it needs the byte that follows.
    rb"\n\n|\r\r|\n\r\n|\n\r(?=[^\n])"
    # Or the place where one is missing: no JSON goes on with an opening brace after a closing one.
    rb"|\n(?:(?<=\}\n)|(?<=\}\r\n))(?P<unparted>)(?=(?:(?:event|id):[^\r\n]{0,99}\r?\n){0,2}data: ?(?:\{|\[DONE\]))"
)
_LONGEST_FRAME_END = 256


class Framer:
    """This base takes a body for one document, which is whole only at its end."""

    __slots__ = ("pending",)
    frame_end = b"\n\n"

    def __init__(self) -> None:
        self.pending = bytearray()

    def feed(self, chunk: bytes) -> list[Frame]:
        self.pending += chunk
        return []

    def fields(self, frame: bytes) -> Fields:
        return BARE, frame.lstrip(PADDING)

    def flush(self) -> bytes:
        """Gives up the bytes that are not yet a whole frame."""
        pending, self.pending = self.pending, bytearray()
        return bytes(pending)


class SseFramer(Framer):
    """Changes no byte, except to put back blank lines that are missing between events."""

    __slots__ = ("_lacks_blank_lines",)

    def __init__(self) -> None:
        self.pending = bytearray()
        self._lacks_blank_lines = False

    def feed(self, chunk: bytes) -> list[Frame]:
        if self.pending:
            # Searching only what is new keeps a 20 MB event linear.
            searched = max(0, len(self.pending) - _LONGEST_FRAME_END)
            self.pending += chunk
            first = self._cut(searched)
            return [first, *self.feed(super().flush())] if first else []
        frames = _USUAL_CRLF(chunk) if 13 in chunk else _USUAL_LF(chunk)
        if frames and not frames[-1][2]:
            self.pending += frames.pop()[0]
            while frame := self._cut(0):
                frames.append(frame)
        return frames

    def _cut(self, searched: int) -> Frame | None:
        """Takes the first frame off `pending`, if it is whole."""
        pending = self.pending
        if pending.find(10, searched) < 0 and pending.find(13, searched) < 0:
            return None
        while end := _FRAME_END.search(pending, searched):
            searched = end.end()
            if end.lastgroup and not pending.startswith(b"data:", pending.rfind(10, 0, end.start()) + 1):
                continue
            frame = b"".join((memoryview(pending)[:searched], b"\n" if end.lastgroup else b""))
            del pending[:searched]
            self._lacks_blank_lines |= bool(end.lastgroup)
            return frame, *self.fields(frame)
        return None

    def flush(self) -> bytes:
        rest = super().flush()
        return rest.rstrip(b"\r\n") + b"\n\n" if rest and self._lacks_blank_lines else rest

    def fields(self, frame: bytes) -> Fields:
        # This way copies a large payload once, and the way below three times.
        usual: list[Frame] = _USUAL_CRLF(frame) if 13 in frame else _USUAL_LF(frame)
        if len(usual) == 1 and usual[0][2]:
            return usual[0][1:]
        name, data, other = b"", [], []
        for line in frame.splitlines():
            field, _, value = line.removeprefix(BOM_UTF8).partition(b":")
            if field == b"data":
                data.append(value.removeprefix(b" "))
            elif field == b"event":
                name = value.removeprefix(b" ")
            elif field == b"error":  # Older llama.cpp.
                error = value if loads_if_modest(value) else dumps({"message": value.strip().decode(errors="replace")})
                return BARE, b'{"error":%s}' % error
            elif field.strip() not in (b"", b"id", b"retry"):
                other.append(line)
        if data:
            return name, b"\n".join(data)
        return (BARE, b"\n".join(other)) if other else (name, b"")


class ArrayFramer(Framer):
    """A streamed JSON array: each frame is an object with the `[` or `,` that precedes it."""

    __slots__ = ("_depth", "_in_string", "_scanned")
    _STRUCTURE = re.compile(rb'[^"{}]*+(?:"(?:[^"\\]++|\\.)*+"[^"{}]*+)*+', re.DOTALL)
    _STRING = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)

    def __init__(self) -> None:
        self.pending = bytearray()
        self._scanned = self._depth = 0
        self._in_string = False

    def feed(self, chunk: bytes) -> list[Frame]:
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
                frame = bytes(pending[start:position])
                frames.append((frame, *self.fields(frame)))
                start, self._depth = position, 0
        del pending[:start]
        self._scanned = position - start
        return frames

    def fields(self, frame: bytes) -> Fields:
        return ELEMENT, frame.lstrip(PADDING + b"[],")


class LineFramer(Framer):
    """Newline-delimited JSON. Each byte of padding before a line is a frame, so that none waits for the line."""

    __slots__ = ()
    frame_end = b"\n"
    _FRAMES = re.compile(rb"(\s|()(.++\n?))")

    def feed(self, chunk: bytes) -> list[Frame]:
        if self.pending:
            self.pending += chunk
            if 10 not in chunk:
                return []
            chunk = self.flush()
        frames = self._FRAMES.findall(chunk)
        if frames and frames[-1][2] and chunk[-1] != 10:
            self.pending += frames.pop()[0]
        return frames

    def fields(self, frame: bytes) -> Fields:
        return b"", frame.lstrip()


def encode_event(payload: bytes, name: str | None = None) -> bytes:
    return ServerSentEvent(payload.decode(), event=name, sep="\n").encode()


def on_one_line(document: bytes) -> bytes:
    """JSON has no line end inside a string."""
    return document.translate(None, b"\r\n")
