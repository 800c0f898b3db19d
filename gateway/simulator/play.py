"""Plays one behaviour on one connection. Each fault is described here once, for every dialect."""

import asyncio
import itertools
import re
import socket
import struct
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from gateway.dialects.jsontext import JsonObject, as_dict, as_dicts, as_int, as_text, dumps
from gateway.simulator import script
from gateway.simulator.behaviour import Behaviour
from gateway.simulator.script import Delta
from gateway.simulator.wire.base import INPUT_TOKENS, Document, Wire

_TAIL = re.compile(r"<tail>(.*)</tail>\Z", re.DOTALL)
_GENERATES = ("/completions", "/responses", "/messages", "rawpredict", "generatecontent")
_ENDLESS = ("runaway", "loop")
_ENDS_EARLY = ("stall", "keepalives", "cut", "reset", "error", *_ENDLESS)
_KEEPALIVE_SECONDS = 0.1
# A response that is not streamed has to end: this is twice the gateway's default cap.
_ENDLESS_DOCUMENT_BYTES = 2 * 2**20


@dataclass(slots=True)
class Exchange:
    """A request as it arrived, and what became of it."""

    target: str
    headers: Mapping[str, str]
    body: bytes
    behaviour: Behaviour
    fault: str | None
    is_open: bool = True
    # The response's body, if anyone is going to look at it.
    sent: bytearray | None = None


def json_response(document: Document, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=dumps(document), status=status, headers=headers, content_type="application/json")


