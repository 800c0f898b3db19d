"""Which upstream a request reaches, with which path and model."""

import asyncio
import json
from urllib.parse import unquote

import anthropic
import openai
import pytest
from google import genai
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from gateway.dialects import paths
from gateway.server import models
from tests.support.gateway import eventually
from tests.support.upstream import HANG, json_reply, reply

CHAT = "/v1/chat/completions"
AZURE = "/openai/deployments/%s/chat/completions?api-version=2024-10-21"
GEMINI = "/v1beta/models/%s:generateContent"
VERTEX = "/v1/projects/p/locations/l/publishers/anthropic/models/%s:rawPredict"
SEEN = 418


@pytest.fixture
async def upstream(start_upstream):
    return await start_upstream(json_reply({"error": {"message": "seen"}}, status=SEEN))


@pytest.fixture
def send(http, upstream):
    """Sends the path as it is spelt. Gives the response, with what the upstream got, if anything, as `received`."""

    async def send(gateway, path, body="{}", method="POST"):
        upstream.requests.clear()
        data = json.dumps(body) if isinstance(body, dict) else body
        async with http.request(method, URL(gateway.url + path, encoded=True), data=data) as response:
            await response.read()
        response.received = upstream.requests[0] if upstream.requests else None
        response.route = response.headers.get("x-gateway-route")
        return response

    return send


@pytest.mark.parametrize(
    ("base", "asked", "target"),
    [
        ("/v1", CHAT, CHAT),
        ("/v1/", CHAT, CHAT),
        ("", CHAT, CHAT),
        ("/v1", "/chat/completions", CHAT),
        ("/openai/v1", CHAT, "/openai/v1/chat/completions"),
        ("/v1beta/openai", CHAT, "/v1beta/openai/chat/completions"),
        ("/anthropic", "/v1/messages", "/anthropic/v1/messages"),
        ("", AZURE % "d", AZURE % "d"),
        ("/anthropic", "/v1/messages/count_tokens", "/anthropic/v1/messages/count_tokens"),
        ("/api/v1", "/v1/messages?beta=true", "/api/v1/messages?beta=true"),
        ("/v2", "/v1/messages", "/v2/v1/messages"),
        ("", "/v1/v1/messages", "/v1/messages"),
        ("/v1", "/v1/v1/chat/completions", CHAT),
        ("", GEMINI % "m", GEMINI % "m"),
        ("/v1beta", GEMINI % "m", GEMINI % "m"),
        ("/v1", VERTEX % "m@1", VERTEX % "m@1"),
        ("/v1", "/v1/files/a%2Fb/cancel?x=%20+y&x=&z", "/v1/files/a%2Fb/cancel?x=%20+y&x=&z"),
        ("/v1?api-version=2", f"{CHAT}?a=1&api-version=1", f"{CHAT}?a=1&api-version=2"),
    ],
)
async def test_the_path_that_the_upstream_gets(upstream, start_gateway, send, base, asked, target):
    gateway = await start_gateway(upstream=upstream.url + base, routes__named__backoff=0)
    for prefix in ("", "/named"):
        assert (await send(gateway, prefix + asked)).received.target == target


async def test_a_prefix_selects_its_route_before_any_model_does(upstream, start_gateway, send):
    gateway = await start_gateway(
        upstream=upstream.url, routes__my_claude__upstream=f"{upstream.url}/mine", routes__other__models="*"
    )
    for prefix in ("/my_claude", "/my-claude", "/My-Claude", "//my_claude", "/other/../my_claude"):
        response = await send(gateway, f"{prefix}/v1/messages", {"model": "m"})
        assert (response.route, response.received.target) == ("my_claude", "/mine/v1/messages")
    assert (await send(gateway, f"/default{CHAT}", {"model": "m"})).route == "default"
    assert (await send(gateway, "/my_claude2/v1/files")).received.target == "/my_claude2/v1/files"


async def test_azure_keeps_its_first_segment_beside_a_route_named_openai(upstream, start_gateway, send):
    gateway = await start_gateway(upstream=upstream.url, routes__openai__backoff=0)
    for asked, route, target in [
        (AZURE % "d", "default", AZURE % "d"),
        ("/openai" + AZURE % "d", "openai", AZURE % "d"),
        ("/openai" + CHAT, "openai", CHAT),
    ]:
        response = await send(gateway, asked)
        assert (response.route, response.received.target) == (route, target)


@pytest.mark.parametrize("order", [1, -1])
async def test_the_most_specific_pattern_wins_in_any_order(upstream, start_gateway, send, order):
    patterns = {"any": "*-*", "family": "gpt-*,o[134]", "minis": "gpt-*-mini", "line": "gpt-4o*", "exact": "gpt-4o"}
    patterns["bracket"] = "long[[]1m]"
    routes = {f"routes__{name}__models": listed for name, listed in list(patterns.items())[::order]}
    gateway = await start_gateway(upstream=upstream.url, **routes)
    expected = {"a-b": "any", "gpt-5": "family", "o3": "family", "gpt-4o-mini": "minis", "gpt-4o-2": "line"}
    expected |= {"long[1m]": "bracket"}
    expected |= {"gpt-4o": "exact", "GPT-4o": "any", "o30": "default", "": "default", None: "default", 4: "default"}
    assert {model: (await send(gateway, CHAT, {"model": model})).route for model in expected} == expected


