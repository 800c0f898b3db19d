"""Under a 200, what is no whole answer fails loudly, and an answer with a slip in its framing is generated once."""

import json

import pytest

from tests.support.apis import APIS, request_for
from tests.support.events import RESPONSE, ending, framed, opening, stop_reason, text, tool_call, typed, whole
from tests.support.sdks import DRIVERS, SDK_WARNINGS, Driver, Sdks
from tests.support.upstream import DONE, chat_chunk, json_reply, reply

pytestmark = SDK_WARNINGS
STREAMING = [driver for driver in DRIVERS if driver.streams]
ITERATORS = [Driver(api, "iterator") for api in APIS]
WHOLE = [Driver(api, "whole") for api in APIS]
PAGE = b"<!doctype html><html><title>Team portal</title><style>b{font-weight:500}</style></html>"
TORN = '{"path": "a.txt", "text": "hal'
FAILING = {"responses": "cancelled", "gemini": "MALFORMED_FUNCTION_CALL", "interactions": "failed"}


def answer(api, piece="Hi"):
    return b"".join([*opening(api), text(api, piece), *ending(api)])


def healthy(driver):
    return reply(answer(driver.dialect)) if driver.streams else json_reply(whole(driver.dialect, "Hi"))


@pytest.fixture
def ask(start_upstream, start_gateway):
    """What the SDK makes of it, and how many requests the upstream got, the SDK's own retries among them."""

    async def send(driver, *scripts, sdk_retries=True):
        upstream = await start_upstream(*scripts)
        send.gateway = await start_gateway(upstream=upstream.url)
        async with Sdks(send.gateway.url) as sdks:
            if not sdk_retries and driver.dialect == "interactions":
                sdks.interactions.sdk_configuration.retry_config = None
            elif not sdk_retries and driver.dialect not in ("gemini", "ollama"):
                (sdks.anthropic if driver.dialect == "messages" else sdks.openai).max_retries = 0
            return await sdks.ask(driver), len(upstream.requests)

    return send


@pytest.mark.parametrize("driver", ITERATORS + WHOLE, ids=str)
async def test_a_web_page_is_an_error_that_points_at_the_setting_and_stays_out_of_the_log(ask, driver):
    outcome, requests = await ask(driver, reply(PAGE, content_type="text/html"), sdk_retries=False)
    assert (outcome.code, requests) == ("upstream_invalid", 1)
    assert all(part in str(outcome.error) for part in ("text/html", "Team portal", "UPSTREAM"))
    assert "Team portal" not in json.dumps(await ask.gateway.log_lines())


@pytest.mark.parametrize("driver", ITERATORS + WHOLE, ids=str)
async def test_a_transient_status_in_a_body_that_is_no_answer_is_retried(ask, driver):
    outcome, requests = await ask(driver, json_reply({"code": 500, "msg": "Down", "success": False}), healthy(driver))
    assert (outcome.text, outcome.error, requests) == ("Hi", None, 2)


# For Interactions, google-genai repeats any 502, whatever its headers say.
@pytest.mark.parametrize("driver", [each for each in ITERATORS + WHOLE if each.dialect != "interactions"], ids=str)
async def test_an_answer_in_an_unknown_shape_is_paid_for_once(ask, driver):
    outcome, requests = await ask(driver, json_reply({"generated": "Hi"}))
    assert (outcome.code, requests) == ("upstream_invalid", 1)


@pytest.mark.parametrize("driver", ITERATORS + WHOLE, ids=str)
async def test_an_empty_answer_is_asked_for_once_more(ask, driver):
    api = driver.dialect
    empty = reply(*opening(api), *ending(api)) if driver.streams else json_reply(whole(api, ""))
    outcome, requests = await ask(driver, empty, healthy(driver))
    assert (outcome.text, outcome.error, requests) == ("Hi", None, 2)


@pytest.mark.parametrize("api", APIS)
async def test_what_is_no_answer_may_fall_back(start_upstream, start_gateway, http, api):
    own, spare = await start_upstream(json_reply({"detail": "Who?"})), await start_upstream(reply(answer(api)))
    gateway = await start_gateway(
        upstream=own.url, fallbacks="spare", routes__spare__upstream=spare.url, routes__spare__api_key="none"
    )
    path, body = request_for(api)
    async with http.post(gateway.url + path, json=body) as response:
        assert (await response.read(), len(own.requests)) == (answer(api), 1)


@pytest.mark.parametrize("driver", STREAMING, ids=str)
async def test_an_error_in_an_unknown_shape_is_raised_after_the_text(ask, driver):
    api, crash = driver.dialect, framed(driver.dialect, {"code": 500, "message": "engine crashed"})
    outcome, requests = await ask(
        driver, reply(*opening(api), text(api, "Hel"), crash, b"" if api == "ollama" else DONE)
    )
    assert (outcome.text, "engine crashed" in outcome.message, requests) == ("Hel", True, 1)


