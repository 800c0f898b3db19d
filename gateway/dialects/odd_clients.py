"""Endings for the clients that would misread the usual ones.

litellm's own HTTP client, which aider and many other programs are built on, takes a cap's ending for a server's fault,
and its callers then have the whole answer generated again.

Mistral's Python SDK has no error event. It raises on a chunk that fails validation, and quotes fifty bytes of each
value at fault. A valid chunk with the finish reason "error" would raise nothing. So the message comes as a list of
short strings where the choices belong.
"""

import textwrap
from dataclasses import replace
from typing import Any

from gateway.dialects.base import Dialect
from gateway.dialects.chat import Chat, Completions
from gateway.dialects.framing import encode_event
from gateway.dialects.jsontext import dumps
from gateway.dialects.messages import Messages
from gateway.dialects.vendors import CAP_CODES
from gateway.model.failure import Failure

# Of the fifty bytes, this leaves room for quotation marks and escapes.
_LINE_CHARACTERS = 42
_MAX_LINES = 12


class _LitellmChat(Chat):
    def error_ending(self, failure: Failure, position: bool | None) -> bytes:
        if failure.code not in CAP_CODES:
            return super().error_ending(failure, position)
        # Some of its parsers read the code as a status, and others see an error only in a whole chunk's choice.
        error = self.error_document(failure)["error"] | {"code": failure.status}
        choice = {"index": 0, "delta": {}, "finish_reason": "error", "error": error}
        return encode_event(dumps({"id": failure.code, "created": 0, "model": "", "choices": [choice], "error": error}))


class _LitellmMessages(Messages):
    def error_document(self, failure: Failure) -> dict[str, Any]:
        if failure.code in CAP_CODES:
            # It gives every error event the status 500, unless the message has these very words.
            failure = replace(failure, message=f"Client error '400 Bad Request': {failure.message}")
        return super().error_document(failure)


class _MistralEnding(Dialect):
    def error_ending(self, failure: Failure, position: bool | None) -> bytes:
        shown = failure.message[: _LINE_CHARACTERS * _MAX_LINES]
        lines = textwrap.wrap(shown, _LINE_CHARACTERS, break_on_hyphens=False) or [failure.code]
        return encode_event(dumps({"id": failure.code, "model": "", "choices": lines} | self.error_document(failure)))


class _MistralChat(_MistralEnding, Chat):
    pass


class _MistralCompletions(_MistralEnding, Completions):
    pass


# By the name in the client's User-Agent, then by the dialect's.
VARIANTS: dict[bytes, dict[str, Dialect]] = {
    b"litellm": {Chat.name: _LitellmChat(), Messages.name: _LitellmMessages(cap_status=400)},
    b"mistral-client-python": {Chat.name: _MistralChat(), Completions.name: _MistralCompletions()},
}
