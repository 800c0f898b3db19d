"""Continues an answer as the assistant's own unfinished turn."""

import itertools
import operator
from typing import Literal

from gateway.config.routes import Route
from gateway.upstream.providers import marks_prefill_in_turn

# How a link is asked for: by a user's turn, or by an open turn that the turn itself or the request marks as such.
Method = Literal["prompt", "marked_turn", "marked_request"]

# After a space, a link needs this much in common with the answer's start to be taken for a repeat of it.
_SPACED_ECHO_CHARACTERS = 12
# A link's whitespace waits no longer than this for what follows.
_MAX_HELD_CHARACTERS = 256
# These follow a word. The other marks can open a heading, a list, a quotation or a block of code.
_AFTER_A_WORD = ".,:;!?)]}'\u2019_(/=%"


def method_on(route: Route) -> Method:
    if route.continue_with == "prompt":
        return "prompt"
    return "marked_turn" if marks_prefill_in_turn(route) else "marked_request"


class PrefillSeam:
    """Passes a link's text on, less an echo of the answer; or nothing, if it may be an answer of its own.

    The server is given the answer without its last whitespace, which some refuse, some trim, and all would make a
    token of that the model seldom sees.
    """

    def __init__(self, answer: str) -> None:
        self.given = answer.rstrip()
        self._gap = answer[len(self.given) :]
        self._echo = self.given.lstrip()
        # The link so far is this whitespace, then this much of the echo, then what is held.
        self._lead = ""
        self._echoed = 0
        self._held = ""
        self._must_echo = False
        self.found = self.lost = False

    def feed(self, text: str, *, is_last: bool = False, at_break: bool = False, reasons: bool = False) -> str:
        """The part of *text* that is new to the client. At a break, no more text is waited for."""
        self._must_echo |= reasons  # A model that thinks first is at the start of a turn.
        if self.found or self.lost:
            return text if self.found else ""
        if not self._echoed and not self._held:
            self._lead += text.removesuffix(text.lstrip())
            text = text.lstrip()
        if not self._held:
            expected = self._echo[self._echoed : self._echoed + len(text)]
            common = sum(itertools.takewhile(bool, map(operator.eq, text, expected)))
            self._echoed, text = self._echoed + common, text[common:]
        self._held += text
        if not (self._held or at_break or is_last or len(self._lead) > _MAX_HELD_CHARACTERS):
            return ""
        if (new := self._new_text()) is None:
            return ""
        words = new.lstrip()
        self.found = bool(words) or is_last or len(new) > _MAX_HELD_CHARACTERS
        if not self.found:
            return ""
        self._echo = self._held = ""
        # The client has the gap already, and a different one is not added to it.
        return new.removeprefix(self._gap) if new.startswith(self._gap) else words

    def _new_text(self) -> str | None:
        """What follows the answer as it was given, once that is known."""
        is_spaced = bool(self._lead) and not self.given.startswith(self._lead)
        is_echo = self._echoed >= (_SPACED_ECHO_CHARACTERS if is_spaced else 1)
        if is_echo and self._echoed == len(self._echo):
            return self._held
        if is_echo or self._must_echo:
            self.lost = bool(self._held) or len(self._lead) > _MAX_HELD_CHARACTERS
            return None
        self.lost = not is_spaced and _may_open_an_answer(self._held[:1], self._echo)
        return None if self.lost else self._lead + self._echo[: self._echoed] + self._held


def _may_open_an_answer(character: str, answer: str) -> bool:
    """A server that ignores the open turn gives no sign of it, so a link has to start as no answer would."""
    if character.islower():
        return answer[0].islower()
    if character.isdigit():
        return answer[0].isdigit() or not answer[-1].isdigit()
    return character not in _AFTER_A_WORD
