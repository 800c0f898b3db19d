"""A request's conversation, read without building what was said in it."""

import zlib
from collections.abc import Iterator

import msgspec

from gateway.dialects.jsontext import JsonObject, first_entries

# Coding agents open every conversation with the same few user messages, and only then state the task.
_INSTRUCTING_ROLES = ("system", "developer")
# Clients move these marks from turn to turn, and spell the same text as a string or as a part.
_MARKS = ("type", "cache_control", "prompt_cache_breakpoint")


class Turn(msgspec.Struct, gc=False):
    role: str | None = None
    content: msgspec.Raw = msgspec.Raw()


_TURNS = msgspec.json.Decoder(list[Turn])


def turns_of(body: JsonObject) -> list[Turn]:
    """Never empty: one blank turn stands for `messages` that cannot be read."""
    return body.skim("messages", _TURNS) or [Turn()]


def opening_digest(turns: msgspec.Raw) -> bytes:
    """What identifies a conversation: all that its user said before the model first spoke.

    *turns* is an array of messages, or the text of the only one.
    """
    digest = 0
    for said in _opening(turns):
        digest = zlib.crc32(memoryview(said), digest)
    return digest.to_bytes(4) if digest else b""


def _opening(turns: msgspec.Raw) -> Iterator[msgspec.Raw]:
    for entry in first_entries(turns):
        if (turn := JsonObject.of(entry)) is None:
            yield entry
        elif (role := turn.text("role")) not in _INSTRUCTING_ROLES:
            content = turn.fields.get("content") or turn.fields.get("parts")
            if role not in ("user", None) or content is None or turn.text("type") == "model_output":
                return
            for part in first_entries(content):
                fields = found.fields if (found := JsonObject.of(part)) else {"text": part}
                yield from (fields[name] for name in sorted(fields) if name not in _MARKS)
