"""Which headers and query parameters go upstream, and so where a credential can end up."""

from urllib.parse import unquote_plus

from gateway.config.routes import CREDENTIAL_HEADERS, Route
from gateway.dialects.errors import Headers
from gateway.dialects.vendors import Vendor

_HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
        b"http2-settings",
        b"alt-svc",
    }
)
CREDENTIAL_PARAMETERS = ("key", "api-key", "api_key", "access_token")
_CLIENT_SECRETS = CREDENTIAL_HEADERS | {b"cookie"}


def end_to_end(headers: Headers, *, without: frozenset[bytes]) -> list[tuple[bytes, bytes]]:
    """Names are in lower case."""
    kept, named = [], b""
    for header in headers:
        name = header[0]
        if name == b"connection":
            named += b"," + header[1]
        elif name not in _HOP_BY_HOP and name not in without and not name.startswith(b"x-gateway-"):
            kept.append(header)
    if named in (b"", b",keep-alive", b",close"):
        return kept
    dropped = named.lower().replace(b" ", b"").split(b",")
    return [header for header in kept if header[0] not in dropped]


def parameter(pair: str) -> tuple[str, str]:
    name, _, value = pair.partition("=")
    return unquote_plus(name).lstrip("$").lower(), unquote_plus(value)


def forwards_client_credential(route: Route, addressed: Route | None) -> bool:
    if route.api_key is not None:
        return route.api_key == "client"
    return addressed is not None and route.upstream.origin == addressed.upstream.origin


def upstream_headers(headers: Headers, route: Route, *, forward: bool, vendor: Vendor, path: str) -> Headers:
    if not forward:
        headers = [header for header in headers if header[0] not in _CLIENT_SECRETS]
    own = dict(route.headers)
    if key := route.held_key:
        name = _key_header(route, key, vendor, path)
        own.setdefault(name, (b"Bearer " if name == b"authorization" else b"") + key.encode())
    return [*(header for header in headers if header[0] not in own), *own.items()] if own else headers


def upstream_query(query: str, route: Route, *, forward: bool) -> str:
    fixed = route.upstream.query
    if not query or (forward and not fixed):
        return query or fixed
    dropped = {parameter(pair)[0] for pair in fixed.split("&")} | set(() if forward else CREDENTIAL_PARAMETERS)
    return "&".join(filter(None, [*(p for p in query.split("&") if parameter(p)[0] not in dropped), fixed]))


def _key_header(route: Route, key: str, vendor: Vendor, path: str) -> bytes:
    is_oauth_token = key.startswith(("ya29.", "sk-ant-oat")) or (key.startswith("eyJ") and key.count(".") == 2)
    if is_oauth_token or "/publishers/anthropic/" in path:
        return b"authorization"
    if vendor == "anthropic":
        return b"x-api-key"
    if vendor == "google":
        return b"x-goog-api-key"
    return b"api-key" if route.upstream.is_azure or "/openai/deployments/" in path else b"authorization"