@pytest.mark.parametrize("driver", ITERATORS, ids=str)
async def test_a_failing_finish_is_raised_after_content_and_retried_before(ask, driver):
    api = driver.dialect
    broken = ending(api, FAILING.get(api, "abort"))
    outcome, requests = await ask(
        driver, reply(*opening(api), *broken), reply(*opening(api), text(api, "Hel"), *broken)
    )
    assert (outcome.text, outcome.code, requests) == ("Hel", "upstream_interrupted", 2)


@pytest.mark.parametrize("driver", WHOLE, ids=str)
async def test_a_whole_answer_with_a_failing_finish_is_retried(ask, driver):
    broken = json_reply(whole(driver.dialect, "Hel", FAILING.get(driver.dialect, "abort")))
    outcome, requests = await ask(driver, broken, healthy(driver))
    assert (outcome.text, outcome.error, requests) == ("Hi", None, 2)


@pytest.mark.parametrize("driver", ITERATORS, ids=str)
async def test_comments_and_a_done_marker_are_retried(ask, driver):
    outcome, requests = await ask(driver, reply(b": working\n\n" * 2, DONE), healthy(driver))
    assert (outcome.text, outcome.error, requests) == ("Hi", None, 2)


@pytest.mark.parametrize("mode", ["iterator", "helper"])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_a_torn_call_is_raised_and_never_closed(ask, api, mode):
    item = {"type": "function_call", "call_id": "call_1", "name": "note", "arguments": TORN}
    closing = {
        "chat": ending("chat", "tool_calls"),
        "responses": [typed("response.output_item.done", output_index=1, item=item), *ending("responses")],
        "messages": [typed("content_block_stop", index=1), stop_reason("tool_use"), typed("message_stop")],
    }[api]
    script = reply(*opening(api), text(api, "Hi"), *tool_call(api, TORN), closing[0], 0.01, *closing[1:])
    outcome, requests = await ask(Driver(api, mode), script)
    kinds = [getattr(event, "type", "") for event in outcome.events]
    assert (outcome.code, requests) == ("upstream_interrupted", 1)
    assert (kinds.count("content_block_stop"), kinds.count("response.output_item.done")) == (api == "messages", 0)


@pytest.mark.parametrize(
    ("driver", "before"), [*((driver, b"") for driver in STREAMING), (ITERATORS[0], b": working\n\n")], ids=str
)
async def test_a_whole_answer_to_a_streaming_request_is_generated_once(ask, driver, before):
    document = json.dumps(whole(driver.dialect, "Hi"), indent=None if driver.dialect == "ollama" else 2).encode()
    outcome, requests = await ask(driver, reply(before + document, content_type="application/json"))
    expected = ("", "upstream_invalid") if driver.dialect in ("responses", "messages", "interactions") else ("Hi", None)
    assert (outcome.text, outcome.code, requests) == (*expected, 1)


@pytest.mark.parametrize("mode", ["iterator", "helper"])
@pytest.mark.parametrize("wrapping", [b"data: %s\n\n", b"id: 1\r\ndata:  %s\r\n\r\n", b": working\n\ndata: %s\n\n"])
@pytest.mark.parametrize("after", [b"", DONE])
async def test_a_whole_answer_inside_one_event_becomes_a_chunk(ask, mode, wrapping, after):
    outcome, requests = await ask(
        Driver("chat", mode), reply(wrapping % json.dumps(whole("chat", "Hi")).encode(), after)
    )
    assert (outcome.text, outcome.error, requests) == ("Hi", None, 1)


@pytest.mark.parametrize(
    ("before", "changes", "expected"),
    [
        (chat_chunk({"role": "assistant"}), {}, "Hi"),
        (b"", {"delta": {}}, "Hi"),
        (chat_chunk("Hi"), {"delta": {}}, "Hi"),
        (chat_chunk("Hi"), {"delta": {}, "index": 1}, "Hi"),
        (chat_chunk("H"), {"delta": {"content": "i"}}, "Hi"),
        (chat_chunk("Other ", "stop"), {"index": 1}, "Other Hi"),
    ],
    ids=[
        "after-an-opening",
        "beside-an-empty-delta",
        "repeating-the-deltas",
        "renumbered",
        "beside-a-delta",
        "second-choice",
    ],
)
async def test_a_message_counts_only_for_a_choice_that_had_no_delta(ask, before, changes, expected):
    (document := whole("chat", "Hi"))["choices"][0] |= changes
    outcome, requests = await ask(Driver("chat", "iterator"), reply(before, framed("chat", document), DONE))
    assert (outcome.text, outcome.error, requests) == (expected, None, 1)


