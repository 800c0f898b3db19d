"""Continued answers, as the official SDKs' accumulators see them over real sockets."""

import asyncio
import json
import os
from pathlib import Path

import pytest

from gateway.simulator.behaviour import Behaviour
from gateway.simulator.script import whole_answer
from gateway.simulator.wire.base import INPUT_TOKENS
from gateway.simulator.wire.chat import ChatWire
from gateway.simulator.wire.messages import MessagesWire
from tests.support.apis import request_for
from tests.support.gateway import eventually
from tests.support.sdks import Driver, Sdks
from tests.support.upstream import DONE, HANG, chat_chunk, json_reply, reply, sse

BOTH = "interruption,length"
WIRES = {"chat": ChatWire, "messages": MessagesWire}
FIRST, TAIL, REST = "Rain fell on the harbour all morning, and", "harbour all morning, and", " the ferry waited."
CALL = ("tool", '{"note":"rain"}')

both_apis = pytest.mark.parametrize("api", WIRES)


def words(count):
    return "".join(text for _, text in whole_answer(Behaviour(words=count)))


def events_of(api, *deltas, finish=None, tokens=10):
    """A delta is text, or a kind with its text. Without *finish* the response is cut."""
    wire = WIRES[api]("m")
    events = wire.opening()
    for delta in deltas:
        events += wire.delta(*(("text", delta) if isinstance(delta, str) else delta))
    return events + (wire.closing(finish, tokens) if finish else [])


def says(api, *deltas, **ending):
    return reply(*events_of(api, *deltas, **ending))


async def ask(gateway, api, model="m", **options):
    async with Sdks(gateway.url) as sdks:
        return await sdks.ask(Driver(api, "helper"), model, **options)


async def fetch(http, gateway, api, **fields):
    path, body = request_for(api, **fields)
    async with http.post(gateway.url + path, json=body) as response:
        return await response.read()


async def skipped(gateway):
    return (await gateway.log_lines())[-1].get("skipped", {}).get("continuation")


def limits_in(simulator):
    return [json.loads(exchange.body).get("max_tokens") for exchange in simulator.exchanges]


def assert_one_whole_message(api, outcome, text):
    assert (outcome.text, outcome.error) == (text, None)
    if api == "chat":
        chunks = [event.chunk for event in outcome.events if event.type == "chunk"]
        choices = [choice for chunk in chunks for choice in chunk.choices]
        assert len({chunk.id for chunk in chunks}) == 1
        assert [choice.delta.role for choice in choices if choice.delta.role] == ["assistant"]
        assert [choice.finish_reason for choice in choices if choice.finish_reason] in (["stop"], ["tool_calls"])
    else:
        kinds = [event.type for event in outcome.events]
        assert [kinds.count(kind) for kind in ("message_start", "message_delta", "message_stop")] == [1, 1, 1]
        for kind in ("content_block_start", "content_block_stop"):
            indexes = [event.index for event in outcome.events if event.type == kind]
            assert indexes == list(range(len(outcome.final.content)))
        assert outcome.final.stop_reason in ("end_turn", "tool_use")


@both_apis
@pytest.mark.parametrize("fault", ["cut,after=40", "reset,after=40", "error,after=40", "stall,after=20"])
async def test_an_interrupted_answer_arrives_whole(simulator, start_gateway, api, fault):
    idle_timeout = "1s" if fault.startswith("stall") else "auto"
    gateway = await start_gateway(upstream=simulator.url, continue_on="interruption", idle_timeout=idle_timeout)
    assert_one_whole_message(api, await ask(gateway, api, f"{fault},times=1,words=60"), words(60))
    [line] = await gateway.log_lines()
    assert (line["outcome"], line["continuations"], line["rescued_by"]) == ("ok", 1, "continuation")
    await eventually(lambda: simulator.open_count == 0)


@both_apis
async def test_the_link_goes_to_a_fallback_that_rejects_a_trailing_assistant_turn(simulator, start_gateway, api):
    spare = {"fallbacks": "spare", "routes__spare__model": "no_prefill,words=60"}
    gateway = await start_gateway(upstream=simulator.url, continue_on="interruption", **spare)
    assert_one_whole_message(api, await ask(gateway, api, "cut,after=40,words=60"), words(60))
    _, link = (json.loads(exchange.body) for exchange in simulator.exchanges)
    assert link["model"] == "no_prefill,words=60"
    assert [turn["role"] for turn in link["messages"]] == ["user", "assistant", "user"]
    assert link["messages"][1]["content"] == words(40)


