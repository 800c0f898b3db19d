"""Which headers and query parameters go upstream, and so where a credential can end up."""

import functools
import itertools
import operator
import re
from collections.abc import Collection
from enum import IntEnum, auto
from urllib.parse import unquote_plus

from gateway.config.routes import LOOKS_SECRET, Route
from gateway.dialects.vendors import Vendor
from gateway.model.failure import Headers
from gateway.upstream.providers import key_headers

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
_name_of = operator.itemgetter(0)
CREDENTIAL_HEADERS = frozenset({b"authorization", b"x-api-key", b"api-key", b"x-goog-api-key"})
CREDENTIAL_PARAMETERS = ("key", "api-key", "api_key", "access_token")
_CLIENT_SECRETS = CREDENTIAL_HEADERS | {b"cookie"}
# What a proxy for single sign-on adds. It would let a provider act as the user, anywhere behind that proxy.
_SIGN_ON_TOKEN = re.compile(
    rb"(access|id|refresh)[-_]?token|oidc|jwt|assertion|user(info|-context)|^cookie$|^x-ms-(token|client-principal)"
    rb"|^x-(forwarded|auth-request|original|vouch|sso)-.*(token|authorization)"
)
# Any word of a name that says who is asking, or from where.
_IDENTIFIES = re.compile(
    rb"(^|[-_])(user(?!-agent)(name|id)?|e?mail|uid|groups?|roles?|principal|subject|identity|claims?"
    rb"|auth(enticated|entik)?|account|org|organi[sz]ation|project|tenant|workspace|team|customer"
    rb"|consumer|employee|login|forwarded|remote|(client)?ip|address|cert)([-_]|$)|^from$"
)


class Forward(IntEnum):
    """Which of a client's credentials a route is sent."""

    ALL = auto()
    # The route's key stands in for the API key. What is meant for a proxy in front of that origin still passes.
    ALL_BUT_API_KEY = auto()
    NONE = auto()


def end_to_end(headers: Headers, *, without: frozenset[bytes]) -> list[tuple[bytes, bytes]]:
    """Names are in lower case."""
    is_kept, connection_lines = _end_to_end_lines(tuple(map(_name_of, headers)), without)
    kept = list(itertools.compress(headers, is_kept))
    dropped: set[bytes] = set()
    for line in connection_lines:
        if (named := headers[line][1].lower()) not in (b"keep-alive", b"close"):
            dropped.update(named.replace(b" ", b"").split(b","))
    return [header for header in kept if header[0] not in dropped] if dropped else kept


# Clients and upstreams send the same names all day.
@functools.lru_cache(maxsize=64)
def _end_to_end_lines(names: tuple[bytes, ...], without: frozenset[bytes]) -> tuple[list[bool], list[int]]:
    is_kept = [not (name in _HOP_BY_HOP or name in without or name.startswith(b"x-gateway-")) for name in names]
    return is_kept, [line for line, name in enumerate(names) if name == b"connection"]


def parameter(pair: str) -> tuple[str, str]:
    name, _, value = pair.partition("=")
    return unquote_plus(name).lstrip("$").lower(), unquote_plus(value)


def forwards_client_credential(route: Route, addressed: Route | None) -> Forward:
    if route.api_key == "client":
        return Forward.ALL
    if addressed is None or route.upstream.origin != addressed.upstream.origin:
        return Forward.NONE
    return Forward.ALL if route.api_key is None else Forward.ALL_BUT_API_KEY


def credential_sent(headers: Headers, query: str, route: Route, addressed: Route | None) -> object:
    """Differs between two requests if *route*'s provider may take them for different accounts'."""
    if forwards_client_credential(route, addressed) is not Forward.ALL:
        return route.api_key
    keys = [pair for pair in query.split("&") if parameter(pair)[0] in CREDENTIAL_PARAMETERS]
    replaced = {b"cookie", *dict(route.headers)}
    return keys, sorted(header for header in headers if LOOKS_SECRET.search(header[0]) and header[0] not in replaced)


def upstream_headers(headers: Headers, route: Route, *, forward: Forward, vendor: Vendor, path: str) -> Headers:
    if route.held_secrets or forward is not Forward.ALL:
        withheld = _withheld(tuple(dict(headers)), forward, bool(route.held_secrets))
        headers = [header for header in headers if header[0] not in withheld]
    own = dict(route.headers)
    if key := route.held_key:
        for name in key_headers(route, key, vendor, path):
            own.setdefault(name, (b"Bearer " if name == b"authorization" else b"") + key.encode())
    return with_replaced(headers, own.items())


def with_replaced(headers: Headers, own: Collection[tuple[bytes, bytes]]) -> Headers:
    """Every line of another name stays, repeated or not."""
    if not own:
        return headers
    names = dict(own)
    return [header for header in headers if header[0] not in names] + list(own)


# A client sends the same names all day.
@functools.lru_cache(maxsize=64)
def _withheld(names: tuple[bytes, ...], forward: Forward, holds_key: bool) -> frozenset[bytes]:
    patterns = [_SIGN_ON_TOKEN] if holds_key else []
    if forward is Forward.NONE:
        patterns = [LOOKS_SECRET, _SIGN_ON_TOKEN, _IDENTIFIES]
    withheld = frozenset(name for name in names if any(pattern.search(name) for pattern in patterns))
    return withheld if forward is Forward.ALL else withheld | _CLIENT_SECRETS


def upstream_query(query: str, route: Route, *, forward: Forward) -> str:
    fixed, keeps_keys = route.upstream.query, forward is Forward.ALL
    if not query or (keeps_keys and not fixed):
        return query or fixed
    dropped = {parameter(pair)[0] for pair in fixed.split("&")} | set(() if keeps_keys else CREDENTIAL_PARAMETERS)
    return "&".join(filter(None, [*(p for p in query.split("&") if parameter(p)[0] not in dropped), fixed]))
