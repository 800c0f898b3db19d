"""The answer that a behaviour asks for, in no dialect yet."""

import functools
import itertools
import random
from collections.abc import Iterator

from gateway.simulator.behaviour import Behaviour

# What a delta extends (reasoning, text, tool or image), and its text.
Delta = tuple[str, str]

TOOL_CALL_ID = "call_sim"
TOOL_NAME = "take_note"
_PASSAGE = (  # noqa: SIM905
    "Rain fell on the harbour all morning, and the ferry waited at its rope until the wind dropped. "
    "By noon a café had opened its shutters, someone was tuning a fiddle upstairs, and gulls argued "
    "over yesterday's catch. When at last we sailed, lanterns were coming on along both shores, one "
    "after another, as far as anyone could see."
).split()


def _words(seed: int) -> Iterator[str]:
    """The passage, then its words at random, so that no stretch of it is a loop. A seed skips the passage."""
    chance = random.Random(seed)
    shuffled = (chance.choice(_PASSAGE) for _ in itertools.count())
    words = shuffled if seed else itertools.chain(_PASSAGE, shuffled)
    return itertools.chain([next(words)], (" " + word for word in words))


@functools.lru_cache(maxsize=16)
def whole_answer(behaviour: Behaviour) -> tuple[Delta, ...]:
    def part(kind: str, length: int) -> list[Delta]:
        return [(kind, word) for word in itertools.islice(_words(behaviour.seed), length)]

    deltas = part("reasoning", behaviour.reasoning) + part("text", behaviour.words)
    if behaviour.image:
        deltas.append(("image", "A" * (behaviour.image // 4 * 4)))
    if behaviour.tool:
        deltas += [("tool", '{"note":"'), *part("tool", behaviour.tool), ("tool", '"}')]
    return tuple(deltas)


def endless(behaviour: Behaviour) -> Iterator[Delta]:
    """Deltas of about 1 KB, so that the default cap is reached within a second."""
    if behaviour.fault == "runaway":
        chance = random.Random(behaviour.seed)
        lines = [" " + " ".join(chance.choices(_PASSAGE, k=16)) for _ in range(64)]
        return (("text", "".join(chance.choices(lines, k=10))) for _ in itertools.count())
    words = _words(behaviour.seed + 1)
    # A pattern with one "!" cannot have a shorter period.
    pattern = "".join(itertools.islice(words, behaviour.period)).encode("ascii", "replace").decode()
    return itertools.repeat(("text", pattern[: behaviour.period - 1] + "!"))


def taken_up(deltas: tuple[Delta, ...], written: str, tail: str) -> tuple[Delta, ...]:
    """What a model that obeys a request to repeat its tail and go on would write."""
    skip = len(written) - len(tail)
    rest = []
    for kind, text in deltas:
        if kind == "text":
            text, skip = text[skip:], max(skip - len(text), 0)
        if text:
            rest.append((kind, text))
    return tuple(rest)