@both_apis
async def test_a_link_after_the_output_limit_stays_on_its_route(simulator, start_gateway, api):
    spare = {"fallbacks": "spare", "routes__spare__model": "status=400"}
    gateway = await start_gateway(upstream=simulator.url, continue_on="length", **spare)
    assert_one_whole_message(api, await ask(gateway, api, "limit=40,words=60"), words(60))
    assert simulator.request_count == 2


@both_apis
async def test_usage_is_summed_and_only_the_first_links_reasoning_is_kept(start_upstream, start_gateway, api):
    upstream = await start_upstream(
        says(api, ("reasoning", "First."), FIRST, finish="length", tokens=100),
        says(api, ("reasoning", "Second."), TAIL + REST, finish="length", tokens=20),
        says(api, ("reasoning", "Third."), REST, " Then", ("reasoning", "Fourth."), finish="stop", tokens=3),
    )
    outcome = await ask(await start_gateway(upstream=upstream.url, continue_on="length"), api)
    assert_one_whole_message(api, outcome, FIRST + REST + " Then")
    usage = outcome.final.usage
    if api == "chat":
        assert outcome.final.choices[0].message.reasoning_content == "First."
        assert (usage.prompt_tokens, usage.completion_tokens) == (3 * INPUT_TOKENS, 123)
    else:
        thinking, _ = outcome.final.content
        assert (thinking.thinking, usage.input_tokens, usage.output_tokens) == ("First.", 3 * INPUT_TOKENS, 123)


@both_apis
@pytest.mark.parametrize(
    ("model", "setting", "requests"), [("limit=30", "", 6), ("limit=3", "", 6), ("limit=30", 1, 2)]
)
async def test_a_model_that_always_hits_its_limit_gets_bounded_links(
    simulator, start_gateway, api, model, setting, requests
):
    gateway = await start_gateway(upstream=simulator.url, continue_on="length", max_continuations=setting)
    async with Sdks(gateway.url) as sdks:
        outcome = await sdks.ask(Driver(api, "iterator"), f"{model},words=1000")
    if api == "chat":
        finishes = [choice.finish_reason for chunk in outcome.events for choice in chunk.choices]
    else:
        finishes = [event.delta.stop_reason for event in outcome.events if event.type == "message_delta"]
    assert list(filter(None, finishes)) == ["length" if api == "chat" else "max_tokens"]
    assert words(1000).startswith(outcome.text)
    assert (simulator.request_count, outcome.error, await skipped(gateway)) == (requests, None, "links_spent")


@both_apis
@pytest.mark.parametrize(("spare_bytes", "code"), [(0, None), (-1, "response_too_large")])
async def test_one_cap_spans_all_links_and_counts_what_is_delivered(
    start_upstream, start_gateway, api, spare_bytes, code
):
    upstream = await start_upstream(
        says(api, FIRST), says(api, ("reasoning", "Dropped."), TAIL, REST), says(api, REST, "!", finish="stop")
    )
    cap = len(FIRST + REST + "!") + spare_bytes
    outcome = await ask(await start_gateway(upstream=upstream.url, continue_on=BOTH, max_response_bytes=cap), api)
    assert (outcome.text, len(upstream.requests)) == ((FIRST + REST + "!")[:cap], 3)
    assert outcome.error is None if code is None else code in str(outcome.error)


@both_apis
async def test_nothing_follows_a_cap(simulator, start_gateway, api):
    gateway = await start_gateway(upstream=simulator.url, continue_on=BOTH, max_response_bytes=50)
    outcome = await ask(gateway, api, "cut,after=20")
    assert "response_too_large" in str(outcome.error)
    assert simulator.request_count == 1


