"""The token ceiling in each dialect, as the upstream receives it."""

import gzip
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.dialects.chat import Chat
from gateway.dialects.jsontext import JsonObject
from gateway.guards.token_ceiling import apply_ceiling, requested_limit
from gateway.upstream.providers import limit_habits
from tests.support.gateway import bear_the_name_of, config_of
from tests.support.upstream import json_reply

CHAT, LEGACY, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
GEMINI = "/v1beta/models/m:generateContent"
VERTEX = "/v1/projects/p/locations/l/publishers/anthropic/models/m:rawPredict"
# A body whose only field is the limit, for each path.
LIMITED = {
    CHAT: '{"max_tokens":%s}',
    LEGACY: '{"max_tokens":%s}',
    RESPONSES: '{"max_output_tokens":%s}',
    MESSAGES: '{"max_tokens":%s}',
    VERTEX: '{"max_tokens":%s}',
    GEMINI: '{"generationConfig":{"maxOutputTokens":%s}}',
    "/v1beta/interactions": '{"generation_config":{"max_output_tokens":%s}}',
    "/api/chat": '{"options":{"num_predict":%s}}',
    "/api/generate": '{"options":{"num_predict":%s}}',
    "/completion": '{"max_tokens":%s}',
}
REFUSED = "invalid_request"


@pytest.fixture
def behind(start_upstream, start_gateway, http):
    """Starts a gateway, and gives a function from a request's body to the upstream's, or to REFUSED."""

    async def behind(**settings):
        upstream = await start_upstream(json_reply({"error": {"message": "seen"}}, status=418))
        gateway = await start_gateway(upstream=upstream.url, **settings)

        async def received(path, body, **options):
            upstream.requests.clear()
            data = json.dumps(body) if isinstance(body, dict) else body
            async with http.post(gateway.url + path, data=data, **options) as response:
                received.error = await response.text()
            if not upstream.requests:
                assert (response.status, REFUSED in received.error) == (400, True), received.error
                return REFUSED
            (request,) = upstream.requests
            return request.json if isinstance(body, dict) else request.body.decode()

        return received

    return behind


@pytest.mark.parametrize("path", LIMITED)
async def test_unset_the_body_goes_byte_for_byte(behind, path):
    received = await behind()
    for limit in ("999999", "null", '"many"', '5 , "twice": 1, "twice": NaN'):
        body = " \n" + LIMITED[path] % limit + "\r\n"
        assert await received(path, body) == body
    assert await received(path, "{ }") == "{ }"


@pytest.mark.parametrize("path", LIMITED)
async def test_a_limit_is_lowered_and_never_raised(behind, path):
    received, body = await behind(max_output_tokens=100), LIMITED[path]
    # To Ollama, 0 is no limit.
    for kept in ("0", "1", "99", "100", "100.0", "5e1", '"50"')[path.startswith("/api/") :]:
        assert await received(path, body % kept) == body % kept
    for lowered in ("101", "100.5", "1e9", "1e999", "9" * 5000, '"5000"', "null", "-1", "-0.5", "NaN", "-Infinity"):
        assert await received(path, body % lowered) == body % 100
    for nonsense in ("true", '"many"', '""', "[1]", "{}"):
        assert await received(path, body % nonsense) == REFUSED


@pytest.mark.parametrize("path", LIMITED)
async def test_a_missing_limit_is_added(behind, path):
    assert await (await behind(max_output_tokens=100))(path, "{}") == LIMITED[path] % 100


@pytest.mark.parametrize(("ceiling", "body"), [(15, {"max_tokens": 15}), (16, {}), (100, {})])
async def test_openais_default_of_16_for_completions_is_never_raised(behind, monkeypatch, ceiling, body):
    bear_the_name_of("https://api.openai.com/v1", monkeypatch)
    assert await (await behind(max_output_tokens=ceiling))(LEGACY, {}) == body


async def test_responses_is_not_asked_for_less_than_its_minimum(behind):
    received, body = await behind(max_output_tokens=5), LIMITED[RESPONSES]
    assert [await received(RESPONSES, sent) for sent in ("{}", body % 500, body % 10)] == [
        body % n for n in (16, 16, 10)
    ]


