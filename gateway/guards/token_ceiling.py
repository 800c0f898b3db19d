"""Lowers the output limit that a request asks for, and never raises it."""

import math
from typing import NamedTuple

from gateway.config.routes import Route
from gateway.config.values import OFF
from gateway.dialects.jsontext import NOT_JSON, JsonObject, as_dicts, dumps, loads
from gateway.dialects.token_fields import TokenFields
from gateway.guards.limit_forms import LimitForm, SentLimit
from gateway.model.codes import Refusal

_OLD_NAME, _NEW_NAME = "max_tokens", "max_completion_tokens"
_OTHER_NAME: dict[str | None, str] = {_OLD_NAME: _NEW_NAME, _NEW_NAME: _OLD_NAME}


class LimitHabits(NamedTuple):
    """How an upstream is known to read a limit."""

    as_openai_documents: bool
    takes_zero_for_none: bool


def requested_limit(body: JsonObject, fields: TokenFields) -> float:
    """The lowest limit in the body itself; infinite if it has none."""
    return min((asked for asked in _limits_in(body, fields).values() if asked is not None), default=math.inf)


def apply_ceiling(
    body: JsonObject, fields: TokenFields, ceiling: float, route: Route, *, form: LimitForm | None, habits: LimitHabits
) -> SentLimit:
    """Changes *body*."""
    edit = _Edit(fields, route, form, habits)
    if fields.selectable:
        edit.rename(body)
    if ceiling != OFF:
        edit.lower(body, max(int(ceiling), fields.minimum))
    other_name = _OTHER_NAME.get(edit.own_name) if fields.selectable else None
    return SentLimit(
        form=form,
        lowered_to=edit.lowered_to,
        own_name=edit.own_name,
        other_name=other_name,
        was_added=edit.was_added,
        is_missing=edit.is_missing,
    )


