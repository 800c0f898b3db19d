"""The narrow shapes are only a quicker way to the same events."""

import json
import random

import pytest

from gateway.dialects import chat
from gateway.dialects.chat import ChatReader

PIECES = ["{", '"a":', '"b', "\\", '"', "}", "é", "\ud83d", "[", "", "x" * 2000]


def delta(chance, place):
    text = chance.choice(PIECES)
    if place != "tool_calls":
        return {place: text}
    call = {"index": chance.choice([0] * 8 + [1, None]), "function": {"arguments": text}}
    oddities = [{"id": "c1"}, {"id": None}, {"type": "function"}, {"custom": {"input": "x"}}]
    oddities += [{"function": {"name": name, "arguments": text}} for name in ("f", "")]
    oddities += [{"function": None, "custom": {"input": text}}]
    return {place: [call | (chance.choice(oddities) if chance.random() < 0.15 else {})] * chance.choice([1] * 19 + [2])}


def stream(seed):
    chance, place = random.Random(seed), "tool_calls"
    for _ in range(60):
        if chance.random() < 0.1:
            place = chance.choice(["content", "reasoning", "reasoning_content", "refusal", "tool_calls", "text"])
        choice = {"index": chance.choice([0] * 19 + [1])}
        choice |= delta(chance, place) if place == "text" else {"delta": delta(chance, place)}
        if chance.random() < 0.1:
            oddity = chance.choice([{"content": None}, {"content": "x"}, {"role": "assistant"}, {"new": "x"}])
            choice["delta"] = oddity | choice.get("delta", {})
        if chance.random() < 0.03:
            choice["finish_reason"] = chance.choice(["stop", "length", "tool_calls", ""])
        usage = {"usage": {"completion_tokens": 1}} if chance.random() < 0.03 else {}
        yield json.dumps({"choices": [choice] * chance.choice([1] * 29 + [2]), **usage}).encode()


def transcript(seed):
    reader = ChatReader()
    for payload in stream(seed):
        event = reader.read(payload, b"", payload)
        facts = (event.kind, event.size, list(event.pieces), event.finish_reason, event.failure)
        yield *facts, reader.has_torn_call, reader.finished, reader.may_end_here


@pytest.mark.parametrize("first_seed", range(0, 300, 100))
def test_a_stream_reads_the_same_without_them(monkeypatch, first_seed):
    seeds = range(first_seed, first_seed + 100)
    quickly = [list(transcript(seed)) for seed in seeds]
    monkeypatch.setattr(chat, "shape_like", lambda _: None)
    assert quickly == [list(transcript(seed)) for seed in seeds]


@pytest.mark.parametrize(
    "choice",
    [
        {"text": "a"},
        {"delta": {"content": "a"}},
        {"delta": {"reasoning_content": "a", "content": None}},
        {"delta": {"tool_calls": [{"index": 0, "function": {"arguments": "a"}}]}},
    ],
)
def test_the_commonest_chunks_are_read_by_them(choice):
    reader, payload = ChatReader(), json.dumps({"choices": [choice]}).encode()
    first = reader.read(payload, b"", payload)
    reader.interpret = None
    second = reader.read(payload, b"", payload)
    assert (second.kind, list(second.pieces)) == (first.kind, list(first.pieces))
