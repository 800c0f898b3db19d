"""Joins a link's text to the answer so far, exactly or not at all."""

from gateway.dialects.jsontext import utf8

# Shorter matches happen by accident.
_MIN_OVERLAP_BYTES = 12
# A second match of this length makes the overlap ambiguous. Below it, every other word would.
_MIN_RIVAL_BYTES = 4
# Text that has to be looked for this often is too repetitive to be joined with confidence.
_MAX_SEARCHES = 64


class Seam:
    """Swallows a link's text for as long as it could be a repeat of the answer.

    Until then it is a stretch of the answer, so a start and a length are all that is held. Once it
    is none, it is longer than any overlap, and every possible one can be seen.
    """

    def __init__(self, answer: bytes) -> None:
        self._answer = answer.lstrip()
        self._start = self._length = self._searches = 0
        self.found = self.lost = False

    def feed(self, text: str) -> str:
        """The part of *text* that is new to the client."""
        if self.found or self.lost:
            return text if self.found else ""
        added = utf8(text) if self._length else utf8(text).lstrip()
        if self._answer.startswith(added, self._start + self._length):
            self._length += len(added)
            return ""
        link = self._held() + added
        start = self._answer.find(link, self._start + 1)
        if start < 0:
            return self._join(link)
        self._start, self._length = start, len(link)
        self._searches += 1
        self.lost = self._searches > _MAX_SEARCHES
        return ""

    def finish(self) -> str:
        """The link has turned to something other than text, so no longer overlap can appear."""
        return "" if self.found or self.lost else self._join(self._held())

    def _held(self) -> bytes:
        return self._answer[self._start : self._start + self._length]

    def _join(self, link: bytes) -> str:
        overlap = only_overlap(self._answer, link)
        self.found, self.lost = overlap is not None, overlap is None
        self._answer = b""
        return "" if overlap is None else link[overlap:].decode("utf-8", "surrogatepass")


def only_overlap(answer: bytes, link: bytes) -> int | None:
    """The length of the one end of *answer* that *link* starts with, if that is long enough to trust."""
    overlaps = []
    # An overlap of between n and 2n bytes starts with the link's first n, so few places need comparing.
    size = min(_MIN_RIVAL_BYTES, len(answer))
    while 0 < size <= min(len(answer), len(link)):
        start, searches = max(len(answer) - 2 * size + 1, 0), 0
        while (start := answer.find(link[:size], start)) >= 0:
            if link.startswith(answer[start:]):
                overlaps.append(len(answer) - start)
            start, searches = start + 1, searches + 1
            if searches > _MAX_SEARCHES:
                return None
        size *= 2
    return overlaps[0] if len(overlaps) == 1 and overlaps[0] >= min(_MIN_OVERLAP_BYTES, len(answer)) else None