async def test_a_whole_answer_keeps_its_calls_and_usage_as_a_stream(ask):
    calls = [
        {"id": f"c{n}", "type": "function", "function": {"name": "f", "arguments": f'{{"n":{n}}}'}} for n in (1, 2)
    ]
    document = whole("chat", None, "tool_calls") | {"usage": {"prompt_tokens": 3, "completion_tokens": 4}}
    document["choices"][0]["message"]["tool_calls"] = calls
    outcome, _ = await ask(Driver("chat", "helper"), json_reply(document))
    [choice] = outcome.final.choices
    assert [(call.id, call.function.arguments) for call in choice.message.tool_calls] == [
        ("c1", '{"n":1}'),
        ("c2", '{"n":2}'),
    ]
    assert (choice.finish_reason, outcome.final.usage.completion_tokens) == ("tool_calls", 4)


@pytest.mark.parametrize("driver", WHOLE, ids=str)
async def test_a_stream_that_nobody_asked_for_is_an_error_that_nobody_retries(ask, driver):
    outcome, requests = await ask(driver, reply(answer(driver.dialect)))
    assert (outcome.code, requests) == ("upstream_invalid", 1)


async def test_messages_events_without_names_are_named_unless_a_blank_line_parts_them(ask):
    driver, stream = Driver("messages", "helper"), answer("messages")
    nameless = b"\n".join(line for line in stream.split(b"\n") if not line.startswith(b"event:"))
    outcome, requests = await ask(driver, reply(nameless))
    assert (outcome.text, outcome.error, requests) == ("Hi", None, 1)
    outcome, requests = await ask(driver, reply(stream.replace(b"\ndata:", b"\n\ndata:")))
    assert (outcome.code, requests) == ("upstream_invalid", 1)


@pytest.mark.parametrize("driver", WHOLE, ids=str)
async def test_a_done_marker_glued_to_a_document_is_taken_off(ask, driver):
    body = json.dumps(whole(driver.dialect, "Hi")).encode() + DONE
    outcome, requests = await ask(driver, reply(body, content_type="application/json"))
    assert (outcome.text, outcome.error, requests) == ("Hi", None, 1)


@pytest.mark.parametrize("driver", ITERATORS, ids=str)
async def test_events_parted_by_single_newlines_are_delivered(ask, driver):
    outcome, requests = await ask(driver, reply(answer(driver.dialect).replace(b"\n\n", b"\n")))
    assert (outcome.text, outcome.error, requests) == ("Hi", None, 1)


async def test_a_stream_that_starts_with_a_bare_ping_is_still_a_stream(ask):
    outcome, requests = await ask(Driver("chat", "iterator"), reply(b"ping\n\n", chat_chunk("Hel")))
    assert (outcome.text, outcome.code, requests) == ("Hel", "upstream_interrupted", 1)


async def test_a_nested_error_event_ends_a_response_as_failed(start_upstream, start_gateway, http):
    error = typed("error", error={"code": "server_error", "message": "Oops"})
    upstream = await start_upstream(reply(*opening("responses"), text("responses", "Hel"), error))
    path, body = request_for("responses")
    async with http.post((await start_gateway(upstream=upstream.url)).url + path, json=body) as response:
        last = json.loads((await response.read()).rpartition(b"data: ")[2])
    assert (last["type"], last["response"]["error"]["message"], last["error"]["message"]) == (
        "response.failed",
        "Oops",
        "Oops",
    )


async def test_a_failed_response_without_an_error_takes_that_of_the_next_event(ask):
    driver = Driver("responses", "iterator")
    failed = typed("response.failed", response=RESPONSE | {"status": "failed", "error": None})
    error = typed("error", error={"code": "rate_limit_exceeded", "message": "Slow down"})
    early = reply(*opening("responses"), failed, 0.01, error)
    outcome, requests = await ask(driver, early, reply(*opening("responses"), text("responses", "Hel"), failed, error))
    assert (outcome.text, outcome.code, requests) == ("Hel", "rate_limit_exceeded", 2)
    outcome, _ = await ask(driver, reply(*opening("responses"), text("responses", "Hel"), failed))
    assert (outcome.text, outcome.code) == ("Hel", "upstream_error")


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("form", ["one delta", "large deltas", "document"])
async def test_a_blank_picture_in_the_text_is_neither_too_large_nor_a_loop(
    start_upstream, start_gateway, http, api, form
):
    picture = f"![image](data:image/png;base64,{'A' * 1_600_000})"
    step = 100_000 if form == "large deltas" else len(picture)
    deltas = [text(api, picture[start : start + step]) for start in range(0, len(picture), step)]
    if api == "responses":
        deltas.append(typed("response.output_text.done", output_index=0, text=picture))
    sent = (
        json.dumps(whole(api, picture)).encode()
        if form == "document"
        else b"".join(opening(api) + deltas + ending(api))
    )
    gateway = await start_gateway(upstream=(await start_upstream(reply(sent))).url, max_repeat_bytes="32KiB")
    path, body = request_for(api, stream=form != "document")
    async with http.post(gateway.url + path, json=body) as response:
        received = await response.read()
    assert (received[-200:], len(received)) == (sent[-200:], len(sent))
