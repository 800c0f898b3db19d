"""Plays one behaviour on one connection. Each fault is described here once, for every dialect."""

import asyncio
import itertools
import math
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Scope, Send

from gateway.dialects.jsontext import JsonObject, as_dict, as_dicts, as_int, as_text, dumps
from gateway.simulator import listener, script
from gateway.simulator.behaviour import Behaviour
from gateway.simulator.script import Delta
from gateway.simulator.wire.base import INPUT_TOKENS, Document, Wire, values_at

# Ends the query of the place to which a redirect points. No fault strikes there.
REDIRECTED = "redirected=1"
_JSON = "application/json"
_CRASH = b'{"code":500,"message":"engine crashed"}'
# Faults that send the same in every dialect: the status, the content type and the body.
_FIXED_REPLIES = {
    "loading": (503, _JSON, b'{"error":{"message":"Loading model","type":"unavailable_error","code":503}}'),
    "webpage": (200, "text/html", b"<!doctype html>\n<title>Sign in</title>\n<h1>Welcome back</h1>\n"),
    "foreign": (200, _JSON, b'{"detail":"Not authenticated"}'),
}
_TAIL = re.compile(r"<tail>(.*)</tail>\Z", re.DOTALL)
_ENDLESS = ("runaway", "loop")
_BREAKS_OFF = ("stall", "keepalives", "cut", "reset")
_KEEPALIVE_SECONDS = 0.1
# A response that is not streamed has to end: this is twice the gateway's default cap.
_ENDLESS_DOCUMENT_BYTES = 2 * 2**20
_DELTAS_PER_LOOP_TURN = 256


@dataclass(slots=True)
class Exchange:
    """A request as it arrived, and what became of it."""

    target: str
    headers: Headers
    body: bytes
    behaviour: Behaviour
    fault: str | None
    # The response's body, if anyone is going to look at it.
    sent: bytearray | None = None


