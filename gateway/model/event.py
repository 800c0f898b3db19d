"""One event of a response, as every layer above the dialects sees it."""

import operator
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any

import msgspec

from gateway.model.failure import Failure


class Kind(IntEnum):
    """Ordered: from REASONING up, an event ends the holding."""

    EMPTY = 0  # A keep-alive or an empty delta: bytes, but no progress.
    STRUCTURE = 1  # Progress, but nothing that a second attempt would contradict.
    REASONING = 2
    ACTIVITY = 3  # Tool calls, media, and whatever is not recognised.
    TEXT = 4
    TERMINAL = 5
    ERROR = 6


# Looking a member up on the class costs as much as counting a delta.
EMPTY, STRUCTURE, REASONING, ACTIVITY, TEXT, TERMINAL, ERROR = Kind

# Generated text with the channel that it extends: ("text", choice), ("reasoning", choice),
# ("tool", choice, call) and so on.
Piece = tuple[tuple[Any, ...], str]
# The first piece of an event whose text embeds media, which is neither counted nor taken for a loop.
MEDIA: Piece = (("media", 0), "")
# Rather more than an event's object and list entry take, so that a flood of tiny ones is bounded too.
EVENT_OVERHEAD_BYTES = 256


class Event(msgspec.Struct, gc=False):
    raw: bytes
    kind: Kind
    # What the byte cap counts.
    size: int = 0
    pieces: Sequence[Piece] = ()
    # Where a client stands once it has this event. Only its dialect looks inside; it makes a
    # heartbeat or an error fit what was delivered, however far the reader has run ahead.
    position: Any = None
    finish_reason: str | None = None
    # Of an ERROR, what went wrong. Of any other kind, what went wrong unless the answer goes on after it.
    failure: Failure | None = None


# With `map`, these go over a burst of events without a step of the interpreter for each.
raw_of, size_of, pieces_of = map(operator.attrgetter, ("raw", "size", "pieces"))


def joined(events: Iterable[Event]) -> bytes:
    return b"".join(map(raw_of, events))