class _Edit:
    own_name: str | None = None
    lowered_to: int | None = None
    was_added = is_missing = False

    def __init__(self, fields: TokenFields, route: Route, form: LimitForm | None, habits: LimitHabits) -> None:
        self._fields = fields
        self._route = route
        self._least = 1 if habits.takes_zero_for_none or fields.takes_zero_for_none else 0
        self._may_add = form is None or form.name is not None
        self._default = fields.default if habits.as_openai_documents and fields.default else math.inf
        # The name that the limit has to bear; None where the client's choice stands.
        self._name: str | None = None
        self._usual_name = fields.names[0]
        if not fields.selectable:
            return
        if form is not None:
            self._name = form.name
        elif route.token_field != "auto":
            self._name = route.token_field
        elif habits.as_openai_documents:
            self._usual_name = _NEW_NAME
        else:
            # Several servers ignore the newer name without a word.
            self._name = _OLD_NAME

    def rename(self, body: JsonObject) -> None:
        wanted, names = self._name, self._fields.names
        if wanted is None or _OTHER_NAME[wanted] not in body.fields:
            return
        stated = {name: asked for name in names if (asked := _read_limit(body, name)) is not None}
        if not stated or (wanted in stated and self._route.token_field == "auto"):
            return
        for name in names:
            body.fields.pop(name, None)
        # A value such as 0 or 1.5 would be refused, and so get the request sent under a name that may be ignored.
        lowest = min(stated.values())
        body.set(wanted, -1 if lowest == math.inf else max(1, int(lowest)))
        self.own_name = wanted

    def lower(self, body: JsonObject, limit: int) -> None:
        if not (within := self._fields.within):
            return self._lower_in(body, limit)
        names = body.spellings(*within)
        if body.fields.keys().isdisjoint(within):
            names.append(within[0])
        for name in names:
            holder = _child(body, name) if body.has(name) else JsonObject({})
            if holder is None:
                raise Refusal("invalid_request", f"{name} must be an object")
            self._lower_in(holder, limit)
            body.set(name, holder)
        return None

    def _lower_in(self, holder: JsonObject, limit: int) -> None:
        fields, limits = self._fields, _limits_in(holder, self._fields)
        lowest, is_stated, changes = limit, False, {}
        for name, asked in limits.items():
            if asked is None:
                continue
            is_stated = is_stated or name in fields.names
            if not self._least <= asked <= limit:
                changes[name] = limit
            elif name not in fields.overrides:
                lowest = min(lowest, int(asked))
        # An ordinary field's null stays, as a second number is refused by OpenAI. Any other null
        # could erase the client's own limit, and the ceiling in its place could raise it.
        if None in limits.values():
            changes |= {name: lowest for name, asked in limits.items() if asked is None and name not in fields.names}
        if not is_stated and (limits or limit < self._default):
            if self._may_add:
                changes[self._make_room(holder, limits)] = lowest
            else:
                self.is_missing = not changes
        for name, value in changes.items():
            holder.set(name, value)
        if limit in changes.values():
            self.lowered_to = limit
        if not fields.folded_others.isdisjoint(map(str.casefold, holder.fields)):
            if changes:
                self._fit_beside(holder, limit)
            for name in holder.spellings(*fields.attempt_lists):
                self._lower_attempts(holder, name, limit, inherits_lowered=bool(changes))

    def _make_room(self, holder: JsonObject, limits: dict[str, float | None]) -> str:
        """The name to add the limit under. A null must not stand beside it under another."""
        name = self._name or self._usual_name
        for null in limits:
            if null in self._fields.names and null != name:
                del holder.fields[null]
        self.own_name, self.was_added = name, True
        return name

    def _lower_attempts(self, holder: JsonObject, name: str, limit: int, *, inherits_lowered: bool) -> None:
        try:
            entries = loads(holder.fields[name])
            for entry in as_dicts(entries):
                attempt = JsonObject.parse(dumps(entry))
                stated = {key: asked for key, asked in _limits_in(attempt, self._fields).items() if asked is not None}
                too_high = [key for key, asked in stated.items() if asked > limit]
                for key in too_high:
                    attempt.set(key, limit)
                    self.lowered_to = limit
                if too_high or (inherits_lowered and not stated):
                    self._fit_beside(attempt, limit)
                    entry.update(loads(attempt.encode()))
            holder.set(name, entries)
        except NOT_JSON:
            raise Refusal("invalid_request", f"{name} cannot be read") from None

    def _fit_beside(self, holder: JsonObject, limit: int) -> None:
        """Lowers the fields that the upstream would refuse beside a lowered limit."""
        fields = self._fields
        for name in holder.spellings(*fields.floors):
            if limit < (_read_limit(holder, name) or 0) < math.inf:
                holder.set(name, limit)
        for object_name in holder.spellings(*fields.budget_objects):
            if (thinking := _child(holder, object_name)) is None:
                continue
            for name in thinking.spellings(*fields.budget_names):
                # A negative budget lets the model choose.
                if limit <= (asked := _read_limit(thinking, name) or 0) < math.inf:
                    thinking.set(name, self._budget(asked, limit))
                    holder.set(object_name, thinking)

    def _budget(self, asked: float, limit: int) -> int:
        least = max((minimum for minimum in self._fields.budget_minimums if minimum <= asked), default=1)
        if least >= limit and self._fields.budget_must_fit:
            raise Refusal(
                "invalid_request",
                f"a thinking budget needs a limit above {least} tokens, and the "
                f"ceiling is {limit}; {self._route.variable('max_output_tokens')} changes this limit",
            )
        return max(limit // 2, least)


def _limits_in(holder: JsonObject, fields: TokenFields) -> dict[str, float | None]:
    """Under every key that a server may read as a limit: Go's decoder ignores case."""
    wanted = fields.folded_limits
    return {name: _read_limit(holder, name) for name in holder.fields if name.casefold() in wanted}


def _read_limit(holder: JsonObject, name: str) -> float | None:
    """None for null or no such field, and infinite for a negative number."""
    text = bytes(holder.fields.get(name, b"null"))
    if text == b"null":
        return None
    try:
        limit = float(text.strip(b'"'))  # Some servers accept a number in quotes.
    except ValueError:
        raise Refusal("invalid_request", f"{name} must be a number") from None
    return limit if limit >= 0 else math.inf


def _child(holder: JsonObject, name: str) -> JsonObject | None:
    try:
        return holder.child(name)
    except RecursionError:
        # The body as a whole was parsed with a little more stack to spare.
        raise Refusal("invalid_request", "the request body is nested too deeply") from None
    except NOT_JSON:
        raise Refusal("invalid_request", f"{name} cannot be read") from None
