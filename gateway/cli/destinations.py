"""How `gateway run` comes between a command and its providers: the routes it adds, and what it tells the command."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from gateway.config.addresses import Address, base_url
from gateway.config.load import Config, build_config
from gateway.config.settings import DEFAULT_ROUTE, DESTINATIONS
from gateway.config.sources import ENVIRONMENT, FLAG, Given, GivenSettings

OPENAI = "OPENAI_BASE_URL"
# Each is also a name that UPSTREAM takes.
_PROVIDERS = {
    OPENAI: "openai",
    "ANTHROPIC_BASE_URL": "anthropic",
    "GOOGLE_GEMINI_BASE_URL": "gemini",
    "OLLAMA_HOST": "ollama",
}
# A `.env` that has these has them for `gateway serve`, which may be running. The command holds no client key.
_ONLY_AS_FLAGS = frozenset({"listen", "admin_listen", "client_keys", "clients", "drain_delay"})
_OLLAMA_PORT = 11434
_OF_RUN = "gateway run"


@dataclass(frozen=True, slots=True)
class Destination:
    """Where one kind of client would go without the gateway."""

    route: str
    upstream: Given
    # OpenAI's clients expect the version in their base URL; the others add it.
    expects_version: bool = False


def destinations(environment: Mapping[str, str]) -> dict[str, Destination]:
    """By the variable that leads there."""
    found = {}
    for variable, provider in _PROVIDERS.items():
        text = environment.get(variable, "").strip(" \"'")
        upstream = Given(ollama_url(text) if provider == "ollama" else text or provider, variable, ENVIRONMENT)
        found[variable] = Destination(provider, upstream, expects_version=variable == OPENAI)
    return found


def ollama_url(host: str) -> str:
    """As Ollama's clients read OLLAMA_HOST, which may be no more than `0.0.0.0` or `:11434`."""
    scheme, _, rest = host.rpartition("://")
    authority, slash, path = rest.partition("/")
    if authority.count(":") > 1 and "[" not in authority:
        authority = f"[{authority}]"
    if not scheme and not re.search(r":\d+$", authority):
        authority += f":{_OLLAMA_PORT}"
    # The same variable tells Ollama's server where to listen.
    authority = re.sub(r"^(0\.0\.0\.0|\[::\]|)(?=:|$)", "127.0.0.1", authority)
    return f"{scheme or 'http'}://{authority}{slash}{path}"


def plan(sources: GivenSettings, wanted: Mapping[str, Destination]) -> tuple[Config, dict[str, str]]:
    """The configuration, and the path on the gateway that stands in for each destination."""
    routes = {
        route: {name: given for name, given in settings.items() if name not in _ONLY_AS_FLAGS or given.source == FLAG}
        for route, settings in sources.items()
    }
    defaults = routes[DEFAULT_ROUTE]
    defaults.setdefault("listen", Given("127.0.0.1:0", "LISTEN", _OF_RUN))
    taken = {key: _route_to(destination, routes) for key, destination in wanted.items()}
    for key, route in taken.items():
        if not DESTINATIONS & routes.setdefault(route, {}).keys():
            routes[route]["upstream"] = wanted[key].upstream
    config = build_config(routes)
    paths = {}
    for key, route in taken.items():
        # A client whose base URL had no path asked for `/chat/completions`, and must still.
        was_bare = route != DEFAULT_ROUTE and not config.routes.by_name[route].upstream.path
        version = "/v1" if wanted[key].expects_version and not was_bare else ""
        paths[key] = ("" if route == DEFAULT_ROUTE else f"/{route}") + version
    return config, paths


def _route_to(destination: Destination, routes: GivenSettings) -> str:
    """The command's key goes to another provider only if the command line says so, not for a `.env` lying about."""
    defaults = routes[DEFAULT_ROUTE]
    if any(defaults[name].source == FLAG for name in DESTINATIONS & defaults.keys()):
        return DEFAULT_ROUTE
    upstream = defaults.get("upstream")
    if upstream and destination.route not in routes and _place(upstream) == _place(destination.upstream):
        return DEFAULT_ROUTE
    return destination.route


def _place(upstream: Given) -> str:
    try:
        url = base_url(upstream.text)
    except ValueError:
        return upstream.text  # Building the configuration says what is wrong with it.
    return url.origin.replace("//localhost", "//127.0.0.1") + url.path.removesuffix("/v1")


def proxy_exemption(environment: Mapping[str, str], gateway: Address) -> dict[str, str]:
    """Keeps the command from asking its HTTP proxy for the gateway. The gateway still uses the proxy."""
    if not any(
        environment.get(spelt) for name in ("http_proxy", "https_proxy", "all_proxy") for spelt in (name, name.upper())
    ):
        return {}
    exempt = {name: environment.get(name) or environment.get(name.swapcase(), "") for name in ("no_proxy", "NO_PROXY")}
    return {name: f"{hosts},{gateway.host}".lstrip(",") for name, hosts in exempt.items() if hosts != "*"}
