"""Request bodies that are oversized, compressed or malformed."""

import gzip
import json
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.upstream.compression import Inflater, zstd
from tests.support.upstream import ANSWER, END, chunk
from tests.support.wire_client import CHAT, STREAMED, exchange, request

CHUNKED = {"content-length": None, "transfer-encoding": "chunked"}
PACKERS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}
LIMIT = 100_000
BODY = json.dumps(STREAMED).encode()


@pytest.fixture
async def gateway(start_gateway, upstream):
    return await start_gateway(upstream=upstream.url, max_body_bytes=LIMIT, max_output_tokens=50)


def sent_as(form, body, path=CHAT):
    if form in PACKERS:
        return request(PACKERS[form](body), path=path, headers={"content-encoding": form})
    return request(chunk(body) + END, path=path, headers=CHUNKED) if form == "chunked" else request(body, path=path)


@pytest.mark.parametrize("form", ["declared", "chunked", *PACKERS])
async def test_the_limit_counts_decoded_bytes_and_the_ceiling_applies_to_them(gateway, upstream, form):
    refused = await exchange(gateway, sent_as(form, BODY.ljust(LIMIT + 1)))
    assert (refused.status, refused.code, upstream.requests) == (413, "request_too_large", [])
    assert b"GATEWAY_MAX_BODY_BYTES" in refused.body
    assert (await exchange(gateway, sent_as(form, BODY.ljust(LIMIT)))).body == ANSWER
    assert upstream.requests[0].json == {**STREAMED, "max_tokens": 50}
    assert "content-encoding" not in upstream.requests[0].headers


@pytest.mark.parametrize(
    ("path", "shape"),
    [
        (CHAT, {"error": {"message", "type", "param", "code"}}),
        ("/v1/responses", {"error": {"message", "type", "param", "code"}}),
        ("/v1/embeddings", {"error": {"message", "type", "param", "code"}}),
        ("/v1/messages", {"type": set("error"), "error": {"type", "message"}}),
        ("/v1beta/models/m:generateContent", {"error": {"code", "message", "status"}}),
    ],
)
@pytest.mark.parametrize(("body", "status"), [(b"{", 400), (bytes(LIMIT + 1), 413)], ids=["malformed", "oversized"])
async def test_a_refusal_has_the_dialects_shape(gateway, path, shape, body, status):
    response = await exchange(gateway, request(body, path=path))
    document = json.loads(response.body)
    assert (response.status, response.headers["content-type"]) == (status, "application/json")
    assert all(set(document[name]) >= fields for name, fields in shape.items())
    assert response.headers["x-gateway-request-id"] in document["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"private",
        b'["private"]',
        b'"private"',
        b'{"private": ',
        b'{"private": 1} private',
        b'{"private": "\xff"}',
        b'{"private": "\\private"}',
        '{"private": 1}'.encode("utf-16"),
        b'{"private":' + b"[" * 40_000 + b"]" * 40_000 + b"}",
        b'{"a":NaN,"private":' + b"[" * 40_000,
        b'{"a":' * 15_000,
        b'{"model":"' + b"private" * 200 + b'"}',
    ],
    ids=lambda body: repr(body[:24]),
)
async def test_a_malformed_body_gets_400_and_is_not_quoted(gateway, upstream, body):
    response = await exchange(gateway, request(body))
    assert (response.status, response.code, upstream.requests) == (400, "invalid_request", [])
    assert "private" not in f"{response.body}{await gateway.log_lines()}"


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("br", BODY),
        ("gzip, gzip", gzip.compress(gzip.compress(BODY))),
        ("gzip", BODY),
        ("gzip", b""),
        ("gzip", gzip.compress(BODY)[:-4]),
        ("gzip", gzip.compress(BODY) + b"more"),
        ("zstd", zstd.compress(BODY)[:-4]),
        ("zstd", zstd.compress(b"") * 5000 + zstd.compress(BODY)),
    ],
    ids=["unknown", "twice", "not-packed", "empty", "cut", "trailing", "cut-zstd", "empty-members"],
)
async def test_a_body_that_cannot_be_decoded_gets_400(gateway, upstream, encoding, body):
    response = await exchange(gateway, request(body, headers={"content-encoding": encoding}))
    assert (response.status, response.code, upstream.requests) == (400, "invalid_request", [])


@pytest.mark.parametrize(
    ("encoding", "packed"),
    [("gzip", gzip.compress(bytes(2**22))), ("zstd", zstd.compress(bytes(2**26)))],
    ids=["gzip", "zstd"],
)
async def test_inflating_stops_at_the_limit(gateway, encoding, packed):
    """Its end is missing, which would be a 400 if that were reached."""
    assert (await exchange(gateway, request(packed[:-9], headers={"content-encoding": encoding}))).status == 413


async def test_a_compressed_body_that_yields_nothing_is_refused_before_it_ends(gateway):
    empty_blocks = gzip.compress(b"")[:10] + b"\0\0\0\xff\xff" * LIMIT
    sent = request(chunk(empty_blocks), headers={**CHUNKED, "content-encoding": "gzip"})
    assert (await exchange(gateway, sent)).status == 413


async def test_a_length_of_five_thousand_digits_is_a_length(gateway):
    assert (await exchange(gateway, request(headers={"content-length": str(len(BODY)).zfill(5000)}))).body == ANSWER


@given(
    encoding=st.sampled_from(list(PACKERS)),
    members=st.lists(st.tuples(st.binary(max_size=8), st.sampled_from([1, 2**15, 2**17])), min_size=1, max_size=3),
    read_bytes=st.sampled_from([1, 7, 100, 2**20]),
)
def test_inflating_is_the_same_however_it_is_split_and_comes_in_bounded_pieces(encoding, members, read_bytes):
    plain = [pattern * times for pattern, times in members]
    packed, inflater = b"".join(map(PACKERS[encoding], plain)), Inflater(encoding.encode())
    reads = [packed[start : start + read_bytes] for start in range(0, len(packed), read_bytes)]
    pieces = [piece for read in reads for piece in inflater.feed(read)]
    assert (b"".join(pieces), inflater.is_finished) == (b"".join(plain), True)
    assert max(map(len, pieces)) <= 2**18
