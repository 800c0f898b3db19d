"""JSON as providers and clients really send it, read without building more of it than is needed.

msgspec is fast and strict. It refuses NaN and lone surrogates, which both occur in healthy traffic.
The standard library takes them, but builds every value, so it gets only texts of a bounded size.
"""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import msgspec

T = TypeVar("T")
NOT_JSON = (ValueError, RecursionError, msgspec.DecodeError)

# The most that a name or an option takes. Up to here a body is also checked for UTF-8, which msgspec skips inside
# Raw values: bodies in another encoding are typed by hand, and checking a long prompt would double its cost.
_SMALL_BYTES = 64 * 1024
# As objects, JSON takes up to thirty times its size, so no more than this is ever built whole.
_BUILT_BYTES = 1024 * 1024
_MAX_FIELDS = 4096
_MAX_SKIMMED_OBJECTS = 250_000
_FIRST_ENTRIES = 16

# For what msgspec refuses, something of the same length that it takes, inside a string or outside.
_MASKS = (
    (rb"\ud", rb"\ue"),
    (rb"\uD", rb"\uE"),
    (b"NaN", b"[ ]"),
    (b"-Infinity", b"[       ]"),
    (b"Infinity", b"[      ]"),
)
_MASKED = re.compile(r"\[ +\]|[\ue000-\uefff]")

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_skip = msgspec.json.Decoder(msgspec.Raw).decode
_decode_first = msgspec.json.Decoder(
    msgspec.defstruct("First", [(f"at{n}", msgspec.Raw, msgspec.Raw()) for n in range(_FIRST_ENTRIES)], array_like=True)
).decode


def loads(payload: bytes | msgspec.Raw) -> Any:
    """Raises one of NOT_JSON."""
    try:
        return msgspec.json.decode(payload)
    except NOT_JSON:
        return json.loads(bytes(payload).decode("utf-8-sig", "replace"))


def loads_or_none(payload: bytes | msgspec.Raw) -> Any:
    try:
        return loads(payload)
    except NOT_JSON:
        return None


def loads_if_modest(payload: bytes | msgspec.Raw) -> Any:
    """None also for a text too large to build."""
    return loads_or_none(payload) if len(payload) <= _BUILT_BYTES else None


def decode_leniently(decoder: msgspec.json.Decoder[T], payload: bytes) -> T:
    """For what *decoder* has refused. In a large text, strings keep their length but may be changed."""
    if len(payload) > _BUILT_BYTES:
        return _decode_masked(decoder.decode, payload)
    return msgspec.convert(loads(payload), decoder.type)  # type: ignore[no-any-return]


def _decode_masked(decode: Callable[[Any], T], text: bytes | msgspec.Raw) -> T:
    """Raw values are views of the copy that is decoded, so they get their own bytes back when it is restored."""
    copy = bytearray(memoryview(text))
    overlap = max(len(refused) for refused, _ in _MASKS)
    for start in range(0, len(copy), _BUILT_BYTES):
        window = slice(start, start + _BUILT_BYTES + overlap)
        piece = copy[window]
        for refused, mask in _MASKS:
            if refused[0] in piece:  # One byte is found many times faster than several.
                piece = piece.replace(refused, mask)
        copy[window] = piece
    value = decode(copy)
    memoryview(copy)[:] = memoryview(text)
    return value


def _skim(decode: Callable[[Any], T], text: bytes | msgspec.Raw) -> T | None:
    try:
        return decode(text)
    except NOT_JSON:
        try:
            return _decode_masked(decode, text)
        except NOT_JSON:
            return None


def is_json(text: bytes) -> bool:
    return _skim(_skip, text) is not None


def dumps(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":")).encode()


def utf8(text: str) -> bytes:
    """Half of a surrogate pair, which a delta may end on, takes three bytes."""
    return text.encode("utf-8", "surrogatepass")


def as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_dicts(value: object) -> list[dict[str, Any]]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


