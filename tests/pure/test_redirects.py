"""Where a redirect on a guarded path leads."""

import pytest

from gateway.upstream.contract import UpstreamRequest
from gateway.upstream.redirects import MAX_HOPS, follow

HEADERS = [(b"authorization", b"Bearer held")]


def followed(location, status=307, hops=0):
    request = UpstreamRequest(
        "POST", "https://a.example", b"/v1/chat?alt=sse&key=held", HEADERS, (b"{}",), connect_seconds=1, decodes=True
    )
    return follow(request, status, [(b"location", location.encode())] if location else [], hops=hops)


@pytest.mark.parametrize(
    ("location", "target"),
    [
        ("/v2/chat", "/v2/chat?alt=sse&key=held"),
        ("chat/", "/v1/chat/?alt=sse&key=held"),
        ("HTTPS://A.example:443/v2#part", "/v2?alt=sse&key=held"),
        ("//a.example", "/?alt=sse&key=held"),
        ("/v2?key=held&region=eu", "/v2?key=held&region=eu&alt=sse"),
        ("/é a%2Fb", "/%C3%A9%20a%2Fb?alt=sse&key=held"),
    ],
)
@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_within_the_origin_the_same_request_goes_to_the_new_place(location, target, status):
    request = followed(location, status)
    assert (request.method, request.origin, request.target) == ("POST", "https://a.example", target.encode())
    assert (request.header_lines, request.body) == (HEADERS, (b"{}",))


def test_a_result_that_waits_elsewhere_is_fetched_and_not_generated_again():
    request = followed("/results/1", 303)
    assert (request.method, request.body) == ("GET", ())


@pytest.mark.parametrize(
    ("location", "place"),
    [
        ("https://b.example/v1?key=held", "https://b.example/v1"),
        ("http://a.example/v1", "http://a.example/v1"),
        ("https://a.example:8443/v1", "https://a.example:8443/v1"),
        ("//b.example/v1", "https://b.example/v1"),
        ("https://a.example:held@b.example/v1", "https://b.example/v1"),
    ],
)
def test_another_origin_is_named_without_its_secrets(location, place):
    failure = followed(location)
    assert failure.code == "upstream_invalid" and place in failure.message and "held" not in failure.message


@pytest.mark.parametrize(
    ("location", "status"), [("", 307), ("/v2", 304), ("ftp://a.example/", 307), ("https://[", 307), ("//a:b/", 307)]
)
def test_what_cannot_be_followed_is_invalid(location, status):
    assert followed(location, status).code == "upstream_invalid"


def test_a_loop_ends():
    assert followed("/v1/chat", hops=MAX_HOPS - 1).method == "POST"
    assert "https://a.example/v1/chat" in followed("/v1/chat", hops=MAX_HOPS).message
