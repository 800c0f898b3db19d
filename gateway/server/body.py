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
# A larger one is charged for a piece on its way and another in the kernel's queue, and as a kept one once it is sent.
_UPLOAD_BYTES = 1024 * 1024
# Block-wise compressors write a member for each 64 KiB. Millions of empty ones would only burn time.
_MAX_MEMBERS = 4096


async def read_whole(client: Client, headers: dict[bytes, bytes], buffer: Buffer, inflating: asyncio.Lock) -> bytes:
    # Refused on what it declares, but charged only for what it sends.
    buffer.check_request(float(headers.get(b"content-length", 0)))
    if not ((encoding := headers.get(b"content-encoding")) and is_compressed(encoding)):
        return b"".join(await _read_chunks(client, buffer))
    try:
        inflater = Inflater(encoding)
        chunks = await _read_chunks(client, buffer)
        async with inflating:
            return await _inflate(chunks, inflater, buffer)
    except BadEncoding as error:
        raise Refusal("invalid_request", f"the request body cannot be read: {error}") from None


async def _read_chunks(client: Client, buffer: Buffer) -> list[bytes]:
    chunks, more = [], True
    while more:
        chunk, more = await client.read()
        buffer.hold_request(buffer.size + len(chunk))
        chunks.append(chunk)
    return chunks


async def _inflate(chunks: list[bytes], inflater: Inflater, buffer: Buffer) -> bytes:
    """*buffer* is charged for the result in place of *chunks*."""
    buffer.resize(0)
    pieces = []
    for chunk in chunks:
        for piece in inflater.feed(chunk):
            buffer.hold_request(buffer.size + len(piece))
            pieces.append(piece)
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
    length = headers.get(b"content-length")
    return Upload(start, client.read, length, on_sent=lambda: buffer.resize(min(buffer.size, _KEPT_BYTES)))
