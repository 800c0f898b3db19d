"""No value is built whole just to be skipped: memory stays within a small multiple of the bytes."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.dialects.jsontext import JsonObject
from tests.support.apis import APIS
from tests.support.decoding import dialect_of, run_decoder
from tests.support.events import ending, opening, text, typed, whole
from tests.support.upstream import sse

SIZE = 6_000_000
QUESTIONS = ("streams", "has_side_effects", "is_pinned", "may_answer_empty", "reasoning_effort", "conversation_start")


def with_peak(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def many(entry):
    return b"[" + (entry + b",") * (SIZE // (len(entry) + 1)) + entry + b"]"


def test_a_prompt_with_an_emoji_and_half_of_one_is_copied_once():
    text = '{"model":"m","messages":[{"role":"user","content":"😀 NaN \\ud83d@"}]}'.encode().replace(
        b"@", b"a" * 2 * SIZE
    )
    body, peak = with_peak(lambda: JsonObject.parse(text))
    assert (body.text("model"), body.encode() == text) == ("m", True)
    assert peak < 1.5 * len(text)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("field", ["model", "stream", "tools", "messages", "input", "contents", "reasoning"])
def test_no_question_about_a_request_builds_a_huge_array(api, field):
    text = b'{"%s":%s}' % (field.encode(), many(b"{}"))

    def ask_all():
        body = JsonObject.parse(text)
        return [body.text("model"), body.get(field), *(getattr(dialect_of(api), name)(body) for name in QUESTIONS)]

    answers, peak = with_peak(ask_all)
    assert (answers[:2], peak < 1.5 * SIZE) == ([None, None], True)


def test_a_body_of_countless_fields_is_refused():
    with pytest.raises(ValueError, match="more than 4096 fields"):
        JsonObject.parse(json.dumps({f"field {n}": 0 for n in range(10_000)}).encode())


ODD_TEXT = st.lists(st.sampled_from(["NaN", "-Infinity", "\ud83d", "😀", "\\ud", '"', "\\"])).map("".join)


@given(st.lists(st.lists(ODD_TEXT | st.floats(), max_size=3), max_size=3), st.sampled_from([b"", b"\xef\xbb\xbf"]))
def test_values_that_strict_json_forbids_keep_their_bytes(values, start):
    text = json.dumps({f"k{n}": value for n, value in enumerate(values)}, separators=(",", ":")).encode()
    assert JsonObject.parse(start + text).encode() == text


@pytest.mark.parametrize("logprob", [b"-0.5", b"-Infinity"])
@pytest.mark.parametrize(
    ("api", "stream"), [("responses", False), ("responses", True), ("chat", False), ("chat", True), ("gemini", False)]
)
def test_log_probabilities_are_skipped(api, stream, logprob):
    document = whole(api, "Hi")
    holder = (
        document["output"][0]["content"] if api == "responses" else document.get("choices") or document["candidates"]
    )
    holder[0]["logprobs"] = "@"
    body = json.dumps(document).encode()
    if stream and api == "responses":
        body = b"".join([*opening(api), typed("response.completed", response=document)])
    elif stream:
        holder[0]["delta"] = holder[0].pop("message")
        body = b"".join([sse(document), *ending(api)])
    body = body.replace(b'"@"', many(b'{"token":"a","logprob":%s,"bytes":[97]}' % logprob))
    reads = [body[start : start + 2**16] for start in range(0, len(body), 2**16)]
    (events, decoder), peak = with_peak(lambda: run_decoder(dialect_of(api, stream=stream), reads, stream=stream))
    assert (decoder.complete, sum(event.size for event in events)) == (True, 2)
    assert peak < 3.6 * len(body)


@pytest.mark.parametrize("slash", [b"/", b"\\/"])
@pytest.mark.parametrize("api", APIS)
def test_a_huge_image_is_relayed_and_not_counted_nor_built(api, slash):
    words = "\N{ROCKET} ![](data:image/png;base64,%s) done"
    event = text(api, words % "IMAGE").replace(b"IMAGE", (b"AbC" * 20 + slash) * 300_000)
    events, decoder = run_decoder(dialect_of(api), [*opening(api), event, *ending(api)])
    assert decoder.complete and event in [each.raw for each in events]
    assert sum(each.size for each in events) == len((words % "").encode())
    assert sum(len(piece) for each in events for _, piece in each.pieces) < 10_000
