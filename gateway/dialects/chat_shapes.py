"""The commonest Chat chunks, as shapes so narrow that msgspec does all the checking.

Each takes only a chunk with one choice, which brings a short text in one place and nothing else.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from gateway.dialects.reader import ShortText

Shape = Callable[[bytes], Any]

_TEXT_FIELDS = ("content", "reasoning", "reasoning_content")
_PLAIN_FIELDS = frozenset({"role", "refusal", "tool_calls", "function_call", *_TEXT_FIELDS})
_Nothing: Any = Literal["", None]
_struct: Any = functools.partial(msgspec.defstruct, "Shape", kw_only=True, gc=False)


def _chunk(*choice_fields: Any) -> Shape:
    choice = _struct([*choice_fields, ("index", int, 0), ("finish_reason", _Nothing, None), ("error", None, None)])
    absent = [(name, None, None) for name in ("usage", "error", "x_groq")]
    return msgspec.json.Decoder(_struct([("choices", tuple[choice]), *absent])).decode  # type: ignore[valid-type]


def _delta(field: str, value: Any) -> Shape:
    """The delta's *field* is read as `news`."""
    others = [(name, Any if name == "role" else _Nothing, None) for name in _PLAIN_FIELDS - {field}]
    return _chunk(("delta", _struct([("news", value), *others], rename={"news": field}, forbid_unknown_fields=True)))


_function = _struct([("arguments", ShortText), ("name", _Nothing, None)])
_call = _struct([("index", int), ("function", _function), ("id", _Nothing, None)])
_IN_CHOICE = _chunk(("text", ShortText), ("delta", None, None), ("message", None, None))
_IN_DELTA = {field: _delta(field, ShortText) for field in _TEXT_FIELDS}
_ARGUMENTS = _delta("tool_calls", tuple[_call])  # type: ignore[valid-type]


def shape_like(delta: dict[str, Any] | None) -> Shape | None:
    """For chunks like the one that had *delta*, which is None where the text stands in the choice itself."""
    if delta is None:
        return _IN_CHOICE
    filled = [field for field, value in delta.items() if value and field != "role"]
    if len(filled) != 1 or not delta.keys() <= _PLAIN_FIELDS:
        return None
    [field] = filled
    if field == "tool_calls":
        return _ARGUMENTS
    return _IN_DELTA.get(field) if type(delta[field]) is str else None
