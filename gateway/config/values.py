"""Setting values as people type them.

A parser's ValueError says what would be accepted and never quotes its input, which may be a
secret pasted into the wrong variable.
"""

import math
import re

# A limit that is switched off is infinite, so comparisons and min() need no special case.
OFF = math.inf

_NUMBER = r"(\d[\d_]*\.?\d*|\.\d+)"
_SECONDS = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600.0),
}
_BYTES = {
    **dict.fromkeys(("", "b", "byte", "bytes"), 1),
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmg", 1)},
    **{f"{prefix}i{b}": 1024**power for power, prefix in enumerate("kmg", 1) for b in ("", "b")},
}
_HEADER_NAME = r"[A-Za-z0-9!#$%&'*+.^_`|~-]+"
# A comma starts a new header only before `name=`, so that values can be lists themselves.
_HEADER = re.compile(
    rf'[\s,]*({_HEADER_NAME})\s*= *(?:"([ -~]*?)"|([ -~]*?))(?=\s*[,\n][\s,]*{_HEADER_NAME}\s*=|[\s,]*\Z)'
)
_PRINTABLE = re.compile(r"[ -~]+")


def _is_off(text: str) -> bool:
    return text.lower() in ("off", "false")


def _figure(text: str) -> str:
    """Wherever a number is expected, `off` is another way to write 0."""
    return "0" if _is_off(text) else text.lower()


def duration(text: str) -> float:
    """Seconds; zero is allowed."""
    compact = _figure("".join(text.split()))
    if re.fullmatch(_NUMBER, compact):
        compact += "s"
    parts = re.findall(_NUMBER + "([a-z]+)", compact)
    if not parts or "".join(map("".join, parts)) != compact or any(u not in _SECONDS for _, u in parts):
        raise ValueError("use a duration such as 30, 30s, 500ms, 2m or 1h")
    return sum(float(number.replace("_", "")) * _SECONDS[unit] for number, unit in parts)


def time_limit(text: str) -> float:
    return duration(text) or OFF


def automatic_time_limit(text: str) -> float | None:
    """None stands for `auto`."""
    return None if text.lower() == "auto" else time_limit(text)


def size_limit(text: str) -> float:
    match = re.fullmatch(_NUMBER + r"\s*([a-z]*)", _figure(text))
    if match and match[2] in _BYTES:
        size = float(match[1].replace("_", "")) * _BYTES[match[2]]
        # Bytes have no fraction: 64.000 is somebody's way of writing 64000.
        is_whole = "." not in match[1].removesuffix(".0") or _BYTES[match[2]] > 1
        if is_whole and (size == 0 or 1 <= size < OFF):
            return int(size) or OFF
    raise ValueError("use a size such as 4096, 64KB or 1MiB, or off")


def repeat_limit(text: str) -> float:
    if (size := size_limit(text)) < 64:
        raise ValueError("use 64 bytes or more, or off; 4KiB suits most answers")
    return size


def count(text: str) -> int:
    if not (match := re.fullmatch(r"(\d[\d_]{0,17})(\.0)?", _figure(text))):
        raise ValueError("use a whole number, without separators")
    return int(match[1].replace("_", ""))


def count_limit(text: str) -> float:
    return count(text) or OFF


def attempts(text: str) -> int:
    if (number := count(text)) < 1:
        raise ValueError("use 1 or more; the first attempt counts, so 1 means no retries")
    return number


def ratio_limit(text: str) -> float:
    if not (match := re.fullmatch(_NUMBER + r"\s*(%?)", _figure(text))):
        raise ValueError("use a ratio such as 0.2 or 20%, or off")
    return float(match[1].replace("_", "")) / (100 if match[2] else 1) or OFF


def keyword(text: str, *, among: tuple[str, ...]) -> str:
    if text.lower() not in among:
        raise ValueError(f"use one of {', '.join(among)}")
    return text.lower()


def boolean(text: str) -> bool:
    truths = ("true", "yes", "on", "1")
    return keyword(text, among=(*truths, "false", "no", "off", "0")) in truths


