"""Turns what was given into a checked configuration."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from gateway.config.routes import Route, RouteTable
from gateway.config.settings import (
    BOUND_TO_UPSTREAM,
    DEFAULT_ROUTE,
    NEVER_INHERITED,
    ProcessSettings,
    RouteSettings,
    SettingsError,
    variable_name,
)
from gateway.config.sources import Given, GivenSettings, read_sources
from gateway.config.values import is_loopback

_Model = TypeVar("_Model", bound=BaseModel)

# A route of such a name would swallow the first segment of that endpoint's path.
_ENDPOINT_NAMES = re.compile(
    r"v\d+((alpha|beta)\d*)?|api|chat|completions|responses|messages|embeddings|rerank|models|files|audio"
    r"|images|videos|batches|moderations|uploads?|realtime|conversations|assistants|threads|vector_stores"
    r"|fine_tuning|containers|projects|tokenize|healthz|readyz|metrics|status"
)
_NO_UPSTREAM = (
    "GATEWAY_UPSTREAM is not set: run `gateway serve --upstream https://api.openai.com/v1`, or try `gateway demo`"
)


@dataclass(frozen=True, slots=True)
class Config:
    process: ProcessSettings
    routes: RouteTable
    # Where each value came from, inherited ones included.
    given: GivenSettings

    @property
    def holds_credential(self) -> bool:
        return any(route.holds_credential for route in self.routes.by_name.values())


def load_process_settings(flags: Mapping[str, str], environment: Mapping[str, str], env_file: Path) -> ProcessSettings:
    return _validate(ProcessSettings, read_sources(flags, environment, env_file)[DEFAULT_ROUTE])


def load_config(flags: Mapping[str, str], environment: Mapping[str, str], env_file: Path) -> Config:
    """Raises SettingsError for the first thing that is wrong."""
    own = read_sources(flags, environment, env_file)
    defaults = own[DEFAULT_ROUTE]
    process = _validate(ProcessSettings, defaults)
    given = {name: _inherit(name, settings, defaults) for name, settings in own.items()}
    if "upstream" not in defaults:
        # Without a default route its values are still checked: every named route might override them.
        _validate(RouteSettings, {**defaults, "upstream": Given("http://unused", "", "")})
        if len(given) == 1:
            raise SettingsError(_NO_UPSTREAM)
        if stranded := sorted((NEVER_INHERITED | BOUND_TO_UPSTREAM) & defaults.keys()):
            raise SettingsError(
                f"{defaults[stranded[0]]} applies to no route: set GATEWAY_UPSTREAM, "
                f"or move it to {variable_name(stranded[0], '<name>')}"
            )
    routes = RouteTable(
        _validate(Route, settings, name=name) for name, settings in given.items() if "upstream" in settings
    )
    config = Config(process, routes, given)
    _check_models(routes)
    for route in routes.by_name.values():
        _check_fallbacks(route, routes)
        _check_credential_path(route, routes)
    _check_listeners(config)
    return config


def _inherit(name: str, own: dict[str, Given], defaults: dict[str, Given]) -> dict[str, Given]:
    if name == DEFAULT_ROUTE:
        return own
    example = next(iter(own.values()))
    if not re.fullmatch(r"[a-z0-9][a-z0-9_]*", name):
        raise SettingsError(f"{example}: name the route with letters, digits, - and _")
    if _ENDPOINT_NAMES.fullmatch(name):
        raise SettingsError(f"{example}: `{name}` is an endpoint's name; call the route something else")
    if "upstream" not in own and "upstream" not in defaults:
        raise SettingsError(f"{example} belongs to a route with no upstream: set {variable_name('upstream', name)}")
    withheld = NEVER_INHERITED | BOUND_TO_UPSTREAM if "upstream" in own else NEVER_INHERITED
    return {setting: given for setting, given in defaults.items() if setting not in withheld} | own


def _validate(model: type[_Model], given: dict[str, Given], **fixed: str) -> _Model:
    try:
        return model.model_validate({name: value.text for name, value in given.items()} | fixed)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        fix = error["msg"].removeprefix("Value error, ")
        raise SettingsError(f"{given[str(error['loc'][0])]}: {fix}") from None


def _check_models(routes: RouteTable) -> None:
    claimed: dict[str, Route] = {}
    for route in routes.by_name.values():
        for pattern in route.models:
            if (rival := claimed.setdefault(pattern, route)) is not route:
                raise SettingsError(
                    f"{route.variable('models')} and {rival.variable('models')} both list {pattern}: "
                    "keep it in one, and name the other in its FALLBACKS"
                )


def _check_fallbacks(route: Route, routes: RouteTable) -> None:
    others = [name for name in routes.by_name if name != route.name]
    if not set(route.fallbacks) <= set(others):
        unknown = next(name for name in route.fallbacks if name not in others)
        raise SettingsError(
            f"{route.variable('fallbacks')}: there is no other route named {unknown[:32]!r}; "
            f"choose from: {', '.join(others) or 'none are defined'}"
        )


def _check_credential_path(route: Route, routes: RouteTable) -> None:
    """Refuses any way for a client's credential to reach an origin that the client did not address."""
    addressed = [route, routes.default] if route.models else [route]
    for reached in (route, *(routes.by_name[name] for name in route.fallbacks)):
        if reached.api_key is None and any(
            entry is None or entry.upstream.origin != reached.upstream.origin for entry in addressed
        ):
            raise SettingsError(
                f"{reached.variable('api_key')} is needed, as requests reach this route by MODELS or "
                "FALLBACKS and it is not the origin that they addressed: set a key, `none`, "
                "or `client` to forward the client's"
            )


def _check_listeners(config: Config) -> None:
    process = config.process
    if process.admin_listen and process.admin_listen.port == process.listen.port != 0:
        raise SettingsError("GATEWAY_ADMIN_LISTEN: use a port other than GATEWAY_LISTEN's")
    guarded = process.client_keys or process.allow_anonymous or is_loopback(process.listen.host)
    if config.holds_credential and not guarded:
        raise SettingsError(
            f"GATEWAY_CLIENT_KEYS is needed, as anyone who reaches {process.listen} could spend the "
            "upstream key: set it, or GATEWAY_ALLOW_ANONYMOUS=true on a private network"
        )