def as_int(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**53 else None


def as_text(value: object) -> str:
    """A string as it is, and arguments that came as a structure in their compact JSON form."""
    if isinstance(value, str):
        return value
    return dumps(value).decode() if value else ""


def strings_in(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            pending.extend(value.values() if isinstance(value, dict) else value)


def first_entries(value: msgspec.Raw) -> list[msgspec.Raw]:
    """The first few entries of an array, undecoded. Any other value is its own only entry."""
    first = _skim(_decode_first, value) if memoryview(value)[0] == ord("[") else None
    return [value] if first is None else list(filter(None, msgspec.structs.astuple(first)))


class _FieldName(str):
    __slots__ = ()


class _Splitter:
    """Cuts an object into its fields, and gives up before it has built a name for each of millions."""

    def __init__(self) -> None:
        self._names_left = 0
        self._decode_counting = msgspec.json.Decoder(dict[_FieldName, msgspec.Raw], dec_hook=self._count).decode

    def split(self, text: bytes | msgspec.Raw) -> dict[str, msgspec.Raw]:
        if len(text) <= _SMALL_BYTES:
            return _decode_fields(text)
        self._names_left = _MAX_FIELDS
        return {str(name): raw for name, raw in self._decode_counting(text).items()}

    def _count(self, _: type, name: str) -> _FieldName:
        self._names_left -= 1
        if self._names_left < 0:
            raise ValueError(f"it has more than {_MAX_FIELDS} fields")
        return _FieldName(name)


_split = _Splitter().split


class JsonObject:
    """An object whose values keep their bytes, so that one field of a large body changes cheaply.

    Of a duplicated key only the last survives `encode`.
    """

    __slots__ = ("fields",)

    def __init__(self, fields: dict[str, msgspec.Raw]) -> None:
        self.fields = fields

    @classmethod
    def parse(cls, text: bytes) -> Self:
        """Raises one of NOT_JSON."""
        if len(text) <= _SMALL_BYTES:
            text.decode()
        try:
            return cls(_split(text))
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            fields = _decode_masked(_split, msgspec.Raw(memoryview(text)[len(BOM_UTF8) * text.startswith(BOM_UTF8) :]))
        if any(map(_MASKED.search, fields)):
            raise ValueError("the name of a field cannot be read")
        return cls(fields)

    @classmethod
    def of(cls, value: bytes | msgspec.Raw) -> Self | None:
        """None unless *value* is an object."""
        fields = _skim(_split, value) if memoryview(value)[0] == ord("{") else None
        return None if fields is None else cls(fields)

    def get(self, name: str) -> Any:
        """None also for a value too large to build."""
        raw = self.fields.get(name)
        return None if raw is None else loads_if_modest(raw)

    def skim(self, name: str, decoder: msgspec.json.Decoder[list[T]]) -> list[T] | None:
        """The few fields that *decoder* names, from each object of an array of any size; None if it is not one."""
        text = bytes(self.fields.get(name, b"[]"))
        return _skim(decoder.decode, text) if text.count(b"{") <= _MAX_SKIMMED_OBJECTS else None

    def small(self, name: str, *inner: str) -> Any:
        """The value of a field, or of one nested in it; None if it is too large for a name or an option."""
        if (raw := self.fields.get(name)) is None:
            return None
        if inner:
            return child.small(*inner) if (child := self.of(raw)) else None
        return loads_or_none(raw) if len(raw) <= _SMALL_BYTES else None

    def text(self, name: str) -> str | None:
        """A small field's value, if it is a string."""
        return value if isinstance(value := self.small(name), str) else None

    def has(self, name: str) -> bool:
        """Whether the field has a value other than null, false or an empty one."""
        raw = self.fields.get(name)
        return raw is not None and (len(raw) > 16 or bool(loads_or_none(raw)))

    def spellings(self, *names: str) -> list[str]:
        """The keys that a server may read as one of *names*: Go's decoder ignores case."""
        wanted = [name.casefold() for name in names]
        return [key for key in self.fields if key.casefold() in wanted]

    def child(self, name: str) -> "JsonObject | None":
        raw = bytes(self.fields[name])
        return JsonObject.parse(raw) if raw.startswith(b"{") else None

    def set(self, name: str, value: object) -> None:
        self.fields[name] = msgspec.Raw(value.encode() if isinstance(value, JsonObject) else dumps(value))

    def append(self, name: str, entries: list[Any]) -> None:
        """Adds to a non-empty array without decoding it."""
        self.fields[name] = msgspec.Raw(bytes(self.fields[name])[:-1] + b"," + dumps(entries)[1:])

    def copy(self) -> "JsonObject":
        return JsonObject(self.fields.copy())

    def encode(self) -> bytes:
        return b"".join(self._tokens())

    def encode_sharing(self, original: "JsonObject") -> tuple[bytes | memoryview, ...]:
        """In parts, of which one is a view of *original*'s largest value, if this copy still has that."""
        tokens, largest = self._tokens(), max(original.fields.values(), key=len, default=b"")
        for at, token in enumerate(tokens):
            if token is largest:
                return b"".join(tokens[:at]), memoryview(token), b"".join(tokens[at + 1 :])
        return (b"".join(tokens),)

    def _tokens(self) -> list[Any]:
        tokens: list[Any] = []
        for name, raw in self.fields.items():
            tokens += (b",", dumps(name), b":", raw)
        return [b"{", *tokens[1:], b"}"]
