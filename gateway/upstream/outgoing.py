"""The upstream request that a call becomes on a route."""

import contextlib

from gateway.config.routes import Route
from gateway.config.values import OFF
from gateway.dialects import paths
from gateway.dialects.jsontext import JsonObject
from gateway.guards.limit_forms import LimitForm, SentLimit
from gateway.guards.token_ceiling import apply_ceiling
from gateway.model.call import Call
from gateway.model.codes import Refusal
from gateway.model.failure import Headers
from gateway.model.limits import Limits
from gateway.upstream import credentials, providers
from gateway.upstream.contract import Parts, UpstreamRequest
from gateway.upstream.upload import Upload


def build_request(
    call: Call, route: Route, limits: Limits, *, form: LimitForm | None, extra_headers: Headers
) -> tuple[UpstreamRequest, SentLimit | None]:
    """Always built from the client's original, so that nothing of one route reaches another. May raise Refusal."""
    dialect, base, path = call.dialect, route.upstream, call.path
    if route.model and dialect.token_fields:
        path = paths.with_model(path, route.model)
    if dialect.vendor == "ollama":
        path = paths.ollama_path(base.path, path.removeprefix("/v1"))
    else:
        path = paths.upstream_path(base.path, path, sdk_adds_version=dialect.vendor != "openai")
    forward = credentials.forwards_client_credential(route, call.addressed)
    query = credentials.upstream_query(call.query, route, forward=forward)
    headers = credentials.with_replaced(call.headers, extra_headers)
    headers = credentials.upstream_headers(headers, route, forward=forward, vendor=dialect.vendor, path=path)
    body: Parts | Upload
    if isinstance(call.content, bytes):
        edited, sent = _edited_body(call, route, limits, form)
        body = (call.content,) if edited is None else edited.encode_sharing(call.body)
    else:
        body, sent = call.content, None
        headers = [*headers, (b"content-length", body.length)] if body.length else headers
    target = (f"{path}?{query}" if query else path).encode()
    request = UpstreamRequest(
        call.method,
        base.origin,
        target,
        headers,
        body,
        connect_seconds=limits.connect_timeout,
        decodes=dialect.is_guarded,
    )
    return request, sent


def copied_bytes(request: UpstreamRequest, call: Call) -> int:
    """How much of its body *request* does not share with the client's: a shared part is a view, or all of it."""
    if not isinstance(request.body, tuple) or request.body[0] is call.content:
        return 0
    return sum(len(part) for part in request.body if isinstance(part, bytes))


def _edited_body(
    call: Call, route: Route, limits: Limits, form: LimitForm | None
) -> tuple[JsonObject | None, SentLimit | None]:
    """No body where no rule applies, and the client's own bytes go.

    Otherwise it is always written anew, so that no duplicate key can outvote a rule.
    """
    fields, ceiling = call.dialect.token_fields, limits.max_output_tokens
    if fields is None:
        return (_with_one_model(call.body, None) if call.body.fields and call.route.models else None), None
    body = None
    if route.model or call.route.models or call.is_link:
        sets_model = route.model and ("model" in call.body.fields or not paths.model_in(call.path))
        body = _with_one_model(call.body, route.model if sets_model else None)
    if ceiling == OFF and not (fields.selectable and route.token_field != "auto"):
        return body, None
    limited, habits = (body or call.body).copy(), providers.limit_habits(route)
    if limits.observe_only:
        with contextlib.suppress(Refusal):
            sent = apply_ceiling(limited, fields, ceiling, route, form=None, habits=habits)
            return body, SentLimit(lowered_to=sent.lowered_to)
        return body, SentLimit(lowered_to=None if ceiling == OFF else int(ceiling))
    sent = apply_ceiling(limited, fields, ceiling, route, form=form, habits=habits)
    return (body if ceiling == OFF and sent.own_name is None else limited), sent


def _with_one_model(original: JsonObject, replacement: str | None) -> JsonObject:
    """A copy. Some servers read `MODEL` too, which would outvote the name that chose the route."""
    body = original.copy()
    if replacement:
        body.set("model", replacement)
    if "model" in body.fields:
        for spelling in set(body.spellings("model")) - {"model"}:
            del body.fields[spelling]
    return body
