"""Reads a client's request: its dialect, who sends it, its body, its route and its limits."""

import asyncio
import fnmatch
import re

from msgspec.structs import replace

from gateway.config.routes import Route
from gateway.config.values import OFF
from gateway.dialects import paths
from gateway.dialects.detect import detect
from gateway.dialects.jsontext import JsonObject
from gateway.guards.buffers import Buffer
from gateway.guards.call_limits import declared_timeout, times_from_head, with_own_limits
from gateway.model.call import Call
from gateway.model.codes import Refusal
from gateway.relay.client import Client
from gateway.relay.snapshot import Snapshot
from gateway.server import body
from gateway.server.access import Access
from gateway.telemetry.page import STATUS_PATHS
from gateway.telemetry.record import Record, clipped
from gateway.upstream.credentials import end_to_end
from gateway.upstream.upload import Upload

OPERATIONS_PATHS = frozenset({"/healthz", "/readyz", "/metrics", *STATUS_PATHS})
_NOT_FORWARDED = frozenset({b"host", b"content-length", b"expect", b"accept-encoding"})
_NOT_FORWARDED_ONCE_DECODED = _NOT_FORWARDED | {b"content-encoding"}
# Far above any real name, and it keeps pattern matching cheap.
_MAX_MODEL_CHARACTERS = 1024
_MERGED_MODEL_LIST = re.compile(r"(/v1(beta)?)?/models")
# Ollama's command asks for the root before anything else.
_ABOUT_MODELS = re.compile(r"(/openai)?(/v1((alpha|beta)\d*)?)?(/openai)?/models(/.+)?|/api/(tags|ps|version)|/?")


class Intake:
    client_name: str | None = None
    _bad_path: str | None = None

    def __init__(self, client: Client, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.headers = dict(client.headers)
        self._client = client
        # These two lose any client key.
        self._header_lines, self._query = client.headers, client.query.decode("latin-1")
        raw_path = client.raw_path.decode("latin-1")
        try:
            self._prefixed, self._path = snapshot.config.routes.split_prefix(paths.normalise(raw_path))
            self._understood = paths.as_understood(self._path)
        except paths.BadPath as error:
            self._bad_path, self._understood = str(error), raw_path.lower()
        self.dialect = detect(client.method, self._understood, self._query, self.headers)

    def authenticate(self, access: Access, record: Record) -> None:
        if access.needs_key:
            self.client_name, self._header_lines, self._query = access.authenticate(self._header_lines, self._query)
            record.client = self.client_name
        elif access.refuses_web_pages:
            access.refuse_web_pages(self.headers)

    async def read_call(self, buffer: Buffer, inflating: asyncio.Lock, record: Record) -> Call:
        self._check_head()
        dialect, method, headers = self.dialect, self._client.method, self.headers
        is_json = dialect.is_guarded and method == "POST"
        content: bytes | Upload
        if is_json:
            content = await body.read_whole(self._client, headers, buffer, inflating)
            fields = body.parse(content)
            dialect = dialect.given(fields)
        else:
            content, fields = await body.read_start(self._client, headers, buffer), JsonObject({})
            record.unread_path = self._understood if method == "POST" else None
        model = self._model(fields) if is_json else None
        record.model = model and clipped(model)
        record.streams = streams = dialect.is_guarded and dialect.streams(fields)
        forwarded = end_to_end(self._header_lines, without=_NOT_FORWARDED_ONCE_DECODED if is_json else _NOT_FORWARDED)
        forwarded.append((b"accept-encoding", b"identity"))
        route = self._route(model)
        legs = with_own_limits(self.snapshot.legs[route.name], headers)
        if dialect.echoes_prompt(fields):
            legs = tuple(replace(leg, limits=replace(leg.limits, max_repeat_bytes=OFF)) for leg in legs)
        return Call(
            method=method,
            path=self._path.rstrip("/") if dialect.is_guarded else self._path,
            query=self._query,
            headers=forwarded,
            dialect=dialect,
            route=route,
            addressed=self._prefixed or self.snapshot.config.routes.default,
            legs=legs,
            content=content,
            body=fields,
            model=model,
            streams=streams,
            is_sdk_retry=headers.get(b"x-stainless-retry-count", b"").lstrip(b"0").isdigit(),
            client_timeout=declared_timeout(headers),
            client_times_from_head=streams and times_from_head(headers),
        )

    def refusal_by(self, route: Route) -> Refusal | None:
        if route.clients and self.client_name not in route.clients:
            return Refusal("forbidden", f"this key may not use the route; {route.variable('clients')} lists who may")
        if route.allowed_paths and not any(map(self._is_allowed_by, route.allowed_paths)):
            return Refusal("forbidden", f"this path is not allowed; {route.variable('allowed_paths')} lists what is")
        return None

    def lists_models(self) -> bool:
        """Whether it asks for the models of all the routes that a model's name leads to."""
        is_merged = self._client.method == "GET" and self.snapshot.config.routes.routes_by_model and not self._prefixed
        return is_merged and bool(_MERGED_MODEL_LIST.fullmatch(self._understood))

    def _is_allowed_by(self, pattern: str) -> bool:
        path = self._understood
        if pattern == "guarded":
            only_reads = self._client.method in ("GET", "HEAD")
            return self.dialect.is_guarded or (only_reads and bool(_ABOUT_MODELS.fullmatch(path)))
        # Whether the version is in the path depends on the client's base URL.
        return any(
            fnmatch.fnmatchcase(form, pattern.lower()) for form in (path, "/v1" + path, path.removeprefix("/v1"))
        )

    def _check_head(self) -> None:
        if self._bad_path:
            raise Refusal("invalid_request", self._bad_path)
        if self._understood in OPERATIONS_PATHS and not self._prefixed:
            raise Refusal("no_route", "this endpoint is the gateway's own; GATEWAY_ADMIN_LISTEN says where it is")
        if self.headers.get(b"upgrade", b"").lower() == b"websocket":
            raise Refusal("upgrade_unsupported", "WebSockets would pass the guards by; use HTTP")
        if self._client.method == "TRACE":
            raise Refusal("invalid_request", "TRACE would show the upstream's key")
        if not self._query.isascii():
            raise Refusal("invalid_request", "the query has to be percent-encoded")

    def _model(self, fields: JsonObject) -> str | None:
        # Azure and Vertex serve the model in the path, whatever the body says.
        if not (named := paths.model_in(self._path)) and "model" in fields.fields:
            if len(fields.fields["model"]) > 6 * _MAX_MODEL_CHARACTERS:  # An escaped character takes six bytes.
                raise _name_too_long()
            named = fields.text("model")
        if named and len(named) > _MAX_MODEL_CHARACTERS:
            raise _name_too_long()
        return named

    def _route(self, model: str | None) -> Route:
        routes = self.snapshot.config.routes
        if route := self._prefixed or routes.for_model(model):
            return route
        if self.lists_models():
            return next(route for route in routes.by_name.values() if route.models)
        raise Refusal(
            "no_route",
            "no route takes this request: start the path with a route's name, list the model in a route's "
            "MODELS, or set GATEWAY_UPSTREAM",
        )


def _name_too_long() -> Refusal:
    return Refusal("invalid_request", f"the model's name is longer than {_MAX_MODEL_CHARACTERS} characters")
