"""Which dialect a request speaks. The one place that lists them all."""

from gateway.dialects.base import Dialect
from gateway.dialects.chat import Chat, Completions
from gateway.dialects.gemini import Gemini
from gateway.dialects.interactions import Interactions
from gateway.dialects.lookup import Lookup
from gateway.dialects.messages import Messages
from gateway.dialects.odd_clients import VARIANTS
from gateway.dialects.ollama import OllamaChat, OllamaGenerate
from gateway.dialects.responses import Responses
from gateway.dialects.vendors import ERROR_SHAPES, vendor_of

# The first to claim a request has it.
DIALECTS: tuple[Dialect, ...] = (
    Chat(),
    Completions(),
    Responses(),
    Lookup(),
    Messages(),
    Gemini(streaming=False),
    Interactions(),
    OllamaChat(),
    OllamaGenerate(),
)
_PLAIN = {vendor: Dialect(vendor) for vendor in ERROR_SHAPES}


def detect(method: str, path: str, query: str, headers: dict[bytes, bytes]) -> Dialect:
    """*path* is decoded, in lower case but for a response's id, and without a route's prefix."""
    for dialect in DIALECTS:
        if claimed := dialect.claim(method, path, query, headers):
            variants = VARIANTS.get(headers.get(b"user-agent", b"").partition(b"/")[0])
            return variants.get(claimed.name, claimed) if variants else claimed
    return _PLAIN[vendor_of(path, headers)]