async def test_one_total_deadline_spans_all_links(start_upstream, start_gateway):
    upstream = await start_upstream(says("chat", FIRST), reply(*events_of("chat", TAIL), then=HANG))
    outcome = await ask(await start_gateway(upstream=upstream.url, continue_on=BOTH, total_timeout="1s"), "chat")
    assert (outcome.text, outcome.code) == (FIRST, "total_timeout")
    await eventually(lambda: upstream.open_connections == 0)


@pytest.mark.parametrize(
    ("api", "model", "ceiling", "asked", "limits", "reason"),
    [
        ("chat", "limit=30", "", None, [None] * 6, "links_spent"),
        ("chat", "healthy", "", 30, [30], "token_limit"),
        ("chat", "healthy", 30, None, [30], "token_limit"),
        ("chat", "limit=30", "", 80, [80, 50, 20], "token_limit"),
        ("chat", "limit=30", 80, 500, [80, 50, 20], "token_limit"),
        ("messages", "healthy", "", 30, [30] * 6, "links_spent"),
        ("messages", "healthy", 80, 30, [30, 30, 20], "token_limit"),
        ("messages", "healthy", 30, 500, [30], "token_limit"),
    ],
)
async def test_links_stay_within_the_token_limits(
    simulator, start_gateway, http, api, model, ceiling, asked, limits, reason
):
    gateway = await start_gateway(upstream=simulator.url, continue_on="length", max_output_tokens=ceiling)
    await fetch(http, gateway, api, model=f"{model},words=1000", **({"max_tokens": asked} if asked else {}))
    assert (limits_in(simulator), await skipped(gateway)) == (limits, reason)


@both_apis
@pytest.mark.parametrize(("deltas", "spent"), [([FIRST], 11), (list(FIRST), 41)])
async def test_an_interruption_reduces_the_limit_by_an_estimate(
    start_upstream, start_gateway, http, api, deltas, spent
):
    upstream = await start_upstream(says(api, *deltas), says(api, TAIL + REST, finish="stop"))
    await fetch(http, await start_gateway(upstream=upstream.url, continue_on=BOTH), api, max_tokens=100)
    assert [request.json["max_tokens"] for request in upstream.requests] == [100, 100 - spent]


async def test_a_link_asks_for_no_thinking_budget(start_upstream, start_gateway, http):
    upstream = await start_upstream(says("messages", FIRST), says("messages", TAIL + REST, finish="stop"))
    gateway = await start_gateway(upstream=upstream.url, continue_on=BOTH)
    await fetch(http, gateway, "messages", max_tokens=1030, thinking={"type": "enabled", "budget_tokens": 1024})
    assert ["thinking" in request.json for request in upstream.requests] == [True, False]


@pytest.mark.parametrize(
    ("api", "deltas", "fields", "reason"),
    [
        *[(api, [FIRST, CALL], {}, "tool_call") for api in WIRES],
        *[(api, [CALL, FIRST], {}, "tool_call") for api in WIRES],
        *[(api, [("reasoning", FIRST)], {}, "no_text") for api in WIRES],
        *[(api, ["\n\n"], {}, "no_text") for api in WIRES],
        ("messages", [FIRST, ("reasoning", "Hmm")], {}, "no_text"),
        ("chat", [FIRST, ("image", "AAAA")], {}, "not_plain_text"),
        ("chat", [FIRST], {"logprobs": True}, "not_plain_text"),
        ("chat", [FIRST], {"n": 2}, "several_choices"),
        ("chat", [FIRST], {"response_format": {"type": "json_object"}}, "structured_output"),
        ("chat", [FIRST], {"guided_choice": ["a"]}, "structured_output"),
        ("messages", [FIRST], {"output_config": {"format": {"type": "json_schema"}}}, "structured_output"),
        ("messages", [FIRST], {"mcp_servers": [{"name": "tools"}]}, "side_effects"),
        ("chat", [FIRST], {"messages": "Hello"}, "no_messages"),
        ("chat", [FIRST], {"max_tokens": 11}, "token_limit"),
    ],
)
async def test_what_cannot_be_continued_keeps_its_error(
    start_upstream, start_gateway, http, api, deltas, fields, reason
):
    events = events_of(api, *deltas)
    upstream = await start_upstream(reply(*events))
    gateway = await start_gateway(upstream=upstream.url, continue_on=BOTH)
    received = await fetch(http, gateway, api, **fields)
    assert b"upstream_interrupted" in received.removeprefix(b"".join(events))
    assert received.startswith(b"".join(events))
    assert (len(upstream.requests), await skipped(gateway)) == (1, reason)


