"""From the path that a client asks for to the one that the upstream gets."""

import functools
import re
from urllib.parse import quote, unquote

_ORDINARY = re.compile(r"(/[\w@:-][\w.@:-]*+(?<!\.))+", re.ASCII)
_VERSION = re.compile(r"/v1(?:(?:alpha|beta)\d*)?(?=/|$)")
_ENDS_IN_VERSION = re.compile(_VERSION.pattern + "$")
# Ollama's own API stands beside its /v1. A base that ends in /api/v1 is another provider's.
_OLLAMA_API_ROOT = re.compile(r"(?<!/api)/v1$|/api$")
# The atomic group keeps a path that repeats /models/ from taking quadratic time.
_MODEL_IN_PATH = re.compile(r"(?i).*?/openai/deployments/([^/]+)|(?>.*?/models/)(.+):\w+$")
# Some servers end the path or the segment at these and others read on, so no one endpoint is meant.
_AMBIGUOUS = re.compile(r"[\x00-\x1f\x7f;?#]")
_RESPONSE_ID = re.compile(r"(?<=/responses/)resp_[^/:]+$")
# Clients ask for the same few paths all day.
_remembered = functools.lru_cache(maxsize=64)


class BadPath(ValueError):
    pass


@_remembered
def normalise(path: str) -> str:
    """Resolves dot segments and doubled slashes. Other escapes stay: ids may contain %2F."""
    if _ORDINARY.fullmatch(path):
        return path
    segments: list[str] = []
    for segment in path.split("/"):
        meaning = as_understood("/" + segment)
        if meaning == "/..":
            if not segments:
                raise BadPath("the path leaves the upstream's base path")
            segments.pop()
        elif "/../" in meaning + "/":
            raise BadPath("the path hides a dot segment")
        elif meaning:
            segments.append(segment)
    return "/" + "/".join(segments) + ("/" if segments and path.endswith("/") else "")


@_remembered
def as_understood(path: str) -> str:
    """What the most lenient server, or a chain of them, would take the path to mean. A response's id keeps its case."""
    decoded = _decoded(path)
    if response_id := _RESPONSE_ID.search(decoded):
        return decoded[: response_id.start()].lower() + response_id[0]
    return decoded.lower()


def _decoded(path: str) -> str:
    if _ORDINARY.fullmatch(path):
        return path
    decoded = unquote(unquote(unquote(path)))
    if unquote(decoded) != decoded:
        raise BadPath("the path is percent-encoded too many times over")
    if _AMBIGUOUS.search(decoded):
        raise BadPath("the path has a semicolon, or an encoded ?, # or control character")
    segments = (part.strip(" ") for part in re.split(r"[/\\]", decoded))
    # Servers on Windows drop the dots and spaces that end a segment.
    trimmed = (segment if segment == ".." else segment.rstrip(". ") for segment in segments)
    return "".join("/" + segment for segment in trimmed if segment)


@_remembered
def upstream_path(base_path: str, path: str, *, sdk_adds_version: bool) -> str:
    """Anthropic's and Google's SDKs add the version to their base URL; OpenAI's expects it there."""
    while path.startswith("/v1/v1/"):
        path = path[3:]
    if sdk_adds_version:
        if _ENDS_IN_VERSION.search(base_path) and (version := _VERSION.match(path)):
            path = path[version.end() :]
    elif base_path and (path + "/").startswith("/v1/"):
        path = path[3:]
    return base_path + path


def ollama_path(base_path: str, path: str) -> str:
    is_at_root = path.startswith("/api/") or path == "/"
    return (_OLLAMA_API_ROOT.sub("", base_path) if is_at_root else base_path) + path


@_remembered
def model_in(path: str) -> str | None:
    """Gemini and Vertex name the model in the path, and Azure the deployment."""
    match = _MODEL_IN_PATH.match(_decoded(path))
    return match[1] or match[2] if match else None


@_remembered
def with_model(path: str, model: str) -> str:
    """Works on the decoded path, so that no spelling keeps the client's own model."""
    if not (match := _MODEL_IN_PATH.match(_decoded(path))):
        return path
    start, end = match.span(1 if match[1] else 2)
    before, after = (quote(part, safe="/:@") for part in (match.string[:start], match.string[end:]))
    return before + quote(model.removeprefix("models/"), safe="@") + after
