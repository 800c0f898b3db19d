"""Answers continued as the assistant's own open turn, as the official SDKs' accumulators see them."""

import math

import pytest

from tests.sockets.test_continuation import CALL, FIRST, REST, ask, assert_one_whole_message, both_apis, fetch, says
from tests.support.upstream import json_reply

PREFILL = {"continue_on": "interruption,length", "continue_with": "prefill"}
OPEN_TURN = {"role": "assistant", "content": FIRST}
MARKS = {"continue_final_message": True, "add_generation_prompt": False}


def marks_in(received):
    return {name: value for name, value in received.json.items() if name in MARKS}


@both_apis
@pytest.mark.parametrize("finish", [None, "length"])
@pytest.mark.parametrize("echo", [(), (FIRST,), FIRST], ids=["no echo", "echo", "replay"])
@pytest.mark.parametrize("gap", ["", " "])
async def test_the_answer_arrives_once_and_whole(start_upstream, start_gateway, api, finish, echo, gap):
    upstream = await start_upstream(says(api, FIRST + gap, finish=finish), says(api, *echo, REST, finish="stop"))
    assert_one_whole_message(api, await ask(await start_gateway(upstream=upstream.url, **PREFILL), api), FIRST + REST)
    _, link = upstream.requests
    assert link.json["messages"][1:] == [OPEN_TURN]
    assert marks_in(link) == (MARKS if api == "chat" else {})


@both_apis
@pytest.mark.parametrize("deltas", [["y"], [CALL]], ids=["a letter", "a call"])
async def test_a_link_may_have_very_little_to_add(start_upstream, start_gateway, api, deltas):
    upstream = await start_upstream(says(api, FIRST), says(api, *deltas, finish="tool" if CALL in deltas else "stop"))
    outcome = await ask(await start_gateway(upstream=upstream.url, **PREFILL), api)
    assert_one_whole_message(api, outcome, FIRST + "y" * (CALL not in deltas))


@both_apis
@pytest.mark.parametrize("finish", [None, "length"])
@pytest.mark.parametrize(
    "deltas",
    [None, [], [FIRST], ["Rain fell", " on the quay."], ["Sure", "!", " Rain"], [("reasoning", "Hm."), "# Rain\n"]],
    ids=["refuses", "is silent", "only echoes", "strays", "rewords", "thinks anew"],
)
async def test_a_server_that_does_not_go_on_leaves_the_original_ending(
    start_upstream, start_gateway, http, api, finish, deltas
):
    refusal = json_reply({"error": {"message": "Extra inputs are not permitted"}}, status=422)
    first = says(api, FIRST, finish=finish)
    upstream = await start_upstream(first, first, refusal if deltas is None else says(api, *deltas, finish="stop"))
    alone = await fetch(http, await start_gateway(upstream=upstream.url), api)
    continued = await fetch(http, await start_gateway(upstream=upstream.url, **PREFILL), api)
    assert len(upstream.requests) >= 3
    assert continued.partition(b"gw_")[0] == alone.partition(b"gw_")[0]


@both_apis
async def test_after_a_link_that_may_have_started_over_the_next_is_by_prompt(start_upstream, start_gateway, api):
    restart, obeys = says(api, "# A wet day", finish="stop"), says(api, FIRST + REST, finish="stop")
    upstream = await start_upstream(says(api, FIRST), restart, obeys)
    assert_one_whole_message(api, await ask(await start_gateway(upstream=upstream.url, **PREFILL), api), FIRST + REST)
    assert [link.json["messages"][-1]["role"] for link in upstream.requests[1:]] == ["assistant", "user"]


@pytest.mark.parametrize("asked", ["Go", "half a pair \ud83d", math.nan], ids=["plain", "lone surrogate", "NaN"])
async def test_a_turn_that_the_client_left_open_is_continued_by_prompt(start_upstream, start_gateway, http, asked):
    upstream = await start_upstream(says("chat", FIRST), says("chat", FIRST + REST, finish="stop"))
    messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": "Story:"}]
    answer = await fetch(http, await start_gateway(upstream=upstream.url, **PREFILL), "chat", messages=messages)
    assert REST.encode() in answer
    assert (upstream.requests[1].json["messages"][-1]["role"], marks_in(upstream.requests[1])) == ("user", {})


@pytest.mark.parametrize("spare_is_up", [True, False])
async def test_each_route_is_asked_in_its_own_way(start_upstream, start_gateway, spare_is_up):
    local = await start_upstream(says("chat", FIRST), says("chat", REST, finish="stop"))
    spare = await start_upstream(
        says("chat", FIRST + REST, finish="stop") if spare_is_up else json_reply({}, status=503)
    )
    routes = {"routes__spare__upstream": spare.url, "routes__spare__api_key": "none"}
    gateway = await start_gateway(
        upstream=local.url, fallbacks="spare", routes__spare__continue_with="prompt", **routes, **PREFILL
    )
    assert_one_whole_message("chat", await ask(gateway, "chat"), FIRST + REST)
    assert (spare.requests[0].json["messages"][-1]["role"], marks_in(spare.requests[0])) == ("user", {})
    assert [link.json["messages"][-1] for link in local.requests[1:]] == ([] if spare_is_up else [OPEN_TURN])
