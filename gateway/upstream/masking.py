"""Keeps the credentials that the gateway holds out of all that goes back to a client."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Self
from urllib.parse import quote

from gateway.config.routes import Route
from gateway.dialects.jsontext import utf8
from gateway.model.failure import Failure, Headers

_STARS = b"********"
# Anything shorter would match ordinary words and numbers, even in an error.
_SHORTEST_SECRET = 7
# Servers that check no key have their users make one up. A model may well mention one, such as `lm-studio`,
# `token-abc123`, `sk-no-key-required` or `sk-1111111111111111`, and its answer must not be changed for that.
_LONGEST_SHORT_PLACEHOLDER = 12
_FEWEST_DISTINCT_CHARACTERS = 7
_PLACEHOLDER_WORDS = frozenset(
    {"no", "not", "none", "any", "your", "dummy", "fake", "empty", "unused", "example", "placeholder", "changeme"}
)


class Mask:
    def __init__(self, secrets: set[str]) -> None:
        self._all = _written_forms(secrets)
        self._in_answers = _written_forms(secret for secret in secrets if not _is_placeholder(secret))

    @classmethod
    def of(cls, routes: Iterable[Route]) -> Self | None:
        secrets = {secret for route in routes for secret in route.held_secrets if len(secret) >= _SHORTEST_SECRET}
        return cls(secrets) if secrets else None

    def failure(self, failure: Failure) -> Failure:
        return replace(
            failure,
            message=self._text(failure.message),
            code=self._text(failure.code),
            names=tuple(map(self._text, failure.names)),
            headers=self.headers(failure.headers),
            body=failure.body and self._bytes(failure.body),
            event=failure.event and self._bytes(failure.event),
        )

    def headers(self, headers: Headers) -> Headers:
        values = b"\n".join([value for _, value in headers])
        if self._bytes(values) == values:
            return headers
        return [(name, self._bytes(value)) for name, value in headers]

    def body(self) -> Callable[[bytes, bool], bytes]:
        """A filter for one successful response, which keeps its length.

        It takes each read and whether that is the last. The end of a read that could be the start
        of a secret comes with the next, so the result may be empty.
        """
        forms, held = self._in_answers, b""

        def masked(chunk: bytes, is_last: bool) -> bytes:
            nonlocal held
            if held:
                chunk, held = held + chunk, b""
            for form in forms:
                if chunk.find(form) >= 0:
                    chunk = chunk.replace(form, b"*" * len(form))
            # No secret has a line break, and nearly every read of a stream ends in one.
            if is_last or chunk.endswith(b"\n"):
                return chunk
            cut = min((_unfinished_start(chunk, form) for form in forms), default=len(chunk))
            held = chunk[cut:]
            return chunk[:cut]

        return masked

    def _bytes(self, data: bytes) -> bytes:
        for form in self._all:
            data = data.replace(form, _STARS)
        return data

    def _text(self, text: str) -> str:
        return self._bytes(utf8(text)).decode("utf-8", "surrogatepass")


def _is_placeholder(secret: str) -> bool:
    words = re.split(r"[-_. ]", secret.lower())
    return (
        len(secret) <= _LONGEST_SHORT_PLACEHOLDER
        or len(set(secret)) < _FEWEST_DISTINCT_CHARACTERS
        or (all(map(str.isalpha, words)) and not _PLACEHOLDER_WORDS.isdisjoint(words))
    )


def _written_forms(secrets: Iterable[str]) -> tuple[bytes, ...]:
    """As each may stand in text, a URL or JSON. Most keys have one form. The longest come first, to be masked whole."""
    forms = set()
    for secret in secrets:
        in_json = json.dumps(secret)[1:-1]
        forms |= {secret, in_json, in_json.replace("/", "\\/")}
        # What the JSON writers of Go, Gson and .NET escape for the sake of HTML.
        for unsafe, escape in (("<>&", "\\u{:04x}"), ("<>&='", "\\u{:04x}"), ("<>&+'", "\\u{:04X}")):
            forms.add(in_json.translate({ord(character): escape.format(ord(character)) for character in unsafe}))
        for in_url in (quote(secret), quote(secret, safe="")):
            forms |= {in_url, re.sub("%..", lambda escape: escape[0].lower(), in_url)}
    return tuple(sorted((form.encode() for form in forms), key=len, reverse=True))


def _unfinished_start(chunk: bytes, form: bytes) -> int:
    """Where the longest end of *chunk* that *form* starts with begins; the chunk's length if there is none."""
    position = max(0, len(chunk) - len(form) + 1)
    while (position := chunk.find(form[0], position)) >= 0:
        if form.startswith(chunk[position:]):
            return position
        position += 1
    return len(chunk)