class Play:
    def __init__(self, request: web.BaseRequest, body: JsonObject, exchange: Exchange, wire: Wire) -> None:
        self._request = request
        self._body = body
        self._exchange = exchange
        self._wire = wire
        self._behaviour, self._fault = exchange.behaviour, exchange.fault
        self._response = web.StreamResponse(headers={"x-request-id": f"sim{wire.number}"})

    async def run(self) -> web.StreamResponse:
        behaviour, path = self._behaviour, self._request.path.rstrip("/").lower()
        if self._fault in ("silent", "hangup"):
            return await self._break_off()
        if self._fault == "status":
            await asyncio.sleep(behaviour.delay)
            headers = {} if behaviour.retry_after is None else {"retry-after": f"{behaviour.retry_after:g}"}
            return self._refuse(behaviour.status, behaviour.code, headers)
        if behaviour.no_prefill and self._turns()[-1].get("role") == "assistant":
            return self._refuse(400, None, {})
        if not path.endswith(_GENERATES):
            lookup = self._lookup(path)
            return await self._send_document(lookup) if lookup else self._refuse(404, "not_found_error", {})
        deltas, finish = self._answer()
        if self._body.get("stream") or path.endswith(":streamgeneratecontent"):
            return await self._stream(deltas, finish)
        if self._fault in _ENDLESS:
            endless = script.endless(behaviour)
            deltas += tuple(itertools.islice(endless, _ENDLESS_DOCUMENT_BYTES // len(next(endless)[1]) + 1))
        parts = [(kind, "".join(text for _, text in run)) for kind, run in itertools.groupby(deltas, lambda d: d[0])]
        return await self._send_document(self._wire.document(parts, finish, len(deltas)), behaviour.pace * len(deltas))

    def _refuse(self, status: int, code: str | None, headers: Mapping[str, str]) -> web.Response:
        return json_response(self._wire.error_document(status, code), status, headers)

    def _turns(self) -> list[dict[str, Any]]:
        return as_dicts(self._body.get("messages")) or [{}]

    def _lookup(self, path: str) -> Document | None:
        if path.endswith("/embeddings"):
            inputs = self._body.get("input")
            count = len(inputs) if isinstance(inputs, list) else 1
            data = [{"object": "embedding", "index": n, "embedding": [0.6, 0.8]} for n in range(count)]
            usage = {"prompt_tokens": INPUT_TOKENS, "total_tokens": INPUT_TOKENS}
            return {"object": "list", "model": self._wire.model, "data": data, "usage": usage}
        counts = {"input_tokens": INPUT_TOKENS, "totalTokens": INPUT_TOKENS}
        return counts if path.endswith(("count_tokens", "input_tokens", ":counttokens")) else None

    def _answer(self) -> tuple[tuple[Delta, ...], str]:
        """A delta is a token."""
        deltas = script.whole_answer(self._behaviour)
        if b"</tail>" in self._exchange.body[-4096:]:
            *_, written, asked = (as_text(turn.get("content")) for turn in ({}, *self._turns()))
            if tail := _TAIL.search(asked):
                deltas = script.taken_up(deltas, written, tail[1])
        stated = [self._body.get(name) for name in ("max_tokens", "max_completion_tokens", "max_output_tokens")]
        stated.append(as_dict(self._body.get("generationConfig")).get("maxOutputTokens"))
        limit = min([self._behaviour.limit, *filter(None, map(as_int, stated))])
        if len(deltas) > limit:
            return deltas[: int(limit)], "length"
        return deltas, "tool" if self._behaviour.tool else "stop"

    async def _stream(self, deltas: tuple[Delta, ...], finish: str) -> web.StreamResponse:
        wire, behaviour, fault = self._wire, self._behaviour, self._fault
        self._gather_writes(not (behaviour.pace or behaviour.delay or fault))
        await self._start(wire.content_type)
        await self._write(wire.opening())
        await asyncio.sleep(behaviour.delay)
        await self._write_deltas(deltas[: behaviour.after])
        if fault in _ENDLESS:
            await self._write_deltas(script.endless(behaviour))
        elif fault == "pause":
            await asyncio.sleep(behaviour.pause)
        elif fault == "error":
            await self._write([wire.error_event(behaviour.status, behaviour.code)])
        elif fault == "malformed":
            await self._write([wire.frame(b"{not json}")])
        if fault in _ENDS_EARLY:
            return await self._break_off()
        await self._write_deltas(deltas[behaviour.after :])
        await self._write(wire.closing(finish, len(deltas))[: -1 if fault == "unterminated" else None])
        await self._response.write_eof()
        self._gather_writes(False)
        return self._response

    def _gather_writes(self, gathers: bool) -> None:
        """A burst arrives in full packets, as it does from a provider that is a network away."""
        if hasattr(socket, "TCP_CORK") and (transport := self._request.transport) and not transport.is_closing():
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, gathers)

    async def _send_document(self, document: Document, seconds: float = 0) -> web.StreamResponse:
        behaviour, fault = self._behaviour, self._fault
        if seconds := seconds + behaviour.delay + (behaviour.pause if fault == "pause" else 0):
            await asyncio.sleep(seconds)
        if fault == "error":
            document = self._wire.error_document(behaviour.status, behaviour.code)
        body = dumps(document)
        if fault not in ("stall", "keepalives", "cut", "reset", "malformed"):
            self._note(body)
            return web.Response(body=body, headers=self._response.headers, content_type="application/json")
        await self._start("application/json")
        await self._write([body[: len(body) // 2] if behaviour.after and fault != "keepalives" else b"\n\n"])
        return await self._break_off(keepalive=b"\n")

    async def _break_off(self, keepalive: bytes | None = None) -> web.StreamResponse:
        if self._fault in ("stall", "silent"):
            await asyncio.Event().wait()
        while self._fault == "keepalives":
            await self._write([keepalive or self._wire.keepalive])
            await asyncio.sleep(self._behaviour.pace or _KEEPALIVE_SECONDS)
        if self._fault in ("reset", "hangup"):
            await asyncio.sleep(0.01)  # A reset discards what has not been sent yet.
            if (transport := self._request.transport) and not transport.is_closing():
                linger = struct.pack("ii", 1, 0)
                transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                transport.abort()
        return self._response

    async def _start(self, content_type: str) -> None:
        self._response.content_type = content_type
        await self._response.prepare(self._request)

    async def _write_deltas(self, deltas: Iterable[Delta]) -> None:
        loop, pace = asyncio.get_running_loop(), self._behaviour.pace
        due = loop.time()
        for count, (kind, text) in enumerate(deltas, 1):
            if self._behaviour.clock and kind == "text":
                text = f" {time.monotonic():.6f}"
            await self._write(self._wire.delta(kind, text))
            due += pace
            if pace or count % 256 == 0:
                await asyncio.sleep(due - loop.time())

    async def _write(self, events: list[bytes]) -> None:
        for event in filter(None, events):
            self._note(event)
            await self._response.write(event)

    def _note(self, data: bytes) -> None:
        if self._exchange.sent is not None:
            self._exchange.sent += data
