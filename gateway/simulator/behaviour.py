"""What a request asks the simulator to do: a list such as `stall,after=5,times=1`."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gateway.config import values

FAULTS = {
    "status": "Answers with this HTTP status: `status=503`",
    "silent": "Reads the request and never answers",
    "hangup": "Resets the connection before any headers",
    "stall": "Goes silent and keeps the connection open",
    "pause": "Goes silent for this long, then finishes the answer: `pause=10s`",
    "keepalives": "Sends only keep-alives, for ever",
    "cut": "Ends the response cleanly, with the answer unfinished",
    "reset": "Resets the connection",
    "error": "Sends an error inside the 200",
    "malformed": "Sends one event that is not JSON, and goes on",
    "unterminated": "Finishes the answer but leaves out the terminal event",
    "runaway": "Never stops generating, whatever the token limit",
    "loop": "Repeats one pattern for ever",
}


@dataclass(frozen=True, slots=True)
class Behaviour:
    fault: str | None = None
    status: int = 503
    code: str | None = None
    retry_after: float | None = None
    after: int = 3
    pause: float = 0.0
    period: int = 40
    # When the fault strikes; by default, always.
    times: int | None = None
    rate: float = 1.0
    outage: float = math.inf
    # The healthy answer.
    words: int = 24
    reasoning: int = 0
    tool: int = 0
    image: int = 0
    pace: float = 0.0
    delay: float = 0.0
    limit: float = math.inf
    rps: float = math.inf
    seed: int = 0
    clock: bool = False
    no_prefill: bool = False


def _status(text: str) -> int:
    if not 200 <= (status := values.count(text)) <= 599:
        raise ValueError("use a status from 200 to 599")
    return status


def _share(text: str) -> float:
    if not re.fullmatch(r"0?\.[0-9]+|0|1|1\.0+", text):
        raise ValueError("use a number from 0 to 1")
    return float(text)


def _up_to(most: int, parse: Callable[[str], float] = values.count) -> Callable[[str], int]:
    def parse_bounded(text: str) -> int:
        if (number := parse(text)) > most:
            raise ValueError(f"use at most {most}")
        return int(number)

    return parse_bounded


# Each option's parser, and the value that its bare name stands for.
OPTIONS: dict[str, tuple[Callable[[str], Any], str]] = {
    "status": (_status, "503"),
    "code": (str, ""),
    "retry_after": (values.duration, "1"),
    "after": (values.count, ""),
    "pause": (values.duration, "10s"),
    "period": (_up_to(2**16, values.attempts), ""),
    "times": (values.count, "1"),
    "rate": (_share, ""),
    "outage": (values.duration, ""),
    "words": (_up_to(10**6), ""),
    "reasoning": (_up_to(10**6), "8"),
    "tool": (_up_to(10**6), "8"),
    "image": (_up_to(2**28, values.size_limit), "1MB"),
    "pace": (values.duration, "25ms"),
    "delay": (values.duration, ""),
    "limit": (values.count, ""),
    "rps": (values.attempts, ""),
    "seed": (values.count, ""),
    "clock": (values.boolean, "true"),
    "no_prefill": (values.boolean, "true"),
}


@functools.lru_cache(maxsize=256)
def parse_behaviour(text: str) -> Behaviour:
    """An ordinary model's name is healthy. Other mistakes raise ValueError."""
    chosen: dict[str, Any] = {}
    # Some clients read a comma in a model's name as a list of models.
    entries = values.items(text.replace("+", ","))
    unknown = []
    for entry in entries:
        name, has_value, value = (part.strip() for part in entry.partition("="))
        name = name.lower().replace("-", "_")
        if name in OPTIONS:
            parse, default = OPTIONS[name]
            try:
                chosen[name] = parse(value or default)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        elif name in FAULTS and not has_value:
            chosen["fault"] = name
        elif name != "healthy":
            unknown.append(name)
    if unknown and (len(unknown) < len(entries) or "=" in text or "," in text):
        raise ValueError(f"{unknown[0]} is none of: {', '.join({**FAULTS, **OPTIONS})}")
    for name in FAULTS:
        if name in chosen:  # A fault that takes a value.
            chosen.setdefault("fault", name)
    return Behaviour(**chosen)
