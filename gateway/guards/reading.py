"""How a response is to be read, given its head."""

from collections.abc import Callable

from gateway.dialects.decoder import Decoder, PlainDecoder
from gateway.guards.observer import ObservingDecoder
from gateway.model.call import Call
from gateway.model.failure import Headers
from gateway.model.limits import Limits

# The work is under way, and its client is to fetch the answer later.
_ACCEPTED = 202


def decoder_for(
    call: Call, limits: Limits, status: int, headers: Headers, would_trip: Callable[[str], None]
) -> Decoder:
    if status >= 400 or not call.dialect.is_guarded:
        return PlainDecoder()
    if status == _ACCEPTED and not call.streams:
        decoder: Decoder = PlainDecoder()
    else:
        decoder = call.dialect.decoder(streams=call.streams, content_type=dict(headers).get(b"content-type", b""))
    return ObservingDecoder(decoder, limits, would_trip) if limits.observe_only else decoder
