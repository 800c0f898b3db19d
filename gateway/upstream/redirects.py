"""Follows a redirect on a guarded path. Passed on, it would lead the client around the guards."""

import string
from urllib.parse import quote, urljoin, urlsplit

from gateway.config.addresses import base_url
from gateway.model.codes import own_failure
from gateway.model.failure import Failure, Headers
from gateway.upstream.contract import UpstreamRequest
from gateway.upstream.credentials import parameter

MAX_HOPS = 5
_MOVED = (301, 302, 307, 308)
# The request was taken, and its result is to be fetched elsewhere.
_SEE_OTHER = 303


def follow(request: UpstreamRequest, status: int, headers: Headers, *, hops: int) -> UpstreamRequest | Failure:
    """*hops* is how many redirects led to *request*."""
    location = dict(headers).get(b"location")
    if not location or status not in (*_MOVED, _SEE_OTHER):
        return own_failure("upstream_invalid", f"the upstream answered {status}, with nothing to follow")
    path, _, query = request.target.decode("latin-1").partition("?")
    try:
        url = urlsplit(urljoin(request.origin + path, quote(location, safe=string.punctuation)))
        origin = base_url(f"{url.scheme}://{url.netloc.rpartition('@')[2]}").origin
    except ValueError:
        return own_failure("upstream_invalid", "the upstream redirected to something that is no HTTP address")
    # A query, like a password, may hold a secret.
    place = origin + url.path
    if origin != request.origin:
        message = f"the upstream redirected to another origin, {place}; if that is the API, make it the UPSTREAM"
        return own_failure("upstream_invalid", message, never_started=not hops and status in (301, 307, 308))
    if hops >= MAX_HOPS:
        return own_failure("upstream_invalid", f"the upstream redirected more than {MAX_HOPS} times, last to {place}")
    # Many servers redirect the path alone, and the query holds the key, the API's version or the framing.
    restated = {parameter(pair)[0] for pair in url.query.split("&")}
    kept = (pair for pair in query.split("&") if parameter(pair)[0] not in restated)
    query = "&".join(filter(None, (url.query, *kept)))
    target = ((url.path or "/") + (f"?{query}" if query else "")).encode("latin-1")
    method, body = ("GET", ()) if status == _SEE_OTHER else (request.method, request.body)
    return UpstreamRequest(
        method,
        origin,
        target,
        request.header_lines,
        body,
        connect_seconds=request.connect_seconds,
        decodes=request.decodes,
    )
