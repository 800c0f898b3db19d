"""Turns what was given into a checked configuration."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from gateway.config.addresses import is_loopback
from gateway.config.routes import Route, RouteTable
from gateway.config.settings import (
    BOUND_TO_UPSTREAM,
    DEFAULT_ROUTE,
    DESTINATIONS,
    NEVER_INHERITED,
    SECRETS,
    ProcessSettings,
    RouteSettings,
    SettingsError,
    variable_name,
)
from gateway.config.sources import Given, GivenSettings, read_secret_files, read_sources
from gateway.config.values import route_names

_Model = TypeVar("_Model", bound=BaseModel)

# A route of such a name would swallow the first segment of that endpoint's path.
_ENDPOINT_NAMES = re.compile(
    r"v\d+((alpha|beta)\d*)?|api|chat|completions|responses|messages|embeddings|rerank|models|files|audio"
    r"|images|videos|batches|moderations|uploads?|realtime|conversations|assistants|threads|vector_stores"
    r"|fine_tuning|containers|projects|tokenize|healthz|readyz|metrics|status"
)
_MEMBER = "route that has an UPSTREAM and no POOL"
_NO_UPSTREAM = (
    "GATEWAY_UPSTREAM is not set: run `gateway serve --upstream https://api.openai.com/v1`, or try `gateway demo`"
)


@dataclass(frozen=True, slots=True)
class Config:
    process: ProcessSettings
    routes: RouteTable
    # Where each value came from, inherited ones included.
    given: GivenSettings
    # What it was built from, so that it can be built again with only a secret changed.
    sources: GivenSettings
    secrets: dict[Given, str] = field(repr=False)

    @property
    def holds_credential(self) -> bool:
        return any(route.holds_credential for route in self.routes.by_name.values())

    @property
    def listed_clients(self) -> set[str]:
        return {name for route in self.routes.by_name.values() for name in route.clients}


def load_process_settings(flags: Mapping[str, str], environment: Mapping[str, str], env_file: Path) -> ProcessSettings:
    """Without the secrets."""
    given = read_sources(flags, environment, env_file)[DEFAULT_ROUTE]
    return _validate(ProcessSettings, {name: value for name, value in given.items() if name not in SECRETS})


def load_config(flags: Mapping[str, str], environment: Mapping[str, str], env_file: Path) -> Config:
    return build_config(read_sources(flags, environment, env_file))


def build_config(
    sources: GivenSettings, secrets: dict[Given, str] | None = None, *, former_clients: Collection[str] = ()
) -> Config:
    """Raises SettingsError for the first thing that is wrong. CLIENTS may name *former_clients* that have no key."""
    secrets = secrets or read_secret_files(sources)
    own = {
        route: {name: replace(given, text=secrets.get(given, given.text)) for name, given in settings.items()}
        for route, settings in sources.items()
    }
    defaults = own[DEFAULT_ROUTE]
    process = _validate(ProcessSettings, defaults)
    given = {name: _inherit(name, settings, defaults) for name, settings in own.items()}
    if not DESTINATIONS & defaults.keys():
        # Without a default route its values are still checked: every named route might override them.
        _validate(RouteSettings, {**defaults, "upstream": Given("http://unused", "", "")})
        if len(given) == 1:
            raise SettingsError(_NO_UPSTREAM)
    for name, settings in given.items():
        _check_nothing_is_stranded(name, settings)
    names = [name for name, settings in given.items() if DESTINATIONS & settings.keys()]
    for name in names:
        if "upstream" not in given[name]:
            given[name] = given[name] | {"upstream": _first_members_upstream(given[name]["pool"], given)}
    routes = RouteTable(
        _validate(Route, given[name], name=name, own_settings=own[name].keys() & RouteSettings.model_fields.keys())
        for name in names
    )
    config = Config(process, routes, given, sources, secrets)
    _check_models(routes)
    for route in routes.by_name.values():
        _check_references(route, config, former_clients)
    for route in routes.by_name.values():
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
    withheld = NEVER_INHERITED
    if DESTINATIONS & own.keys():
        withheld |= BOUND_TO_UPSTREAM | {"upstream"}
    elif "upstream" not in defaults:
        raise SettingsError(f"{example} belongs to a route with no upstream: set {variable_name('upstream', name)}")
    return {setting: given for setting, given in defaults.items() if setting not in withheld} | own


def _check_nothing_is_stranded(name: str, settings: dict[str, Given]) -> None:
    if "upstream" in settings:
        return
    unusable = BOUND_TO_UPSTREAM if "pool" in settings else BOUND_TO_UPSTREAM | NEVER_INHERITED
    if stranded := min(unusable & settings.keys(), default=None):
        raise SettingsError(
            f"{settings[stranded]} applies to no route: set {variable_name('upstream', name)}, "
            f"or move it to {variable_name(stranded, '<name>')}"
        )


def _first_members_upstream(pool: Given, given: GivenSettings) -> Given:
    """Stands in for the upstream of a pool that has none, so that every route has one."""
    candidates = [name for name, settings in given.items() if "upstream" in settings and "pool" not in settings]
    members = route_names(pool.text)
    _check_names(pool, members or ("",), candidates, _MEMBER)
    return given[members[0]]["upstream"]


def _validate(model: type[_Model], given: dict[str, Given], **fixed: object) -> _Model:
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


def _check_references(route: Route, config: Config, former_clients: Collection[str]) -> None:
    others = [other for other in config.routes.by_name.values() if other is not route]
    # A key with no name is called by its position, which passes to the next when it is removed.
    keys = config.given[DEFAULT_ROUTE].get("client_keys")
    clients = {name for name in config.process.client_keys.values() if keys and name in keys.text}
    for setting, known, kind in (
        ("fallbacks", [other.name for other in others], "other route"),
        ("pool", [other.name for other in others if not other.pool], _MEMBER),
        ("clients", sorted(clients.union(former_clients)), "name:key in CLIENT_KEYS"),
    ):
        if names := getattr(route, setting):
            _check_names(config.given[route.name][setting], names, known, kind)


def _check_names(given: Given, names: tuple[str, ...], known: list[str], kind: str) -> None:
    for position, name in enumerate(names, 1):
        if name not in known:
            # By position, since a key is easily given in place of its name.
            raise SettingsError(
                f"{given}: entry {position} names no {kind}; choose from: {', '.join(known) or 'none are defined'}"
            )


def _addressed_origin(route: Route | None, routes: RouteTable) -> str | None:
    """The origin that a client of this route means its credential for, if there is just one."""
    if route is None:
        return None
    places = [route] if "upstream" in route.own_settings else routes.members(route)
    origins = {place.upstream.origin for place in places}
    return origins.pop() if len(origins) == 1 else None


def _check_credential_path(route: Route, routes: RouteTable) -> None:
    """Refuses any way for a client's credential to reach an origin that the client did not address."""
    addressed = {_addressed_origin(entry, routes) for entry in ([route, routes.default] if route.models else [route])}
    for step in (route, *(routes.by_name[name] for name in route.fallbacks)):
        for reached in routes.members(step):
            if reached.api_key is None and addressed != {reached.upstream.origin}:
                raise SettingsError(
                    f"{reached.variable('api_key')} is needed, as requests reach this route by MODELS, POOL or "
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
