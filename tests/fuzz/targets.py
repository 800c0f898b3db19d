"""Each target takes arbitrary bytes and asserts what must hold for all of them."""

import json
import re

from gateway.dialects.detect import detect
from gateway.dialects.framing import ArrayFramer, LineFramer, SseFramer
from gateway.dialects.jsontext import dumps
from gateway.guards.byte_cap import ByteCap
from gateway.model.call import Call
from gateway.model.codes import Refusal, own_failure
from gateway.model.limits import Limits
from gateway.server.body import parse
from gateway.simulator.behaviour import parse_behaviour
from gateway.simulator.script import whole_answer
from gateway.simulator.wire.chat import ChatWire, CompletionsWire
from gateway.simulator.wire.gemini import GeminiWire
from gateway.simulator.wire.interactions import InteractionsWire
from gateway.simulator.wire.messages import MessagesWire
from gateway.simulator.wire.ollama import OllamaChatWire, OllamaGenerateWire
from gateway.simulator.wire.responses import ResponsesWire
from gateway.upstream.outgoing import build_request
from tests.fuzz.response_head import SEEDS, response_head
from tests.support.decoding import run_decoder
from tests.support.gateway import config_of

CEILING = 2000
WIRES = {
    "/v1/chat/completions": ChatWire,
    "/v1/completions": CompletionsWire,
    "/v1/responses": ResponsesWire,
    "/v1/messages": MessagesWire,
    "/v1beta/models/m:streamgeneratecontent": GeminiWire,
    "/v1beta/interactions": InteractionsWire,
    "/api/chat": OllamaChatWire,
    "/api/generate": OllamaGenerateWire,
}
DIALECTS = [(path, detect("POST", path, "alt=sse", {})) for path in WIRES]
ROUTE = config_of(upstream="http://127.0.0.1", max_output_tokens=CEILING, max_repeat_bytes=64).routes.default


def _in_reads(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def _without_line_ends(data):
    """A missing blank line is put back after a closing brace."""
    return re.sub(rb"(?<=\})\r?\n+", b"", data)


def framer(data):
    """No byte is lost, and read boundaries change no frame."""
    size, body = data[0] % 7 + 1 if data else 1, data[1:]
    for kind in (SseFramer, ArrayFramer, LineFramer):
        whole, split = kind(), kind()
        frames = whole.feed(body)
        assert _without_line_ends(b"".join(raw for raw, _, _ in frames) + whole.pending) == _without_line_ends(body)
        assert [frame for read in _in_reads(body, size) for frame in split.feed(read)] == frames
        assert all(whole.fields(raw) == (name, payload) for raw, name, payload in frames)


def readers(data):
    """Nothing raises, read boundaries change nothing, and any position has a heartbeat and an error ending."""
    size, number = divmod(data[0] if data else 0, len(DIALECTS))
    (_, dialect), size, body = DIALECTS[number], size + 1, data[1:]
    streams = size % 4 > 0
    events, decoder = run_decoder(dialect, [body] if body else [], stream=streams)
    split_events, split_decoder = run_decoder(dialect, _in_reads(body, size), stream=streams)
    assert not (decoder.complete and decoder.failure)
    assert decoder.is_empty == split_decoder.is_empty
    assert [(e.raw, e.kind, e.size) for e in events] == [(e.raw, e.kind, e.size) for e in split_events]
    assert (decoder.complete, bool(decoder.failure)) == (split_decoder.complete, bool(split_decoder.failure))
    assert decoder.tokens() == split_decoder.tokens()
    assert all(event.size >= 0 for event in events)
    ByteCap(Limits.on(ROUTE, taken=ROUTE)).admit(events)
    failure = decoder.failure or own_failure("idle_timeout", "silence")
    assert 400 <= failure.status <= 599
    dumps(dialect.error_document(failure))
    position = events[-1].position if events else None
    assert dialect.heartbeat(position) and dialect.error_ending(failure, position)


def _lenient_loads(text):
    return json.loads(text, parse_int=float, parse_constant=str)


def rewriter(data):
    """A body is refused, or goes out as JSON with a limit under the ceiling and all else unchanged."""
    (path, dialect), content = DIALECTS[data[0] % len(DIALECTS) if data else 0], data[1:]
    try:
        body = parse(content)
        call = Call(
            method="POST",
            path=path,
            query="",
            headers=[],
            dialect=dialect,
            route=ROUTE,
            addressed=ROUTE,
            model=None,
            streams=False,
            content=content,
            body=body,
        )
        for question in (
            dialect.streams,
            dialect.reasoning_effort,
            dialect.conversation_start,
            dialect.may_answer_empty,
            dialect.has_side_effects,
            dialect.is_pinned,
        ):
            question(body)
        request, _ = build_request(call, ROUTE, Limits.on(ROUTE, taken=ROUTE), form=None, extra_headers=())
        before, after = _lenient_loads(content.decode("utf-8-sig")), _lenient_loads(b"".join(request.body).decode())
    except (Refusal, RecursionError):
        return
    fields = dialect.token_fields
    touched = {name.casefold() for name in (*fields.names, *fields.overrides, *fields.within)} | fields.folded_others
    assert {k: v for k, v in before.items() if k.casefold() not in touched} == {
        k: v for k, v in after.items() if k.casefold() not in touched
    }
    for holder in [after[name] for name in fields.within if name in after] or [after]:
        limits = [float(holder[name]) for name in fields.names if holder.get(name) is not None]
        assert all(0 <= limit <= CEILING for limit in limits)
        assert limits


def seeds(target):
    """Healthy inputs to mutate, each behind the byte that picks its dialect."""
    if target is response_head:
        yield from SEEDS
        return
    for number, make_wire in enumerate(WIRES.values()):
        if target is rewriter:
            limits = '"max_tokens":5000,"max_completion_tokens":null,"n_predict":-1,"max_output_tokens":1e9'
            gemini = '"generationConfig":{"maxOutputTokens":9000,"thinkingConfig":{"thinkingBudget":8000}}'
            others = '"thinking":{"budget_tokens":4000},"tools":[{"type":"mcp"}],"input":[{"id":"a"}],"stream":true'
            others += ',"options":{"num_predict":-1},"generation_config":{"max_output_tokens":9000}'
            for odd in ('"x":"é"', r'"x":[NaN,"\ud83d"]'):
                yield bytes([number]) + f'{{"model":"m",{limits},{gemini},{others},{odd}}}'.encode()
            continue
        deltas = whole_answer(parse_behaviour("words=1,reasoning=1,tool=1,image=8"))
        wires = [make_wire("m"), *([GeminiWire("m", as_array=True)] if make_wire is GeminiWire else [])]
        for wire in wires:
            events = [*wire.opening(), *(e for delta in deltas for e in wire.delta(*delta)), *wire.closing("tool", 3)]
            whole = [dumps(wire.document(list(deltas[:3]), "stop", 3)), wire.keepalive + wire.error_event(429, None)]
            unparted, torn = b"".join(events).replace(b"\n\n", b"\n"), b"".join(events).replace(b'}"', b'"')
            for body in (b"".join(events), unparted, torn, *events, *whole, whole[0] + b"data: [DONE]"):
                yield bytes([number]) + body


TARGETS = {target.__name__: target for target in (framer, readers, rewriter, response_head)}
