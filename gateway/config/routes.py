"""Resolved routes, and which one a request takes."""

import fnmatch
import re
from collections.abc import Iterable
from functools import cached_property
from urllib.parse import unquote

from gateway.config.settings import DEFAULT_ROUTE, RouteSettings, variable_name
from gateway.config.values import route_name

# Providers and the proxies before them each have a name of their own for a credential, such as
# Ocp-Apim-Subscription-Key, Helicone-Auth, X-Amz-Security-Token and CF-Access-Client-Secret. It takes lower case.
LOOKS_SECRET = re.compile(rb"(?<!idempotency-)key$|(token|secret|auth|authorization|password|assertion|cookie)$")
_AZURE_SECRET_PARAMETERS = (b"code", b"sig")


class Route(RouteSettings):
    name: str
    # What was set on this route itself, rather than inherited or left at its default.
    own_settings: frozenset[str] = frozenset()

    @cached_property
    def held_key(self) -> str | None:
        return None if self.api_key in ("none", "client") else self.api_key

    @cached_property
    def held_secrets(self) -> tuple[str, ...]:
        """Each credential in API_KEY, HEADERS and UPSTREAM's query, without a scheme such as `Bearer`."""
        secrets = [self.held_key] if self.held_key else []
        for name, value in self.headers:
            if name == b"cookie":
                secrets += re.findall(r"=([^;]+)", value.decode())
            elif LOOKS_SECRET.search(name):
                secrets += value.decode().split(maxsplit=1)[-1:]
        for parameter, _, text in (pair.partition("=") for pair in self.upstream.query.split("&")):
            name = unquote(parameter).lower().encode()
            if text and (LOOKS_SECRET.search(name) or name in _AZURE_SECRET_PARAMETERS):
                secrets += (text, unquote(text))
        return tuple(secrets)

    @cached_property
    def holds_credential(self) -> bool:
        return bool(self.held_secrets)

    def variable(self, setting: str) -> str:
        return variable_name(setting, self.name)


class RouteTable:
    def __init__(self, routes: Iterable[Route]) -> None:
        self.by_name = {route.name: route for route in routes}
        self.default = self.by_name.get(DEFAULT_ROUTE)
        claims = [(pattern, route) for route in self.by_name.values() for pattern in route.models]
        claims.sort(key=lambda claim: (*_specificity(claim[0]), claim[1].name))
        self._claimants = [route for _, route in claims]
        # One alternation, most specific first, so that a hundred routes cost one match.
        self._patterns = re.compile(
            "|".join(f"(?P<claim{n}>{fnmatch.translate(pattern)})" for n, (pattern, _) in enumerate(claims))
        )
        self.routes_by_model = bool(claims)

    def members(self, route: Route) -> list[Route]:
        """The routes whose upstreams serve *route*: those of its pool, or else itself."""
        return [self.by_name[name] for name in route.pool] or [route]

    def split_prefix(self, path: str) -> tuple[Route | None, str]:
        """The route that the first segment names, if any, and the path without it."""
        first, _, rest = path[1:].partition("/")
        route = self.by_name.get(route_name(first))
        if route is None or (first == "openai" and rest.startswith("deployments/")):
            return None, path
        return route, "/" + rest

    def for_model(self, model: str | None) -> Route | None:
        match = self._patterns.match(model) if model and self.routes_by_model else None
        if match and match.lastgroup:
            return self._claimants[int(match.lastgroup.removeprefix("claim"))]
        return self.default


def _specificity(pattern: str) -> tuple[int, int]:
    """Sorts first the pattern with the most literal characters, then the one with the fewest wildcards."""
    literal, wildcards = re.subn(r"\[[^]]+\]|[*?]", "", pattern)
    return -len(literal), wildcards + pattern.count("*")
