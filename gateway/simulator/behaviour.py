"""What a request asks the simulator to do: a list such as `stall,after=5,times=1`."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any
from urllib.parse import quote

from gateway.config import values
from gateway.simulator.rate_limits import RateLimit

FAULTS = {
    "status": "Answers with this HTTP status: `status=503`",
    "silent": "Reads the request and never answers",
    "hangup": "Resets the connection before any headers",
    "loading": 'Answers 503 "Loading model": `loading,outage=10s`',
    "redirect": "Answers 307, to itself or to another origin: `redirect=http://127.0.0.1:8091`",
    "webpage": "Sends a web page under a 200",
    "foreign": "Sends JSON that is no answer under a 200",
    "mismatch": "Sends a whole answer for a stream, and a stream for a whole answer",
    "busy": "Sends keep-alives for this long, then a healthy answer: `busy=10s`",
    "empty": "Finishes an answer with nothing in it",
    "done_only": "Sends a keep-alive and the terminal event, and nothing else",
    "stall": "Goes silent and keeps the connection open",
    "pause": "Goes silent for this long, then finishes the answer: `pause=10s`",
    "keepalives": "Sends only keep-alives, for ever",
    "cut": "Ends the response cleanly, with the answer unfinished",
    "reset": "Resets the connection",
    "error": "Sends an error inside the 200",
    "crash": "Sends an error that is in no dialect's shape, then the terminal event",
    "abort": "Ends with a finish reason that means failure",
    "torn": "Finishes a tool call whose arguments stop inside a string",
    "malformed": "Sends one event that is not JSON, and goes on",
    "unterminated": "Finishes the answer but leaves out the terminal event",
    "runaway": "Never stops generating, whatever the token limit",
    "loop": "Repeats one pattern for ever",
}


def _status(text: str) -> int:
    if not 200 <= (status := values.count(text)) <= 599:
        raise ValueError("use a status from 200 to 599")
    return status


def _share(text: str) -> float:
    if not re.fullmatch(r"0?\.[0-9]+|0|1|1\.0+", text):
        raise ValueError("use a number from 0 to 1")
    return float(text)


def _period(text: str) -> float:
    if not 0 < (seconds := values.duration(text)) <= 86_400:
        raise ValueError("use a time above 0 and up to a day")
    return seconds


def _up_to(most: int, parse: Callable[[str], float] = values.count) -> Callable[[str], int]:
    def parse_bounded(text: str) -> int:
        if (number := parse(text)) > most:
            raise ValueError(f"use at most {most}")
        return int(number)

    return parse_bounded


def _option(default: Any, parse: Callable[[str], Any], *, alone: str = "") -> Any:
    """*alone* is the value that the option's bare name stands for."""
    return field(default=default, metadata={"option": (parse, alone)})


_USUAL_PART_DELTAS = 8


@dataclass(frozen=True, slots=True)
class Behaviour:
    fault: str | None = None
    status: int = _option(503, _status, alone="503")
    code: str | None = _option(None, str)
    retry_after: float | None = _option(None, values.duration, alone="1")
    redirect: str = _option("", functools.partial(quote, safe=":/[]"))
    after: int = _option(3, values.count)
    during: str | None = _option(None, functools.partial(values.keyword, among=("reasoning", "text", "tool")))
    pause: float = _option(0.0, values.duration, alone="10s")
    busy: float = _option(0.0, values.duration, alone="10s")
    beat: float = _option(0.0, values.duration)
    period: int = _option(40, _up_to(2**16, values.attempts))
    # When the fault strikes; by default, always.
    times: int | None = _option(None, values.count, alone="1")
    rate: float = _option(1.0, _share)
    outage: float = _option(math.inf, values.duration)
    # The healthy answer.
    words: int = _option(24, _up_to(10**6))
    reasoning: int = _option(0, _up_to(10**6), alone=str(_USUAL_PART_DELTAS))
    tool: int = _option(0, _up_to(10**6), alone=str(_USUAL_PART_DELTAS))
    image: int = _option(0, _up_to(2**28, values.size_limit), alone="1MB")
    pace: float = _option(0.0, values.duration, alone="25ms")
    delay: float = _option(0.0, values.duration)
    limit: float = _option(math.inf, values.count)
    seed: int = _option(0, values.count)
    clock: bool = _option(False, values.boolean, alone="true")
    no_prefill: bool = _option(False, values.boolean, alone="true")
    json: bool = _option(False, values.boolean, alone="true")
    rate_limit: RateLimit | None = None
    advice: bool = _option(True, values.boolean, alone="true")


# The options that set a rate limit, and its kind.
_RATE_LIMITS = {"bucket": "bucket", "window": "window", "rps": "window", "slots": "slots"}
OPTIONS: dict[str, tuple[Callable[[str], Any], str]] = {
    **{option.name: option.metadata["option"] for option in fields(Behaviour) if option.metadata},
    **dict.fromkeys(_RATE_LIMITS, (values.attempts, "")),
    "per": (_period, ""),
    "tokens": (values.boolean, "true"),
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
            parse, alone = OPTIONS[name]
            try:
                chosen[name] = parse(value or alone)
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
    if (needed := "tool" if chosen.get("fault") == "torn" else chosen.get("during")) in ("reasoning", "tool"):
        chosen.setdefault(needed, _USUAL_PART_DELTAS)
    period, unit = chosen.pop("per", 1.0), "tokens" if chosen.pop("tokens", False) else "requests"
    limits = [RateLimit(kind, chosen.pop(name), period, unit) for name, kind in _RATE_LIMITS.items() if name in chosen]
    if len(limits) > 1:
        raise ValueError(f"use only one of: {', '.join(_RATE_LIMITS)}")
    return Behaviour(**chosen, rate_limit=limits[0] if limits else None)
