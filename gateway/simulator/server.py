"""Reads what each request asks for, and decides whether it is admitted and whether its fault strikes."""

import asyncio
import contextlib
import functools
import itertools
import math
import random
import re
import socket
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator

from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from gateway.config.addresses import Address
from gateway.dialects.jsontext import NOT_JSON, JsonObject, as_dicts, as_text, dumps
from gateway.dialects.paths import model_in
from gateway.simulator.behaviour import FAULTS, Behaviour, parse_behaviour
from gateway.simulator.listener import listening
from gateway.simulator.play import REDIRECTED, Exchange, Play
from gateway.simulator.rate_limits import Limiter, RateLimit
from gateway.simulator.wire import WIRES
from gateway.simulator.wire.base import Document

_BEHAVIOUR_IN_PATH = re.compile(r"/sim/([^/]+)")
_CREDENTIALS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
_MAX_REMEMBERED = 10_000
_BYTES_PER_TOKEN = 4


class Simulator:
    def __init__(self, *, history: int = 0) -> None:
        self.url = ""
        # The latest exchanges, for tests. With no history, nothing is kept.
        self.exchanges: deque[Exchange] = deque(maxlen=history)
        self.request_count = self.open_count = 0
        self._chance = random.Random(0)
        # Each of these is made when it is first asked for. Prompts and credentials are known only by their hash.
        remembered = functools.lru_cache(_MAX_REMEMBERED)
        self._first_seen = remembered(lambda behaviour: _now())
        self._tries = remembered(lambda prompt: itertools.count())
        self._limiter = remembered(lambda limit, credentials: Limiter(limit, _now()))

    @contextlib.asynccontextmanager
    async def serving(self, listener: socket.socket, tls: ssl.SSLContext | None = None) -> AsyncIterator["Simulator"]:
        app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
        for path in ("/models", "/{base:path}/models"):
            app.get(path)(_models)
        app.mount("", self._handle)
        self.url = f"{'https' if tls else 'http'}://{Address(*listener.getsockname()[:2])}"
        async with listening(app, listener, tls):
            yield self

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"]
        try:
            content = await request.body()
            body = JsonObject.parse(content)
            model = model_in(path) or as_text(body.get("model"))
            in_path = _BEHAVIOUR_IN_PATH.match(path)
            behaviour = parse_behaviour(in_path[1] if in_path else request.headers.get("x-simulate", model))
        except ClientDisconnect:
            return
        except NOT_JSON as error:
            refusal = {"message": f"The simulator cannot read this request: {error}", "code": 400}
            await Response(dumps({"error": refusal}), 400, media_type="application/json")(scope, receive, send)
            return
        target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"]))).decode("latin-1")
        fault = None if target.endswith(REDIRECTED) else self._fault(behaviour, body)
        self.exchanges.append(exchange := Exchange(target, request.headers, content, behaviour, fault))
        exchange.sent = bytearray() if self.exchanges else None
        generating = path.rstrip("/").lower().removesuffix("/count_tokens")
        wire = next((wire for wire in WIRES if generating.endswith(wire.path_endings)), WIRES[0])
        play = Play(scope, send, body, exchange, wire.answering(model, request.query_params))
        self.request_count += 1
        self.open_count += 1
        try:
            with _until_the_client_leaves(receive):
                limit = behaviour.rate_limit
                await (self._play_if_admitted(play, exchange, limit) if limit else play.run())
        finally:
            self.open_count -= 1

    def _fault(self, behaviour: Behaviour, body: JsonObject) -> str | None:
        if behaviour.fault is None or self._chance.random() >= behaviour.rate:
            return None
        if behaviour.outage != math.inf and self._first_seen(behaviour) + behaviour.outage <= _now():
            return None
        if behaviour.times is not None:
            # A continuation link adds turns to its request, so only the first one tells requests apart.
            prompt = as_dicts(body.get("messages"))[:1] or [body.get(name) for name in ("prompt", "input", "contents")]
            # After a success, whoever asks again sees the same again.
            if next(self._tries(hash((behaviour, dumps(prompt))))) % (behaviour.times + 1) == behaviour.times:
                return None
        return behaviour.fault

    async def _play_if_admitted(self, play: Play, exchange: Exchange, limit: RateLimit) -> None:
        limiter = self._limiter(limit, hash(tuple(map(exchange.headers.get, _CREDENTIALS))))
        behaviour, now = exchange.behaviour, _now()
        cost = len(exchange.body) // _BYTES_PER_TOKEN + behaviour.words if limit.unit == "tokens" else 1
        is_admitted = limiter.admit(now, cost)
        if behaviour.advice:
            epoch = time.time() if "/messages" in exchange.target else None
            play.headers |= limiter.advice(now, refused_cost=0 if is_admitted else cost, anthropic_epoch=epoch)
        if not is_admitted:
            await play.refuse(429)
            return
        try:
            await play.run()
        finally:
            limiter.release(cost)


def _now() -> float:
    return asyncio.get_running_loop().time()


async def _models() -> Document:
    listed = [{"id": name, "object": "model", "created": 0, "owned_by": "simulator"} for name in ("healthy", *FAULTS)]
    return {"object": "list", "data": listed}


@contextlib.contextmanager
def _until_the_client_leaves(receive: Receive) -> Iterator[None]:
    """Ends the block when the client has gone, which is what many faults are there to cause."""
    task, leaving = asyncio.current_task(), asyncio.ensure_future(receive())
    assert task
    leaving.add_done_callback(task.cancel)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            yield
    finally:
        leaving.remove_done_callback(task.cancel)
        leaving.cancel()
