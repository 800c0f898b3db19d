"""The simulator's socket: reads what each request asks for, and decides whether its fault strikes."""

import asyncio
import contextlib
import math
import random
import re
import socket
import ssl
from collections import Counter, deque
from collections.abc import AsyncIterator

from aiohttp import web

from gateway.config.paths import model_in
from gateway.dialects.jsontext import NOT_JSON, JsonObject, as_dicts, as_text, dumps
from gateway.simulator.behaviour import FAULTS, Behaviour, parse_behaviour
from gateway.simulator.play import Exchange, Play, json_response
from gateway.simulator.wire.base import Wire
from gateway.simulator.wire.chat import ChatWire, CompletionsWire
from gateway.simulator.wire.gemini import GeminiWire
from gateway.simulator.wire.messages import MessagesWire
from gateway.simulator.wire.responses import ResponsesWire

_BEHAVIOUR_IN_PATH = re.compile(r"/sim/([^/]+)")
_MAX_REMEMBERED = 10_000


class Simulator:
    def __init__(self, *, history: int = 0) -> None:
        self.url = ""
        # The latest exchanges, for tests. With no history, nothing is kept.
        self.exchanges: deque[Exchange] = deque(maxlen=history)
        self.request_count = self.open_count = 0
        self._chance = random.Random(0)
        self._failures: Counter[int] = Counter()
        self._first_seen: dict[Behaviour, float] = {}
        self._second: tuple[int, Counter[Behaviour]] = (0, Counter())

    @contextlib.asynccontextmanager
    async def serving(self, listener: socket.socket, tls: ssl.SSLContext | None = None) -> AsyncIterator["Simulator"]:
        server = web.Server(self._handle, access_log=None, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=0.05)
        await runner.setup()
        site = web.SockSite(runner, listener, ssl_context=tls, backlog=4096)
        await site.start()
        self.url = site.name
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        content = await request.content.read()
        if request.method == "GET" and request.path.endswith("/models"):
            models = [
                {"id": name, "object": "model", "created": 0, "owned_by": "simulator"} for name in ("healthy", *FAULTS)
            ]
            return json_response({"object": "list", "data": models})
        try:
            body = JsonObject.parse(content)
            model = model_in(request.path) or as_text(body.get("model"))
            in_path = _BEHAVIOUR_IN_PATH.match(request.path)
            behaviour = parse_behaviour(in_path[1] if in_path else request.headers.get("x-simulate", model))
        except NOT_JSON as error:
            return json_response(
                {"error": {"message": f"The simulator cannot read this request: {error}", "code": 400}}, 400
            )
        exchange = Exchange(request.raw_path, request.headers, content, behaviour, self._fault(behaviour, body))
        self.exchanges.append(exchange)
        self.request_count += 1
        self.open_count += 1
        exchange.sent = bytearray() if self.exchanges else None
        wire = _wire_for(request, model)
        try:
            if self._is_over_rate(behaviour):
                return json_response(wire.error_document(429, None), 429, {"retry-after": "1"})
            return await Play(request, body, exchange, wire).run()
        except ConnectionError:
            return web.Response()  # The client has gone, which is what many faults are there to cause.
        finally:
            exchange.is_open = False
            self.open_count -= 1

    def _fault(self, behaviour: Behaviour, body: JsonObject) -> str | None:
        if behaviour.fault is None or self._chance.random() >= behaviour.rate:
            return None
        if len(self._failures) + len(self._first_seen) > _MAX_REMEMBERED:
            self._failures.clear()
            self._first_seen.clear()
        if behaviour.outage != math.inf:
            now = asyncio.get_running_loop().time()
            if now - self._first_seen.setdefault(behaviour, now) >= behaviour.outage:
                return None
        if behaviour.times is not None:
            # A continuation link adds turns to its request, so only the first one tells requests apart.
            prompt = as_dicts(body.get("messages"))[:1] or [body.get(name) for name in ("prompt", "input", "contents")]
            key = hash((behaviour, dumps(prompt)))
            self._failures[key] += 1
            if self._failures[key] > behaviour.times:
                del self._failures[key]  # Whoever asks again sees the same again.
                return None
        return behaviour.fault

    def _is_over_rate(self, behaviour: Behaviour) -> bool:
        if behaviour.rps == math.inf:
            return False
        if (second := int(asyncio.get_running_loop().time())) != self._second[0]:
            self._second = (second, Counter())
        self._second[1][behaviour] += 1
        return self._second[1][behaviour] > behaviour.rps


def _wire_for(request: web.BaseRequest, model: str) -> Wire:
    path = request.path.rstrip("/").lower()
    if path.endswith("generatecontent"):
        return GeminiWire(model, as_array=request.query.get("alt") != "sse")
    if path.endswith(("/messages", "rawpredict", "/count_tokens")):
        return MessagesWire(model)
    if path.endswith("/responses"):
        return ResponsesWire(model)
    is_legacy = path.endswith("/completions") and not path.endswith("/chat/completions")
    return CompletionsWire(model) if is_legacy else ChatWire(model)