def items(text: str) -> tuple[str, ...]:
    return tuple(item for part in re.split(r"[,\n]", text) if (item := part.strip()))


def patterns(text: str) -> tuple[str, ...]:
    listed = items(text)
    # Each of these is a list in some other syntax, which as a pattern would match nothing.
    if any(re.search(r"""[\s;"']""", pattern) for pattern in listed):
        raise ValueError("use patterns separated by commas, without quotes, such as gpt-*,o3; ? matches a space")
    return listed


def route_name(text: str) -> str:
    return text.lower().replace("-", "_")


def route_names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(route_name, items(text))))


def continuation_causes(text: str) -> tuple[str, ...]:
    if _is_off(text):
        return ()
    return tuple(keyword(item, among=("interruption", "length")) for item in items(text))


def statuses_and_codes(text: str) -> tuple[str, ...]:
    listed = () if _is_off(text) else items(text.lower())
    # A class or a range of statuses would be taken for an error code, and never match.
    if not all(re.fullmatch(r"(?![123]\d\d$|\d.x$|\d+-\d+$)[a-z0-9_.:/-]+", item) for item in listed):
        raise ValueError("list each status from 400 up, and each error code, such as 404,model_not_found")
    return listed


def allowed_paths(text: str) -> tuple[str, ...]:
    listed = tuple("guarded" if item.lower() == "guarded" else item for item in items(text))
    if not listed or not all(re.fullmatch(r"guarded|[/*][!#-&(-~]*", item) for item in listed):
        raise ValueError("use guarded, or patterns that start with a slash, such as guarded,/v1/audio/*")
    return listed


def client_names(text: str) -> tuple[str, ...]:
    """`*` lets a route undo the list that it would inherit."""
    if not (listed := items(text)):
        raise ValueError("list at least one name from CLIENT_KEYS, or * for all")
    return () if listed == ("*",) else listed


def api_key(text: str) -> str:
    if text.lower() in ("none", "client"):
        return text.lower()
    key = re.sub(r"(?i)^bearer\s+", "", text)
    if not _PRINTABLE.fullmatch(key):
        raise ValueError("use the key alone, on one line, in ASCII")
    return key


def headers(text: str) -> tuple[tuple[bytes, bytes], ...]:
    matches = list(_HEADER.finditer(text))
    if not matches or not re.fullmatch(r"[\s,]*", _HEADER.sub("", text)):
        raise ValueError("use name=value,name=value, in ASCII")
    found = []
    for match in matches:
        if (name := match[1].lower()) in ("content-length", "content-encoding", "transfer-encoding", "connection"):
            raise ValueError(f"remove {name}, which describes the connection or the body")
        found.append((name.encode(), (match[2] or match[3] or "").encode()))
    return tuple(found)


def client_keys(text: str) -> dict[bytes, str]:
    """Each key with its client's name."""
    named = {}
    for position, entry in enumerate(items(text), 1):
        name, key = map(str.strip, entry.split(":", 1)) if ":" in entry else (f"client-{position}", entry)
        if not (name and name.isprintable() and re.fullmatch(r"[!-~]+", key)) or re.search("[\"']", entry):
            raise ValueError("use key or name:key, separated by commas, in ASCII, with no spaces or quotes")
        named[key.encode()] = name
    if not named:
        raise ValueError("list at least one key")
    return named


def origins(text: str) -> tuple[str, ...]:
    listed = tuple(item.lower().rstrip("/") for item in items(text))
    if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin) for origin in listed):
        raise ValueError("use origins such as https://app.example.com, without a path, or *")
    return listed


def show_duration(seconds: float) -> str:
    if seconds == OFF:
        return "off"
    for unit, length in (("h", 3600), ("m", 60), ("s", 1)):
        if seconds >= length and seconds % length == 0:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds * 1000:g}ms" if 0 < seconds < 1 else f"{seconds:g}s"


def show_size(size: float) -> str:
    if size == OFF:
        return "off"
    for unit, length in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size % length == 0:
            return f"{size // length:.0f}{unit}"
    return f"{size:.0f} bytes"