@pytest.mark.parametrize("path", LIMITED)
async def test_other_values_keep_their_bytes(behind, path):
    received = await behind(max_output_tokens=100)
    ordinary = '"a":1.10,"b":[ 1e2 ,{"max_tokens": 9999} ],"c":"\\u00e9é\u2028\\/","n":12345678901234567890123'
    for others in (ordinary, ordinary + ',"nan":[NaN, Infinity]', ordinary + ',"half":"\\ud83d"'):
        body = "{" + others + "," + LIMITED[path][1:]
        assert await received(path, body % 5000) == body % 100


@pytest.mark.parametrize("path", LIMITED)
async def test_no_spelling_of_the_body_gets_past(behind, path):
    received, body = await behind(max_output_tokens=100), LIMITED[path]
    high, low = body % 5000, body % 50
    assert await received(path, f"{high[:-1]},{low[1:]}") == low
    assert await received(path, f"{low[:-1]},{high[1:]}") == body % 100
    assert await received(path, high.replace("max", "\\u006dax")) == body % 100
    assert await received(path, "\ufeff" + high.replace(":", " :\n")) == body % 100
    assert await received(path, gzip.compress(high.encode()), headers={"content-encoding": "gzip"}) == body % 100
    # Servers written in Go read a key in any case, and the others only in its own.
    shouted = await received(path, high.upper())
    assert "5000" not in shouted and (body % 100)[1:-1] in shouted


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ({"max_completion_tokens": 500}, {"max_tokens": 100}),
        ({"max_completion_tokens": "50.5"}, {"max_tokens": 50}),
        ({"max_completion_tokens": 0}, {"max_tokens": 1}),
        ({"max_completion_tokens": -1}, {"max_tokens": 100}),
        ({"max_tokens": None, "max_completion_tokens": 50}, {"max_tokens": 50}),
        ({"max_tokens": 500, "max_completion_tokens": 50}, {"max_tokens": 100, "max_completion_tokens": 50}),
        ({"max_tokens": 50, "max_completion_tokens": None}, {"max_tokens": 50, "max_completion_tokens": None}),
        ({"max_completion_tokens": None}, {"max_tokens": 100}),
        ({"max_tokens": 50, "n_predict": -1}, {"max_tokens": 50, "n_predict": 100}),
        ({"max_tokens": 50, "n_predict": None}, {"max_tokens": 50, "n_predict": 50}),
        ({"max_tokens": 50, "MAX_TOKENS": None}, {"max_tokens": 50, "MAX_TOKENS": 50}),
        ({"n_predict": 500}, {"max_tokens": 100, "n_predict": 100}),
        ({"n": 4}, {"n": 4, "max_tokens": 100}),
    ],
)
async def test_chats_several_limit_fields(behind, sent, expected):
    assert await (await behind(max_output_tokens=100))(CHAT, sent) == expected


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ({"generationConfig": None}, {"generationConfig": {"maxOutputTokens": 100}}),
        ({"generationConfig": {"topK": 3}}, {"generationConfig": {"topK": 3, "maxOutputTokens": 100}}),
        ({"generation_config": {"max_output_tokens": 500}}, {"generation_config": {"max_output_tokens": 100}}),
        ({"generationConfig": [1]}, REFUSED),
    ],
)
async def test_geminis_limit_in_its_object(behind, sent, expected):
    assert await (await behind(max_output_tokens=100))(GEMINI, sent) == expected


async def test_nesting_at_any_depth_is_lowered_or_refused(behind):
    received, outcomes = await behind(max_output_tokens=100), set()
    for depth in [*range(sys.getrecursionlimit() - 60, sys.getrecursionlimit(), 2), 1, 500_000]:
        body = await received(GEMINI, '{"generationConfig":{"a":' + "[" * depth + "]" * depth + "}}")
        outcomes.add(body.rpartition("]")[2])
    assert outcomes == {REFUSED, ',"maxOutputTokens":100}}'}