@pytest.fixture
async def cheap_only(upstream, start_gateway):
    """No default route, so that MODELS is all that a request without a prefix can have."""
    return await start_gateway(routes__a__upstream=upstream.url, routes__a__api_key="none", routes__a__models="cheap")


async def test_a_request_that_no_route_takes(cheap_only, send):
    for path in (CHAT, "/v1/messages", GEMINI % "dear", "/v1/embeddings", "/v1/files", f"/b{CHAT}x"):
        response = await send(cheap_only, path, {"model": "dear"})
        assert (response.status, response.received) == (404, None)
        assert "no_route" in await response.text()


@pytest.mark.parametrize("path", [GEMINI, GEMINI + "/", VERTEX, AZURE, "/openai/deployments/%s/embeddings"])
async def test_a_model_in_the_path_selects_the_route(cheap_only, send, path):
    assert [(await send(cheap_only, path % name)).status for name in ("cheap", "%63heap", "dear")] == [SEEN, SEEN, 404]


@pytest.mark.parametrize("path", [GEMINI, VERTEX, AZURE])
async def test_the_model_in_the_path_beats_the_one_in_the_body(cheap_only, send, path):
    assert (await send(cheap_only, path % "dear", {"model": "cheap"})).status == 404
    assert (await send(cheap_only, path % "cheap", {"model": "dear"})).status == SEEN


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/embeddings"])
async def test_the_upstream_sees_only_the_model_that_was_routed_by(cheap_only, send, path):
    for body in ('{"model":"dear","model":"cheap"}', '{"model":"cheap","MODEL":"dear"}'):
        assert (await send(cheap_only, path, body)).received.body == b'{"model":"cheap"}'
    assert (await send(cheap_only, path, '{"model":"cheap","\\u006dodel":"dear"}')).status == 404


@pytest.mark.parametrize(
    ("path", "body", "target", "received"),
    [
        (CHAT, {"model": "old", "Model": "old"}, CHAT, {"model": "new@1"}),
        (CHAT, {}, CHAT, {"model": "new@1"}),
        ("/v1/completions", {"model": "old"}, "/v1/completions", {"model": "new@1"}),
        ("/v1/responses", {"model": "old"}, "/v1/responses", {"model": "new@1"}),
        ("/v1/messages", {"model": "old"}, "/v1/messages", {"model": "new@1"}),
        (AZURE % "old", {"model": "old"}, AZURE % "new@1", {"model": "new@1"}),
        (VERTEX % "old@2", {}, VERTEX % "new@1", {}),
        (GEMINI % "llama3:8b", {}, GEMINI % "new@1", {}),
        ("/v1beta/%6dodels/old%3AgenerateContent", {}, GEMINI % "new@1", {}),
        ("/v1beta/models/old:generateContent.", {}, GEMINI % "new@1", {}),
        ("/v1beta/models%2Fold:generateContent%20", {}, GEMINI % "new@1", {}),
        ("/openai/%64eployments/old/chat/completions?api-version=2024-10-21", {}, AZURE % "new@1", {}),
    ],
)
async def test_model_replaces_the_requests_own(upstream, start_gateway, send, path, body, target, received):
    request = (await send(await start_gateway(upstream=upstream.url, model="new@1"), path, body)).received
    assert (request.target, request.json) == (target, received)


@pytest.mark.parametrize(
    "path", ["/v1/embeddings", "/v1/rerank", "/v1/messages/count_tokens", "/v1beta/models/small:embedContent"]
)
async def test_embeddings_are_routed_and_retried_but_keep_their_model(start_upstream, start_gateway, send, path):
    down, spare = await start_upstream(json_reply({}, status=503)), await start_upstream(json_reply({}))
    gateway = await start_gateway(
        upstream=down.url,
        routes__own__models="small",
        routes__own__model="other",
        routes__own__fallbacks="spare",
        routes__spare__upstream=spare.url,
        routes__spare__api_key="none",
        routes__spare__model="other",
    )
    response = await send(gateway, path, {"model": "small"})
    assert (response.status, response.route, spare.requests) == (503, "own", [])
    assert [(request.target, request.json) for request in down.requests] == [(path, {"model": "small"})] * 3


async def test_odd_spellings_get_the_same_guards(upstream, start_gateway, send):
    gateway = await start_gateway(upstream=f"{upstream.url}/base/v1", max_output_tokens=100)
    for path in [
        "/v1/chat/completions/",
        "//v1//chat///completions",
        "/v1/./chat/x/../completions/.",
        "/v1/chat/x/%2e%2E/completions",
        "/V1/Chat/COMPLETIONS",
        "/v1/chat/%63ompletions",
        "/v1/chat/%2563ompletions",
        "/v1/chat%2Fcompletions",
        "/v1/chat%5Ccompletions",
        "/v1/chat/completions%20",
        "/v1/chat/completions.",
        "/v1/chat./completions%2e%20.",
        "/v1/chat/completions/...",
        "/v1/chat/completions%2F",
    ]:
        request = (await send(gateway, path)).received
        assert (request.json, request.target[:9]) == ({"max_tokens": 100}, "/base/v1/"), path


