"""Reads flags, the environment, `.env` and the TOML file into one mapping that remembers its sources."""

import difflib
import io
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dotenv
import dotenv.parser

from gateway.config.settings import (
    DEFAULT_ROUTE,
    SECRETS,
    ProcessSettings,
    RouteSettings,
    SettingsError,
    variable_name,
)
from gateway.config.values import route_name


def _with_secret_files(names: Mapping[str, object]) -> list[str]:
    return [*names, *(f"{name}_file" for name in names if name in SECRETS)]


ROUTE_NAMES = _with_secret_files(RouteSettings.model_fields)
ALL_NAMES = [*ROUTE_NAMES, *_with_secret_files(ProcessSettings.model_fields), "config"]
# What other tools call our settings: too far in spelling to be found, too likely to be ignored.
_SYNONYMS = {
    "max_tokens": "max_output_tokens",
    "max_retries": "max_attempts",
    "retries": "max_attempts",
    "max_bytes": "max_response_bytes",
    "upstream_api_key": "api_key",
    "upstream_base_url": "upstream",
}
# Kubernetes injects these for every Service whose name starts with "gateway".
_SERVICE_LINK = re.compile(r"(^|_)(service_(host|port)|port$|port_\d+_)")


@dataclass(frozen=True, slots=True)
class Given:
    text: str = field(repr=False)
    variable: str
    source: str

    def __str__(self) -> str:
        return f"{self.variable} ({self.source})"


# By route, then by setting. Process settings stand with the default route's.
GivenSettings = dict[str, dict[str, Given]]


def read_sources(flags: Mapping[str, str], environment: Mapping[str, str], env_file: Path) -> GivenSettings:
    layers = [
        _read_variables(_read_env_file(env_file), ".env"),
        _read_variables(environment, "environment"),
        _layer(
            (DEFAULT_ROUTE, name, Given(text, "--" + name.replace("_", "-"), "flag")) for name, text in flags.items()
        ),
    ]
    if config := _merge(layers)[DEFAULT_ROUTE].get("config"):
        layers.insert(0, _layer(_read_toml(config)))
    merged = _merge(layers)
    for settings in merged.values():
        for name in SECRETS & settings.keys():
            settings[name] = _follow_secret_file(settings[name])
    return merged


def _merge(layers: list[GivenSettings]) -> GivenSettings:
    merged: GivenSettings = {DEFAULT_ROUTE: {}}
    for layer in layers:
        for route, settings in layer.items():
            merged.setdefault(route, {}).update(settings)
    return merged


def _layer(entries: Iterator[tuple[str, str, Given]]) -> GivenSettings:
    layer: GivenSettings = {}
    for route, name, given in entries:
        # `docker run --env-file` and Compose's list form keep the quotes that a shell would remove.
        text = re.sub(r"""(?s)^(["'])(.*)\1$""", r"\2", given.text.strip()).strip()
        if not text:
            continue
        settings = layer.setdefault(route, {})
        name = name.removesuffix("_file")
        if name in settings:
            raise SettingsError(f"{given} and {settings[name]} set the same thing: remove one")
        settings[name] = Given(text, given.variable, given.source)
    return layer


def _read_text(path: Path, named_by: object) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingsError(f"{named_by}: cannot read the file: {error.strerror}") from None
    except ValueError:
        raise SettingsError(f"{named_by}: save the file as UTF-8") from None


def _follow_secret_file(given: Given) -> Given:
    if not given.variable.lower().endswith(("_file", "-file")):
        return given
    if not (secret := _read_text(Path(given.text).expanduser(), given).strip()):
        raise SettingsError(f"{given}: the file is empty; put the secret in it")
    return Given(secret, given.variable, given.source)


def _read_env_file(path: Path) -> dict[str, str]:
    # Some projects keep a virtual environment under this name.
    if not path.exists() or path.is_dir():
        return {}
    lines = []
    for binding in dotenv.parser.parse_stream(io.StringIO(text := _read_text(path, path))):
        ours = re.search(r"(?im)^[^#=\n]*?\b(gateway_\w+)", binding.original.string)
        if ours and (binding.error or binding.value is None):
            raise SettingsError(f"{ours[1]} ({path}): write the line as NAME=value, with quotes closed")
        if not binding.error:
            lines.append(binding.original.string)
    if "\0" in text:
        raise SettingsError(f"{path}: save the file as UTF-8")
    variables = dotenv.dotenv_values(stream=io.StringIO("".join(lines)))
    return {name: value or "" for name, value in variables.items()}


def _read_variables(variables: Mapping[str, str], source: str) -> GivenSettings:
    def entries() -> Iterator[tuple[str, str, Given]]:
        for variable, text in variables.items():
            given = Given(text, variable, source)
            prefix, _, name = variable.lower().partition("_")
            if prefix != "gateway":
                if name in ALL_NAMES and _closest(prefix, ["gateway"]):
                    raise SettingsError(f"{given} is not a setting: did you mean {variable_name(name)}?")
            elif _SERVICE_LINK.search(name) or not text.strip():
                continue
            elif match := re.fullmatch(r"routes__(.+?)__(.+)", name):
                yield _checked(route_name(match[1]), match[2], given)
            elif name.startswith(("route_", "routes_")) and name.endswith(tuple(ROUTE_NAMES)):
                raise SettingsError(f"{given} is not a setting: write GATEWAY_ROUTES__<NAME>__<SETTING>")
            elif name in ALL_NAMES or _closest(name, ALL_NAMES):
                yield _checked(DEFAULT_ROUTE, name, given)

    return _layer(entries())


def _closest(name: str, known: list[str]) -> str | None:
    matches = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    return _SYNONYMS.get(name) or (matches[0] if matches else None)


def _checked(route: str, name: str, given: Given) -> tuple[str, str, Given]:
    known = ALL_NAMES if route == DEFAULT_ROUTE else ROUTE_NAMES
    if name in known:
        return route, name, given
    if name in ALL_NAMES:
        raise SettingsError(f"{given} applies to the whole process: set {variable_name(name)}")
    if not (meant := _closest(name, known)):
        raise SettingsError(f"{given} is not a setting: `gateway serve --help` lists them")
    spelt = variable_name(meant, route) if given.variable.upper().startswith("GATEWAY_") else meant
    raise SettingsError(f"{given} is not a setting: did you mean {spelt}?")


def _read_toml(config: Given) -> Iterator[tuple[str, str, Given]]:
    try:
        document = tomllib.loads(_read_text(Path(config.text).expanduser(), config))
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{config}: not valid TOML: {error}") from None
    for key, value in document.items():
        if key.lower() != "routes":
            yield _checked(DEFAULT_ROUTE, route_name(key), Given(_as_text(value), key, config.text))
        elif not isinstance(value, dict) or not all(isinstance(table, dict) for table in value.values()):
            raise SettingsError(f"{key} ({config.text}): write each route as a [routes.<name>] table")
        else:
            for route, table in value.items():
                for name, entry in table.items():
                    given = Given(_as_text(entry), f"{key}.{route}.{name}", config.text)
                    yield _checked(route_name(route), route_name(name), given)


def _as_text(value: Any) -> str:
    if isinstance(value, dict):
        return "\n".join(f"{name}={entry}" for name, entry in value.items())
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