@pytest.mark.parametrize(
    ("api", "stream", "model", "settings", "reason"),
    [
        ("responses", True, "limit=9", {}, "dialect"),
        ("chat", False, "limit=9", {}, "not_streaming"),
        ("chat", True, "cut,after=900,words=999", {"max_body_bytes": "4KiB"}, "too_long"),
        ("chat", True, "error,status=400", {}, None),
        ("chat", True, "cut", {"continue_on": "length"}, None),
        ("chat", True, "limit=9", {"continue_on": "interruption"}, None),
        ("chat", True, "cut", {"continue_on": ""}, None),
    ],
)
async def test_other_endings_get_no_link(simulator, start_gateway, http, api, stream, model, settings, reason):
    gateway = await start_gateway(upstream=simulator.url, **{"continue_on": BOTH, **settings})
    await fetch(http, gateway, api, model=model, stream=stream)
    assert (simulator.request_count, await skipped(gateway)) == (1, reason)


@both_apis
@pytest.mark.parametrize(("size", "is_joined"), [(2_000_000, True), (17_000_000, False)])
async def test_an_image_in_a_link_arrives_whole_or_fails_loudly(start_upstream, start_gateway, api, size, is_joined):
    image = f" ![](data:image/png;base64,{'A' * size})"
    upstream = await start_upstream(says(api, FIRST, finish="length"), says(api, TAIL + REST, image, finish="stop"))
    outcome = await ask(await start_gateway(upstream=upstream.url, continue_on=BOTH), api)
    assert (outcome.text == FIRST + REST + image * is_joined, bool(outcome.error)) == (True, not is_joined)


async def test_nothing_follows_a_finish_reason_that_the_client_has(start_upstream, start_gateway, http):
    upstream = await start_upstream(reply(chat_chunk(FIRST), chat_chunk(finish_reason="length"), chat_chunk(" more")))
    gateway = await start_gateway(upstream=upstream.url, continue_on=BOTH)
    assert b"upstream_interrupted" in await fetch(http, gateway, "chat")
    assert (len(upstream.requests), await skipped(gateway)) == (1, "already_finished")


def useless_links(api):
    refusal = WIRES[api]("m").error_event(400, None)
    return [
        (json_reply({"error": {"message": "Too long."}}, status=400), "link_refused"),
        (json_reply({"error": {"message": "Down."}}, status=503), "link_refused"),
        (reply(b"<html>", content_type="text/html"), "link_refused"),
        (reply(*events_of(api, "harbour"), refusal), "link_failed"),
        (reply(*events_of(api, "Sure! ", TAIL, REST), then=HANG), "no_overlap"),
        (says(api, CALL, finish="tool"), "no_overlap"),
        (reply(*events_of(api, ("reasoning", "Hmm. " * 300)), then=HANG), "no_overlap"),
        (says(api, TAIL, "</", "tail>", finish="stop"), "no_overlap"),
        (says(api, TAIL, "\n", finish="stop"), "nothing_new"),
        (says(api, finish="stop"), "nothing_new"),
        (says(api, "harbour all"), "links_spent"),
    ]


@both_apis
@pytest.mark.parametrize("ending", ["length", "error"])
async def test_a_useless_link_leaves_the_original_ending_byte_for_byte(
    start_upstream, start_gateway, http, api, ending
):
    error = WIRES[api]("m").error_event(503, None)
    first = reply(*events_of(api, FIRST), error) if ending == "error" else says(api, FIRST, finish="length")
    upstream = await start_upstream(first)
    original = await fetch(http, await start_gateway(upstream=upstream.url), api)
    for link, reason in useless_links(api):
        upstream = await start_upstream(first, link)
        gateway = await start_gateway(upstream=upstream.url, continue_on=BOTH, max_response_bytes=1000)
        assert (await fetch(http, gateway, api), await skipped(gateway)) == (original, reason)
        assert "continuations" not in (await gateway.log_lines())[0]


