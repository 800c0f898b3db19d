"""Reads flags, the environment, `.env` and the TOML file into one mapping that remembers its sources."""

import difflib
import io
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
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
    "max_connections": "max_concurrency",
    "max_bytes": "max_response_bytes",
    "upstream_api_key": "api_key",
    "upstream_base_url": "upstream",
    "upstream_headers": "headers",
}
# Spelt much like MODEL, FALLBACKS and IDLE_TIMEOUT, but words in their own right, which applications use.
_FOREIGN_WORD = re.compile(r"(modes?|callbacks?|db)(_|$)")
# Endings that other tools' names have, and ours do not: GATEWAY_IDLE_TIMEOUT_MS, GATEWAY_CONFIG_PATH.
_FOREIGN_ENDING = re.compile(r"_(seconds|secs?|s|ms|file|path|addr|address)$")
_UNEXPANDED = re.compile(r"\$[{(]\w+[})]|(^|[\s,:=])\$[A-Z]+_[A-Z_]+($|,)")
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
            settings[name] = _read_secret(settings[name])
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


def _read_text(path: str | Path, named_by: object) -> str:
    try:
        return Path(os.path.expanduser(path)).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingsError(f"{named_by}: cannot read the file: {error.strerror}") from None
    except ValueError:
        raise SettingsError(f"{named_by}: save the file as UTF-8") from None


def _read_secret(given: Given) -> Given:
    if not given.variable.lower().endswith(("_file", "-file")):
        # As a client key, the variable's name would be one that anybody can guess.
        if _UNEXPANDED.search(given.text):
            raise SettingsError(f"{given} holds a variable's name, not its value: only ${{NAME}} in .env is expanded")
        return given
    if not (secret := _read_text(given.text, given).strip()):
        raise SettingsError(f"{given}: the file is empty; put the secret in it")
    return Given(secret, given.variable, given.source)


def _read_env_file(path: Path) -> dict[str, str]:
    # Some projects keep a virtual environment under this name.
    if not os.path.exists(path) or path.is_dir():
        return {}
    lines = []
    for binding in dotenv.parser.parse_stream(io.StringIO(text := _read_text(path, path))):
        ours = re.search(r"(?im)^[^#=\n]*?\b(gateway_\w+)", binding.original.string)
        if ours and binding.error and closest_name(re.sub(r"^gateway_(routes__.+__)?", "", ours[1].lower())):
            raise SettingsError(f"{ours[1]} ({path}): write the line as NAME=value, with quotes closed")
        if not binding.error:
            lines.append(binding.original.string)
    if "\0" in text:
        raise SettingsError(f"{path}: save the file as UTF-8")
    variables = dotenv.dotenv_values(stream=io.StringIO("".join(lines)))
    return {name: value or "" for name, value in variables.items()}


def _read_variables(variables: Mapping[str, str], source: str) -> GivenSettings:
    given = (Given(text, variable, source) for variable, text in variables.items() if text.strip())
    return _layer(filter(None, map(_as_setting, given)))


def _as_setting(given: Given) -> tuple[str, str, Given] | None:
    """None for a variable that belongs to another program."""
    prefix, _, name = given.variable.lower().partition("_")
    if prefix != "gateway":
        # LLMGATEWAY_API_KEY is another product's; GATWAY_API_KEY is a slip.
        if name in ALL_NAMES and "gateway" not in prefix and difflib.get_close_matches(prefix, ["gateway"], cutoff=0.8):
            raise SettingsError(f"{given} is not a setting: did you mean {variable_name(name)}?")
        return None
    if match := re.fullmatch(r"routes__(.+?)__(.+)", name):
        return _checked(route_name(match[1]), match[2], given)
    if _SERVICE_LINK.search(name):
        return None
    if name.startswith("routes__") or (re.search(r"^routes?_|.__", name) and name.endswith(tuple(ROUTE_NAMES))):
        raise SettingsError(f"{given} is not a setting: write GATEWAY_ROUTES__<NAME>__<SETTING>")
    return _checked(DEFAULT_ROUTE, name, given) if closest_name(name) else None


def closest_name(name: str, known: list[str] = ALL_NAMES) -> str | None:
    """The setting that *name* is, or was probably meant to be."""
    if name in known:
        return name
    if _FOREIGN_WORD.match(name):
        return None
    matches = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    guesses = [_SYNONYMS.get(name), *matches, _FOREIGN_ENDING.sub("", name)]
    return next((guess for guess in guesses if guess in known), None)


def _checked(route: str, name: str, given: Given) -> tuple[str, str, Given]:
    known = ALL_NAMES if route == DEFAULT_ROUTE else ROUTE_NAMES
    if name in known:
        return route, name, given
    if name in ALL_NAMES:
        raise SettingsError(f"{given} applies to the whole process: set {variable_name(name)}")
    if not (meant := closest_name(name, known)):
        raise SettingsError(f"{given} is not a setting: `gateway serve --help` lists them")
    spelt = variable_name(meant, route) if given.variable.upper().startswith("GATEWAY_") else meant
    raise SettingsError(f"{given} is not a setting: did you mean {spelt}?")


def _read_toml(config: Given) -> Iterator[tuple[str, str, Given]]:
    try:
        document = tomllib.loads(_read_text(config.text, config))
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{config}: not valid TOML: {error}") from None
    for key, value in document.items():
        if key.lower() not in ("routes", "route"):
            yield _toml_entry(DEFAULT_ROUTE, key, value, Given("", key, config.text))
        elif key.lower() == "route" or not isinstance(value, dict) or {type(t) for t in value.values()} - {dict}:
            raise SettingsError(f"{key} ({config.text}): write each route as a [routes.<name>] table")
        else:
            for route, table in value.items():
                for name, entry in table.items():
                    yield _toml_entry(route_name(route), name, entry, Given("", f"{key}.{route}.{name}", config.text))


def _toml_entry(route: str, key: str, value: Any, place: Given) -> tuple[str, str, Given]:
    """Writes the value as a variable would have it, so that one parser serves every source."""
    _, name, _ = _checked(route, route_name(key), place)
    if isinstance(value, dict):
        if not (form := {"headers": '{}="{}"', "client_keys": "{}:{}"}.get(name)):
            raise SettingsError(f"{place}: write it as {name} = <value>, not as a table")
        value = [form.format(*pair) for pair in value.items()]
    return route, name, replace(place, text=",".join(map(str, value)) if isinstance(value, list) else str(value))
