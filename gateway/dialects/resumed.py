"""A stored answer whose stream is read again by GET, in any dialect that allows it."""

from gateway.dialects.base import Dialect
from gateway.dialects.jsontext import JsonObject
from gateway.dialects.token_fields import TokenFields


class Resumed(Dialect):
    token_fields: TokenFields | None = None

    def streams(self, body: JsonObject) -> bool:
        return True

    def may_answer_empty(self, body: JsonObject) -> bool:
        return True

    def is_pinned(self, body: JsonObject) -> bool:
        return True