async def test_a_link_that_is_cut_within_its_overlap_is_followed_by_another(start_upstream, start_gateway):
    upstream = await start_upstream(says("chat", FIRST), says("chat", "harb"), says("chat", TAIL, REST, finish="stop"))
    outcome = await ask(await start_gateway(upstream=upstream.url, continue_on=BOTH), "chat")
    assert_one_whole_message("chat", outcome, FIRST + REST)


@both_apis
@pytest.mark.parametrize("new_text", [REST, "\n", ""])
async def test_a_link_may_end_in_a_tool_call(start_upstream, start_gateway, api, new_text):
    link = says(api, ("reasoning", "Hmm."), TAIL + new_text, CALL, finish="tool")
    upstream = await start_upstream(says(api, FIRST), link)
    outcome = await ask(await start_gateway(upstream=upstream.url, continue_on=BOTH), api)
    assert_one_whole_message(api, outcome, FIRST + new_text)
    assert outcome.tool_arguments == CALL[1]


@pytest.mark.parametrize(("causes", "blocks"), [(BOTH, [FIRST + REST]), ("interruption", [FIRST, REST])])
async def test_text_goes_on_after_a_cut_between_blocks(start_upstream, start_gateway, causes, blocks):
    first = events_of("messages", FIRST, finish="stop")[:-2]
    link = says("messages", "harbour all", ("reasoning", "Hmm."), " morning, and", REST, finish="stop")
    upstream = await start_upstream(reply(*first), link)
    outcome = await ask(await start_gateway(upstream=upstream.url, continue_on=causes), "messages")
    assert_one_whole_message("messages", outcome, FIRST + REST)
    assert [block.text for block in outcome.final.content] == blocks


async def test_a_links_citations_stay_with_its_new_text(start_upstream, start_gateway):
    def cites(text):
        citation = {"type": "char_location", "cited_text": text, "document_index": 0}
        delta = {"type": "citations_delta", "citation": citation}
        return sse({"type": "content_block_delta", "index": 0, "delta": delta}, "content_block_delta")

    start, block, tail, rest, *closing = events_of("messages", TAIL, REST, finish="stop")
    link = reply(start, block, cites("old"), tail, rest, cites("new"), *closing)
    upstream = await start_upstream(says("messages", ("reasoning", "Hmm."), FIRST), link)
    outcome = await ask(await start_gateway(upstream=upstream.url, continue_on=BOTH), "messages")
    assert_one_whole_message("messages", outcome, FIRST + REST)
    assert [citation.cited_text for citation in outcome.final.content[1].citations] == ["new"]


@pytest.mark.parametrize(
    "first",
    [
        chat_chunk({"role": "assistant", "content": FIRST[:9]}) + chat_chunk(FIRST[9:], "length") + DONE,
        chat_chunk({"role": "assistant", "content": FIRST}, "length") + DONE,
    ],
    ids=["last chunk", "only chunk"],
)
async def test_text_that_shares_a_chunk_with_its_finish_reason_is_kept(start_upstream, start_gateway, http, first):
    upstream = await start_upstream(reply(first), reply(chat_chunk(TAIL + REST, "stop", id="c2"), DONE), reply(first))
    gateway = await start_gateway(upstream=upstream.url, continue_on="length")
    assert_one_whole_message("chat", await ask(gateway, "chat"), FIRST + REST)
    assert await fetch(http, gateway, "chat", max_tokens=10) == first


@both_apis
@pytest.mark.parametrize("causes", ["interruption", BOTH])
async def test_a_healthy_answer_arrives_event_by_event(start_upstream, start_gateway, http, api, causes):
    """The upstream sends an event only once the client has the one before."""
    events = events_of(api, ("reasoning", "Hmm."), "Rain", " fell.", finish="stop")
    steps = [b"".join(events[:3]), *events[3:]]
    if (api, causes) == ("messages", BOTH):  # The end of a text block waits for the event that tells why.
        steps[-3:-1] = [steps[-3] + steps[-2]]
    gates = [asyncio.Event() for _ in steps]
    upstream = await start_upstream(reply(*(piece for pair in zip(steps, gates, strict=True) for piece in pair)))
    gateway = await start_gateway(upstream=upstream.url, continue_on=causes)
    path, body = request_for(api)
    async with asyncio.timeout(20), http.post(gateway.url + path, json=body) as response:
        for step, gate in zip(steps, gates, strict=True):
            assert await response.content.readexactly(len(step)) == step
            gate.set()
        assert await response.read() == b""
    assert (len(upstream.requests), await skipped(gateway)) == (1, None)