class Play:
    def __init__(self, scope: Scope, send: Send, body: JsonObject, exchange: Exchange, wire: Wire) -> None:
        self.headers = {"x-request-id": f"sim{wire.number}"}
        self._path, self._transport = scope["path"].rstrip("/").lower(), scope["transport"]
        self._send = send
        self._body = body
        self._exchange = exchange
        self._wire = wire
        self._behaviour, self._fault = exchange.behaviour, exchange.fault

    async def run(self) -> None:
        behaviour, fault, wire = self._behaviour, self._fault, self._wire
        if fault in ("silent", "hangup"):
            return await self._break_off()
        if fault in _FIXED_REPLIES:
            return await self._reply(*_FIXED_REPLIES[fault])
        if fault == "redirect":
            target = self._exchange.target
            self.headers["location"] = f"{behaviour.redirect}{target}{'&' if '?' in target else '?'}{REDIRECTED}"
            return await self._reply(307, "text/plain", b"")
        if fault == "status":
            await asyncio.sleep(behaviour.delay)
            if behaviour.retry_after is not None:
                self.headers["retry-after"] = f"{behaviour.retry_after:g}"
            return await self.refuse(behaviour.status, behaviour.code)
        if behaviour.no_prefill and self._turns()[-1].get("role") == "assistant":
            return await self.refuse(400)
        if not self._path.endswith(wire.path_endings):
            lookup = self._lookup()
            return await (self._send_document(lookup) if lookup else self.refuse(404, "not_found_error"))
        deltas, finish = self._answer()
        if wire.is_streamed(self._path, self._body) != (fault == "mismatch"):
            return await self._stream(deltas, finish)
        if fault in _ENDLESS:
            endless = script.endless(behaviour)
            deltas += tuple(itertools.islice(endless, _ENDLESS_DOCUMENT_BYTES // len(next(endless)[1]) + 1))
        parts = [(kind, "".join(text for _, text in run)) for kind, run in itertools.groupby(deltas, lambda d: d[0])]
        return await self._send_document(wire.document(parts, finish, len(deltas)), behaviour.pace * len(deltas))

    async def refuse(self, status: int, code: str | None = None) -> None:
        await self._reply(status, _JSON, dumps(self._wire.error_document(status, code)))

    def _turns(self) -> list[dict[str, Any]]:
        return as_dicts(self._body.get("messages")) or [{}]

    def _lookup(self) -> Document | None:
        if self._path.endswith("/embeddings"):
            inputs = self._body.get("input")
            count = len(inputs) if isinstance(inputs, list) else 1
            data = [{"object": "embedding", "index": n, "embedding": [0.6, 0.8]} for n in range(count)]
            usage = {"prompt_tokens": INPUT_TOKENS, "total_tokens": INPUT_TOKENS}
            return {"object": "list", "model": self._wire.model, "data": data, "usage": usage}
        counts = {"input_tokens": INPUT_TOKENS, "totalTokens": INPUT_TOKENS}
        return counts if self._path.endswith(("count_tokens", "input_tokens", ":counttokens")) else None

    def _answer(self) -> tuple[tuple[Delta, ...], str]:
        """A delta is a token."""
        behaviour, deltas = self._behaviour, script.whole_answer(self._behaviour)
        formats = values_at(self._body, self._wire.format_places)
        if behaviour.json or any(isinstance(asked, dict) or "json" in str(asked) for asked in formats):
            deltas = script.as_json(deltas, as_dict(next(iter(formats), None)))
        if b"</tail>" in self._exchange.body[-4096:]:
            *_, written, asked = (as_text(turn.get("content")) for turn in ({}, *self._turns()))
            if tail := _TAIL.search(asked):
                deltas = script.taken_up(deltas, written, tail[1])
        if self._fault in ("empty", "done_only"):
            return (), "stop"
        if self._fault == "abort":
            return deltas[: self._deltas_before_fault(deltas)], "abort"
        limit = min([behaviour.limit, *filter(None, map(as_int, values_at(self._body, self._wire.limit_places)))])
        if len(deltas) > limit:
            return deltas[: int(limit)], "length"
        return deltas[:-1] if self._fault == "torn" else deltas, "tool" if behaviour.tool else "stop"

    def _deltas_before_fault(self, deltas: tuple[Delta, ...]) -> int:
        during = self._behaviour.during
        start = next((index for index, (kind, _) in enumerate(deltas) if during in (None, kind)), 0)
        return start + self._behaviour.after

    async def _stream(self, deltas: tuple[Delta, ...], finish: str) -> None:
        wire, behaviour, fault = self._wire, self._behaviour, self._fault
        listener.gather_writes(self._transport, not (behaviour.pace or behaviour.delay or fault))
        await self._start(200, wire.content_type)
        if fault == "done_only":
            return await self._write([wire.keepalive, wire.closing(finish, 0)[-1]], then_ends=True)
        if fault == "busy":
            await self._keep_alive(wire.keepalive, behaviour.busy)
        await self._write(wire.opening())
        await asyncio.sleep(behaviour.delay)
        before = self._deltas_before_fault(deltas)
        await self._write_deltas(deltas[:before])
        if fault in _BREAKS_OFF:
            return await self._break_off(wire.keepalive)
        if fault == "error":
            return await self._write([wire.error_event(behaviour.status, behaviour.code)], then_ends=True)
        if fault == "crash":
            return await self._write([wire.frame(_CRASH), wire.closing("abort", before)[-1]], then_ends=True)
        if fault in _ENDLESS:
            await self._write_deltas(script.endless(behaviour))
        elif fault == "pause":
            await asyncio.sleep(behaviour.pause)
        elif fault == "malformed":
            await self._write([wire.frame(b"{not json}")])
        await self._write_deltas(deltas[before:])
        await self._write(wire.closing(finish, len(deltas))[: -1 if fault == "unterminated" else None], then_ends=True)
        return listener.gather_writes(self._transport, False)

    async def _send_document(self, document: Document, seconds: float = 0) -> None:
        behaviour, fault = self._behaviour, self._fault
        if seconds := seconds + behaviour.delay + (behaviour.pause if fault == "pause" else 0):
            await asyncio.sleep(seconds)
        if fault == "error":
            document = self._wire.error_document(behaviour.status, behaviour.code)
        body = _CRASH if fault == "crash" else dumps(document)
        if fault not in (*_BREAKS_OFF, "malformed", "busy", "done_only"):
            return await self._reply(200, _JSON, body)
        await self._start(200, _JSON)
        if fault == "busy":
            await self._keep_alive(b"\n", behaviour.busy)
            return await self._write([body], then_ends=True)
        is_begun = behaviour.after and fault not in ("keepalives", "done_only")
        await self._write([body[: len(body) // 2] if is_begun else b"\n\n"])
        return await self._break_off(b"\n")

    async def _break_off(self, keepalive: bytes = b"") -> None:
        if self._fault == "keepalives":
            await self._keep_alive(keepalive, math.inf)
        if self._fault in ("reset", "hangup"):
            await asyncio.sleep(0.01)  # A reset discards what has not been sent yet.
            listener.reset(self._transport)
        if self._fault in ("stall", "silent", "reset", "hangup"):
            await asyncio.Event().wait()  # The end of the connection cancels this.
        await self._write([], then_ends=True)

    async def _keep_alive(self, keepalive: bytes, seconds: float) -> None:
        loop, interval = asyncio.get_running_loop(), self._behaviour.beat or self._behaviour.pace or _KEEPALIVE_SECONDS
        end = loop.time() + seconds
        while (left := end - loop.time()) > 0:
            await self._write([keepalive])
            await asyncio.sleep(min(interval, left))

    async def _write_deltas(self, deltas: Iterable[Delta]) -> None:
        loop, pace = asyncio.get_running_loop(), self._behaviour.pace
        due = loop.time()
        for count, (kind, text) in enumerate(deltas, 1):
            if self._behaviour.clock and kind == "text":
                text = f" {time.monotonic():.6f}"
            await self._write(self._wire.delta(kind, text))
            due += pace
            if pace or count % _DELTAS_PER_LOOP_TURN == 0:
                await asyncio.sleep(due - loop.time())

    async def _reply(self, status: int, content_type: str, body: bytes) -> None:
        if status in (204, 304):  # These can have no body.
            body = b""
        self.headers["content-length"] = str(len(body))
        listener.gather_writes(self._transport, True)
        await self._start(status, content_type)
        await self._write([body], then_ends=True)
        listener.gather_writes(self._transport, False)

    async def _start(self, status: int, content_type: str) -> None:
        headers = {**self.headers, "content-type": content_type}
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def _write(self, events: list[bytes], *, then_ends: bool = False) -> None:
        for event in filter(None, events):
            if self._exchange.sent is not None:
                self._exchange.sent += event
            await self._send({"type": "http.response.body", "body": event, "more_body": True})
        if then_ends:
            await self._send({"type": "http.response.body"})