async def test_an_explicit_token_field_renames_what_the_client_sent(behind):
    received = await behind(max_output_tokens=100, token_field="max_completion_tokens")
    assert await received(CHAT, {}) == {"max_completion_tokens": 100}
    assert await received(CHAT, {"max_tokens": 500}) == {"max_completion_tokens": 100}
    assert await received(CHAT, {"max_tokens": None}) == {"max_completion_tokens": 100}
    assert await received(CHAT, {"max_tokens": 20, "max_completion_tokens": 50}) == {"max_completion_tokens": 20}
    for path in (LEGACY, MESSAGES):
        assert await received(path, {"max_tokens": 500}) == {"max_tokens": 100}
    received = await behind(token_field="max_tokens")
    assert await received(CHAT, {"max_completion_tokens": 5000}) == {"max_tokens": 5000}
    assert await received(CHAT, {}) == {}


THINKING = {
    "messages": (MESSAGES, '{"max_tokens":%d,"thinking":{"type":"enabled","budget_tokens":%d}}'),
    "chat": (CHAT, '{"max_tokens":%d,"thinking":{"type":"enabled","budget_tokens":%d}}'),
    "openrouter": (CHAT, '{"max_tokens":%d,"reasoning":{"max_tokens":%d}}'),
    "gemini": (GEMINI, '{"generationConfig":{"maxOutputTokens":%d,"thinkingConfig":{"thinkingBudget":%d}}}'),
}


@pytest.mark.parametrize(("path", "body"), THINKING.values(), ids=THINKING)
async def test_a_thinking_budget_is_lowered_with_the_limit(behind, path, body):
    received = await behind(max_output_tokens=8000)
    for budget, expected in [(8000, 4000), (20000, 4000), (7999, 7999), (0, 0), (-1, -1)]:
        assert await received(path, body % (32000, budget)) == body % (8000, expected)
    # Interleaved thinking may exceed a limit that the client chose itself.
    assert await received(path, body % (4000, 20000)) == body % (4000, 20000)


@pytest.mark.parametrize("api", ["messages", "chat", "openrouter"])
async def test_a_budget_that_cannot_go_below_the_ceiling_is_refused(behind, api):
    received = await behind(routes__tight__max_output_tokens=1025, routes__tiny__max_output_tokens=1024)
    path, body = THINKING[api]
    assert await received(f"/tight{path}", body % (32000, 20000)) == body % (1025, 1024)
    assert await received(f"/tiny{path}", body % (32000, 20000)) == REFUSED
    assert "GATEWAY_ROUTES__TINY__MAX_OUTPUT_TOKENS" in received.error


@pytest.mark.parametrize(
    ("ceiling", "asked", "budget"),
    [(1000, 1024, 512), (2000, 2000, 1000), (400, 500, 200), (100, 128, 128), (8, 99, 4)],
)
async def test_geminis_budget_is_lowered_as_far_as_any_model_that_took_it_allows(behind, ceiling, asked, budget):
    path, body = THINKING["gemini"]
    assert await (await behind(max_output_tokens=ceiling))(path, body % (9000, asked)) == body % (ceiling, budget)


@pytest.mark.parametrize("path", [CHAT, LEGACY])
async def test_a_minimum_is_lowered_with_the_limit(behind, path):
    received = await behind(max_output_tokens=100)
    assert await received(path, {"min_tokens": 500, "max_tokens": 900}) == {"min_tokens": 100, "max_tokens": 100}
    assert await received(path, {"min_tokens": 500}) == {"min_tokens": 100, "max_tokens": 100}
    assert await received(path, {"min_tokens": 50}) == {"min_tokens": 50, "max_tokens": 100}


async def test_anthropics_own_fallbacks_are_lowered_too(behind):
    def attempt(max_tokens, budget):
        return {"model": "b", "max_tokens": max_tokens, "thinking": {"type": "enabled", "budget_tokens": budget}}

    received = await behind(max_output_tokens=8000)
    sent = [attempt(32000, 20000), attempt(None, 20000), attempt(4000, 2000), {"model": "c"}]
    lowered = [attempt(8000, 4000), attempt(None, 4000), *sent[2:]]
    assert await received(MESSAGES, {"max_tokens": 32000, "fallbacks": sent}) == {
        "max_tokens": 8000,
        "fallbacks": lowered,
    }
    assert (await received(MESSAGES, {"max_tokens": 10, "fallbacks": sent[:1]}))["fallbacks"] == lowered[:1]
    assert (await received(MESSAGES, {"fallbacks": "default"}))["fallbacks"] == "default"
    assert "9000" not in await received(MESSAGES, '{"fallbacks":[{"max_tokens":9000,"max_tokens":5}]}')
    assert "9000" not in await received(MESSAGES, '{"fallbacks":["c",{"max_tokens":9000}]}')