async def test_recordings_arrive_as_they_do_without_continuation(start_upstream, start_gateway, http):
    """Where a recording ends at its limit, the link is refused."""
    if not (directory := os.environ.get("RECORDINGS_DIR")):
        pytest.skip("RECORDINGS_DIR is not set")
    upstream = await start_upstream()
    gateways = [await start_gateway(upstream=upstream.url, continue_on=on, max_attempts=1) for on in ("", BOTH)]
    compared = 0
    for file in sorted(file for api in WIRES for file in Path(directory, api).glob("*.json")):
        recording = json.loads(file.read_text())
        sent, unchanged = recording["body"].encode(), []
        for gateway in gateways:
            upstream.requests.clear()
            first = reply(sent, status=recording["status"], content_type=recording["content_type"])
            upstream.scripts = [first, json_reply({"error": {"message": "No."}}, status=400)]
            async with http.post(gateway.url + recording["path"], json=recording["request"]) as response:
                unchanged.append(await response.read() == sent)
        assert unchanged[0] == unchanged[1], file.name
        compared += unchanged[0]
    assert compared > 0


async def test_a_client_that_leaves_during_a_link_closes_it(start_upstream, start_gateway, http):
    upstream = await start_upstream(says("chat", FIRST), reply(*events_of("chat", TAIL), then=HANG))
    gateway = await start_gateway(upstream=upstream.url, continue_on=BOTH)
    path, body = request_for("chat")
    async with http.post(gateway.url + path, json=body) as response:
        await eventually(lambda: len(upstream.requests) == 2)
        response.close()
    await eventually(lambda: upstream.open_connections == 0)
    assert (await gateway.log_lines())[0]["ended_by"] == "client"


@both_apis
@pytest.mark.parametrize("finish", [None, "length"])
async def test_a_link_that_turns_to_quoting_the_request_ends_there(start_upstream, start_gateway, api, finish):
    first = says(api, FIRST, finish=finish)
    quoting = says(api, TAIL, REST + "</", "tail> <tail>", TAIL, finish="stop")
    upstream = await start_upstream(first, quoting, says(api, REST, " 1 <", " 2 </ta", finish="stop"), first, quoting)
    cause = finish or "interruption"
    outcome = await ask(await start_gateway(upstream=upstream.url, continue_on=cause), api)
    assert_one_whole_message(api, outcome, FIRST + REST + " 1 < 2 </ta")
    outcome = await ask(await start_gateway(upstream=upstream.url, continue_on=cause, max_continuations=1), api)
    assert (outcome.text, "upstream_interrupted" in str(outcome.error)) == (FIRST + REST, True)


async def test_an_answer_about_such_tags_keeps_them(start_upstream, start_gateway):
    upstream = await start_upstream(says("chat", "<tail>" + FIRST), says("chat", TAIL, REST, "</tail>", finish="stop"))
    outcome = await ask(await start_gateway(upstream=upstream.url, continue_on=BOTH), "chat")
    assert_one_whole_message("chat", outcome, f"<tail>{FIRST}{REST}</tail>")


@both_apis
@pytest.mark.parametrize("finish", [None, "stop"])
async def test_the_cap_stops_a_link_that_reasons_on_after_its_seam(start_upstream, start_gateway, api, finish):
    link = reply(b"".join(events_of(api, TAIL + REST, *[("reasoning", "Hmm. " * 20)] * 11, finish=finish)), then=HANG)
    upstream = await start_upstream(says(api, FIRST, finish="length"), link)
    outcome = await ask(await start_gateway(upstream=upstream.url, continue_on=BOTH, max_response_bytes=1000), api)
    assert (outcome.text, "response_too_large" in str(outcome.error), len(upstream.requests)) == (FIRST + REST, True, 2)
