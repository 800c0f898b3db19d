"""Reads a request's body: whole and decoded where guards need it, and as a stream elsewhere."""

import asyncio

from gateway.dialects.jsontext import NOT_JSON, JsonObject
from gateway.guards.buffers import Buffer
from gateway.model.codes import Refusal
from gateway.relay.client import Client
from gateway.upstream.compression import BadEncoding, Inflater, is_compressed
from gateway.upstream.upload import Upload

# A plain body up to this size is kept, so that it can be sent again.
_KEPT_BYTES = 256 * 1024
# What a larger one is charged: a piece on its way, and another in the kernel's queue.
_UPLOAD_BYTES = 1024 * 1024
# Block-wise compressors write a member for each 64 KiB. Millions of empty ones would only burn time.
_MAX_MEMBERS = 4096


async def read_whole(client: Client, headers: dict[bytes, bytes], buffer: Buffer) -> bytes:
    # Refused on what it declares, but charged only for what it sends.
    buffer.check_request(float(headers.get(b"content-length", 0)))
    if (encoding := headers.get(b"content-encoding")) and is_compressed(encoding):
        try:
            return await _read_inflated(client, Inflater(encoding), buffer)
        except BadEncoding as error:
            raise Refusal("invalid_request", f"the request body cannot be read: {error}") from None
    chunks, more = [], True
    while more:
        chunk, more = await client.read()
        buffer.hold_request(buffer.size + len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


async def _read_inflated(client: Client, inflater: Inflater, buffer: Buffer) -> bytes:
    pieces, sent, more = [], 0, True
    while more:
        chunk, more = await client.read()
        sent += len(chunk)
        for piece in inflater.feed(chunk):
            buffer.hold_request(buffer.size + len(piece))
            pieces.append(piece)
            buffer.check_request(sent)  # Compressed data can go on for ever without yielding a byte.
            if inflater.members > _MAX_MEMBERS:
                raise BadEncoding(f"it is compressed in more than {_MAX_MEMBERS} parts")
            await asyncio.sleep(0)
    if not inflater.is_finished:
        raise BadEncoding("its compressed data is cut short")
    return b"".join(pieces)


def parse(content: bytes) -> JsonObject:
    try:
        return JsonObject.parse(content)
    except RecursionError:
        cause = "is nested too deeply"
    except UnicodeError:
        cause = "is not valid UTF-8"
    except NOT_JSON as error:
        cause = f"is not a JSON object: {error}"
    raise Refusal("invalid_request", f"the request body {cause}")


async def read_start(client: Client, headers: dict[bytes, bytes], buffer: Buffer) -> bytes | Upload:
    start, more = b"", True
    while more and len(start) <= _KEPT_BYTES:
        chunk, more = await client.read()
        start += chunk
        buffer.hold_upload(len(start))
    if not more:
        return start
    buffer.hold_upload(_UPLOAD_BYTES)
    return Upload(start, client.read, headers.get(b"content-length"))
