"""From the path that a client asks for to the one that the upstream gets."""

import re
from urllib.parse import quote, unquote

from gateway.config.values import BaseUrl

_ORDINARY = re.compile(r"(/[\w@:-][\w.@:-]*)+", re.ASCII)
_VERSION = re.compile(r"/v\d+(?:(?:alpha|beta)\d*)?(?=/|$)")
_ENDS_IN_VERSION = re.compile(_VERSION.pattern + "$")
_MODEL_IN_PATH = re.compile(r"(?i)(?<=/models/).+(?=(?::|%3a)\w+$)|(?<=/openai/deployments/)[^/]+")


class BadPath(ValueError):
    pass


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
        elif "/../" in meaning + "/" or re.search(r"[\x00-\x1f\x7f]", meaning):
            raise BadPath("the path hides a dot segment or a control character")
        elif meaning:
            segments.append(segment)
    return "/" + "/".join(segments) + ("/" if segments and path.endswith("/") else "")


def as_understood(path: str) -> str:
    """What the most lenient server, or a chain of them, would take the path to mean."""
    if _ORDINARY.fullmatch(path):
        return path.lower()
    decoded = unquote(unquote(unquote(path)))
    if unquote(decoded) != decoded:
        raise BadPath("the path is percent-encoded too many times over")
    segments = (part.partition(";")[0].strip(" ") for part in re.split(r"[/\\]", re.split("[?#]", decoded)[0]))
    return "".join("/" + segment for segment in segments if segment not in ("", ".")).lower()


def upstream_path(base: BaseUrl, path: str, *, sdk_adds_version: bool) -> str:
    """Anthropic's and Google's SDKs add the version to their base URL; OpenAI's expects it there."""
    while path.startswith("/v1/v1/"):
        path = path[3:]
    if sdk_adds_version:
        if _ENDS_IN_VERSION.search(base.path) and (version := _VERSION.match(path)):
            path = path[version.end() :]
    elif base.path and (path + "/").startswith("/v1/"):
        path = path[3:]
    return base.path + path


def model_in(path: str) -> str | None:
    """Gemini and Vertex name the model in the path, and Azure the deployment."""
    match = _MODEL_IN_PATH.search(path)
    return unquote(match[0]) if match else None


def with_model(path: str, model: str) -> str:
    return _MODEL_IN_PATH.sub(lambda _: quote(model.removeprefix("models/"), safe="@"), path, count=1)
