"""Which dialect a request speaks. The one place that lists them all."""

import re
from urllib.parse import parse_qsl

from gateway.dialects.base import Dialect
from gateway.dialects.chat import Chat, Completions
from gateway.dialects.gemini import Gemini
from gateway.dialects.lookup import Lookup
from gateway.dialects.messages import Messages
from gateway.dialects.responses import Responses, ResumedResponses
from gateway.dialects.vendors import ERROR_SHAPES, Vendor

# Whatever x-should-retry says, Claude Code sends a request again after a 400, and Vercel's SDK after a 502.
_MESSAGES = Messages()
_MESSAGES_FOR_VERCEL = Messages(cap_status=400)
_GEMINI = Gemini(streaming=False)
_GEMINI_SSE = Gemini(streaming=True)
_GEMINI_ARRAY = Gemini(streaming=True, as_array=True)
_BY_ENDING: dict[str, Dialect] = {
    "/chat/completions": Chat(),
    "/completions": Completions(),
    "/responses": Responses(),
    ":generatecontent": _GEMINI,
}
_LOOKUP = re.compile(
    r"(/(embeddings|rerank|count_tokens|responses/input_tokens|tokenize)"
    r"|:(embedcontent|batchembedcontents|counttokens)|/count-tokens:rawpredict)$"
)
_MESSAGES_PATH = re.compile(r"(^|/v1)/messages$|/publishers/anthropic/models/[^/]+:(stream)?rawpredict$")
_GOOGLE_PATH = re.compile(r"^(/upload)?/v1(alpha|beta)\d*/(?!openai/)|/publishers/google/|:\w+(contents?|tokens)$")
_LOOKUPS = {vendor: Lookup(vendor) for vendor in ERROR_SHAPES}
_PLAIN = {vendor: Dialect(vendor) for vendor in ERROR_SHAPES}


def detect(method: str, path: str, query: str, headers: dict[bytes, bytes]) -> Dialect:
    """*path* is decoded, in lower case but for a response's id, and without a route's prefix."""
    if method == "POST":
        for ending, dialect in _BY_ENDING.items():
            if path.endswith(ending):
                return dialect
        if path.endswith(":streamgeneratecontent"):
            options = dict(parse_qsl(query))
            return _GEMINI_SSE if options.get("alt", options.get("$alt")) == "sse" else _GEMINI_ARRAY
        if _LOOKUP.search(path):
            return _LOOKUPS[_vendor(path, headers)]
        if _MESSAGES_PATH.search(path):
            return _MESSAGES_FOR_VERCEL if b"ai-sdk" in headers.get(b"user-agent", b"") else _MESSAGES
    elif method == "GET" and (resumed := re.search(r"/responses/([^/]+)$", path)) and _asks_for_stream(query):
        after = dict(parse_qsl(query)).get("starting_after", "")
        return ResumedResponses(resumed[1], int(after) if re.fullmatch(r"[0-9]{1,15}", after) else -1)
    return _PLAIN[_vendor(path, headers)]


def _asks_for_stream(query: str) -> bool:
    return any(name == "stream" and value.lower() not in ("false", "0") for name, value in parse_qsl(query))


def _vendor(path: str, headers: dict[bytes, bytes]) -> Vendor:
    if b"anthropic-version" in headers or path.startswith("/v1/messages") or "/publishers/anthropic/" in path:
        return "anthropic"
    if b"x-goog-api-key" in headers or _GOOGLE_PATH.search(path):
        return "google"
    return "openai"