async def test_spellings_with_no_one_meaning_are_refused(upstream, start_gateway, send):
    gateway = await start_gateway(upstream=f"{upstream.url}/base/v1")
    for path in [
        "/..",
        "/v1/../../admin",
        "/%2e%2e/admin",
        "/%252e%252e/admin",
        "/%2525252e%2525252e/admin",
        "/v1/..%2F..%2Fadmin",
        "/v1/..%5C..%5Cadmin",
        "/..;/admin",
        "/v1/chat/completions%00",
        "/v1/chat/completions%0d%0a",
        "/v1/chat/completions;a",
        "/v1/chat/completions%3Fa",
        "/openai/deployments/a%3Fb/chat/completions",
        "/openai/deployments/a%23b/chat/completions",
        GEMINI % "a;b",
    ]:
        response = await send(gateway, path)
        assert (response.status, response.received) == (400, None), path


@settings(max_examples=400)
@given(st.lists(st.sampled_from(["/", "/", ".", "..", "%2e", "%2F", "%5c", "\\", "%25", "2e", "%20", "v1", "a"])))
def test_no_path_leaves_the_base_path(pieces):
    try:
        path = paths.normalise("/" + "".join(pieces))
    except paths.BadPath:
        return
    target = paths.upstream_path("/base", path, sdk_adds_version=False)
    for _ in range(5):
        segments = [segment.strip() for segment in target.replace("\\", "/").split("/")]
        assert segments[:2] == ["", "base"] and ".." not in segments
        target = unquote(target)


def listing(*names):
    return json_reply({"object": "list", "data": [{"id": name, "object": "model"} for name in names]})


def route_to(name, url, models, **more):
    settings = {"upstream": url, "api_key": f"key-{name}", "models": models, **more}
    return {f"routes__{name}__{setting}": value for setting, value in settings.items()}


async def model_ids(gateway, prefix=""):
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}{prefix}/v1", api_key="key-client", max_retries=0) as client:
        return [model.id async for model in client.models.list()]


async def test_the_model_list_holds_what_each_name_would_reach(start_upstream, start_gateway, dead_url):
    main, local = await start_upstream(listing("gpt", "llama-hosted")), await start_upstream(listing("llama", "qwen"))
    broken = await start_upstream(reply(b"<html>", content_type="text/html"))
    gateway = await start_gateway(
        upstream=main.url,
        max_concurrency=1,
        **route_to("local", local.url, "llama*"),
        **route_to("alias", local.url, "quick", model="qwen"),
        **route_to("down", dead_url, "down-*"),
        **route_to("broken", broken.url, "broken-*"),
    )
    # Twice, as a route's one slot has to be given back.
    assert await model_ids(gateway) == await model_ids(gateway) == ["gpt", "llama", "quick"]
    assert {request.headers["authorization"] for request in main.requests} == {"Bearer key-client"}
    assert {request.headers["authorization"] for request in local.requests} == {"Bearer key-local", "Bearer key-alias"}
    assert await model_ids(gateway, "/local") == ["llama", "qwen"]


async def test_every_sdk_reads_the_merged_list(start_upstream, start_gateway):
    first = await start_upstream(listing("a1"))
    second = await start_upstream(json_reply({"models": [{"name": "models/b1"}]}))
    gateway = await start_gateway(**route_to("a", first.url, "a*"), **route_to("b", second.url, "b*"))
    assert await model_ids(gateway) == ["a1", "b1"]
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="k") as client:
        assert [model.id async for model in client.models.list()] == ["a1", "b1"]
    with genai.Client(api_key="k", http_options={"base_url": gateway.url}) as client:
        names = await asyncio.to_thread(lambda: [model.name for model in client.models.list()])
    assert names == ["models/a1", "models/b1"]


async def test_a_route_that_hangs_counts_as_down(start_upstream, start_gateway, monkeypatch):
    monkeypatch.setattr(models, "_PATIENCE_SECONDS", 0.3)
    hanging = await start_upstream([HANG])
    with pytest.raises(openai.InternalServerError, match="upstream_unreachable"):
        await model_ids(await start_gateway(**route_to("a", hanging.url, "*")))
    await eventually(lambda: hanging.open_connections == 0)


async def test_with_every_route_down_the_list_is_an_error(start_upstream, start_gateway, dead_url):
    refusing = await start_upstream(json_reply({"error": {"code": "invalid_api_key"}}, status=401))
    with pytest.raises(openai.AuthenticationError) as raised:
        await model_ids(await start_gateway(upstream=refusing.url, **route_to("down", dead_url, "down-*")))
    assert raised.value.code == "invalid_api_key"