async def test_thinking_without_a_budget_fits_any_ceiling(behind):
    received = await behind(max_output_tokens=100)
    for thinking in ({"type": "adaptive"}, {"type": "disabled"}, None):
        assert await received(MESSAGES, {"thinking": thinking}) == {"thinking": thinking, "max_tokens": 100}


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/messages/count_tokens", "/v1/files"])
async def test_paths_that_generate_nothing_are_left_alone(behind, path):
    assert await (await behind(max_output_tokens=100))(path, '{ "max_tokens": 500 }') == '{ "max_tokens": 500 }'


def lowered_for(upstream, fields, ceiling=100):
    body = JsonObject.parse(json.dumps(fields).encode())
    route = config_of(upstream=upstream).routes.default
    apply_ceiling(body, Chat.token_fields, ceiling, route, form=None, habits=limit_habits(route))
    return json.loads(body.encode())


@pytest.mark.parametrize(
    ("upstream", "field"),
    [
        ("https://api.openai.com/v1", "max_completion_tokens"),
        ("https://eu.api.openai.com/v1", "max_completion_tokens"),
        ("https://x.openai.azure.com/openai/v1", "max_completion_tokens"),
        ("https://api.deepseek.com", "max_tokens"),
        ("https://notopenai.com/v1", "max_tokens"),
    ],
)
async def test_auto_adds_the_one_field_that_the_host_honours(behind, monkeypatch, upstream, field):
    bear_the_name_of(upstream, monkeypatch)
    received = await behind(max_output_tokens=100)
    assert await received(CHAT, {}) == await received(CHAT, {"max_tokens": None}) == {field: 100}
    assert await received(CHAT, {"max_tokens": 500}) == {"max_tokens": 100}


@given(
    st.dictionaries(
        st.sampled_from(["max_tokens", "max_completion_tokens", "n_predict"]), st.none() | st.integers(-2, 9)
    ),
    st.integers(1, 8),
    st.sampled_from(["https://api.openai.com", "http://localhost"]),
)
def test_any_chat_request_ends_up_limited_and_no_limit_is_raised(sent, ceiling, upstream):
    def limits(fields):
        return {name: value for name, value in fields.items() if value is not None and name != "n_predict"}

    result = lowered_for(upstream, sent, ceiling)
    assert 1 <= len(limits(result)) <= max(len(limits(sent)), 1)
    assert all(0 <= value <= ceiling for value in result.values() if value is not None)
    renamed = result.get("max_tokens")
    assert all(result.get(name, renamed) <= value for name, value in sent.items() if value is not None and value > 0)


@pytest.mark.parametrize(
    ("upstream", "limit"), [("ollama", 100), ("http://ollama.example/v1", 100), ("http://localhost:8080/v1", 0)]
)
def test_zero_is_lowered_only_where_it_means_no_limit(upstream, limit):
    assert lowered_for(upstream, {"max_tokens": 0}) == {"max_tokens": limit}


def test_a_limit_of_zero_is_a_limit():
    assert requested_limit(JsonObject.parse(b'{"max_tokens":0,"n_predict":null}'), Chat.token_fields) == 0


@pytest.mark.parametrize(
    ("path", "field"), [(GEMINI, b"generationConfig"), ("/api/chat", b"options"), (MESSAGES, b"thinking")]
)
@pytest.mark.parametrize(
    "inner",
    [b'{"NaN":NaN}', b'{"a":"\xff"}', b"{%s}" % b",".join(b'"a long name %d":0' % n for n in range(5000))],
    ids=["a-name-like-nan", "not-utf-8", "too-many-fields"],
)
async def test_a_nested_object_that_cannot_be_read_is_refused_by_name(behind, path, field, inner):
    received = await behind(max_output_tokens=100)
    body = b'{"padding":"%s","max_tokens":5000,"%s":%s}' % (b"a" * 70_000, field, inner)
    assert await received(path, body) == REFUSED
    assert f"{field.decode()} cannot be read" in received.error
