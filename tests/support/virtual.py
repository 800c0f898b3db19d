"""The gateway in virtual time: script the upstream, and get a transcript of what the client saw.

    run = play([OPENING, text("Hel"), HANG], api="messages")
    assert run.delivered == [OPENING, text("Hel"), error("idle_timeout")]

Scripts name no dialect. A step appears in a transcript only if its bytes arrived unchanged.
"""

import asyncio
import contextlib
import functools
import json
import math
import os
import re
import selectors
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import httpx
import respx

from gateway.relay.upstreams import Upstreams
from gateway.server.proxy import Proxy
from gateway.simulator.wire.chat import ChatWire, CompletionsWire
from gateway.simulator.wire.gemini import GeminiWire
from gateway.simulator.wire.messages import MessagesWire
from gateway.simulator.wire.responses import ResponsesWire
from gateway.telemetry.hub import Telemetry
from tests.support.apis import request_for
from tests.support.gateway import config_of


class _JumpingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "everything waits, and no timer is set"
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer whenever nothing is ready to run. It does no I/O."""

    def __init__(self):
        self._clock = _JumpingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


def in_virtual_time(function):
    """Makes an ordinary function of a coroutine function."""

    @functools.wraps(function)
    def run(*arguments, **options):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            complaints = []
            runner.get_loop().set_exception_handler(lambda _, context: complaints.append(context))
            result = runner.run(function(*arguments, **options))
        assert not complaints
        return result

    return run


def now():
    return round(asyncio.get_running_loop().time(), 6)


class Step(NamedTuple):
    name: str
    value: Any = None


def _step(name):
    return functools.partial(Step, name)


text, reasoning, tool, raw, document, silence = map(_step, ("text", "reasoning", "tool", "raw", "document", "silence"))
# An error inside the 200, by the status that its code implies.
upstream_error = _step("upstream_error")
# In a transcript: an error that the gateway wrote, by its code.
error = _step("error")
OPENING, KEEPALIVE, HEARTBEAT = Step("opening"), Step("keepalive"), Step("heartbeat")
# The finish reason and the terminal event; and the finish reason alone.
ENDING, FINISH_REASON = Step("ending"), Step("finish_reason")
HANG, RESET = silence(math.inf), Step("fail", httpx.ReadError)
REFUSED, CONNECT_TIMEOUT = Step("fail", httpx.ConnectError), Step("fail", httpx.ConnectTimeout)


def head(status=200, headers=()):
    """Without one, a 200 goes out just before the first bytes."""
    return Step("head", (status, tuple(dict(headers).items())))


def refusal(status, code=None, headers=()):
    return [head(status, headers), Step("error_document", (status, code))]


def answer(words="Hi", *, stream=True):
    return [OPENING, text(words), ENDING] if stream else [document(words)]


def _wire_for(path):
    if path.lower().endswith("generatecontent"):
        return GeminiWire("m")
    endings = {"/chat/completions": ChatWire, "/completions": CompletionsWire}
    endings |= {"/messages": MessagesWire, "/responses": ResponsesWire}
    return next((wire for ending, wire in endings.items() if path.endswith(ending)), ChatWire)("m")


def _render(step, wire):
    is_gemini = isinstance(wire, GeminiWire)
    match step:
        case ("raw", data):
            return data
        case ("keepalive", _):
            return wire.keepalive.replace(b"keep-alive", b"still here")  # Unlike the gateway's own.
        case ("opening", _) if is_gemini:
            return wire.frame(json.dumps(wire.document([], "", 0)).encode())
        case ("tool", _) if is_gemini:
            return wire.frame(json.dumps(wire.document([("tool", json.dumps({"part": step.value}))], "", 0)).encode())
        case ("opening", _):
            return b"".join(wire.opening())
        case ("ending" | "finish_reason" as name, _):
            return b"".join(wire.closing("stop", 1)[: None if name == "ending" else -1])
        case ("upstream_error", status):
            return wire.error_event(status, None)
        case ("error_document", (status, code)):
            return json.dumps(wire.error_document(status, code)).encode()
        case ("document", words):
            return json.dumps(wire.document([("text", words)], "stop", 1)).encode()
    return b"".join(wire.delta(*step))


class Exchange(httpx.AsyncByteStream):
    """One upstream request and its response. A wait for the next chunk can be cancelled and taken up again."""

    def __init__(self, request, script, sent):
        self.request = request
        self.route = request.url.host.removesuffix(".test")
        self.started_at = now()
        self.closed_at = None
        self._wire = _wire_for(request.extensions["target"].decode().partition("?")[0])
        self._steps = iter(script)
        self._step = None
        self._silent_until = 0.0
        self._sent = sent

    async def _peek(self):
        """The next step that is not a silence, once it is due; None at the end."""
        loop = asyncio.get_running_loop()
        while True:
            if self._silent_until == math.inf:
                await loop.create_future()
            elif (left := self._silent_until - loop.time()) > 1e-9:
                await asyncio.sleep(left)
            step = self._step = self._step or next(self._steps, None)
            if step and step.name == "fail":
                raise step.value("scripted")
            if not step or step.name != "silence":
                return step
            self._step, self._silent_until = None, loop.time() + step.value

    async def respond(self):
        try:
            step = await self._peek()
        except BaseException:
            await self.aclose()
            raise
        status, headers = 200, ()
        if step and step.name == "head":
            self._step, (status, headers) = None, step.value
        return httpx.Response(status, headers=headers, stream=self)

    def __aiter__(self):
        return self

    async def __anext__(self):
        assert self.closed_at is None
        if not (step := await self._peek()):
            raise StopAsyncIteration
        self._step, data = None, _render(step, self._wire)
        self._sent[data] = step
        return data

    async def aclose(self):
        if self.closed_at is None:
            self.closed_at = now()


class _Telemetry(Telemetry):
    def begin(self, record, headers):
        super().begin(record, headers)
        self.on_begin(record)


_HEARTBEAT = re.compile(
    rb': keep-alive\n\n|\n|event: ping\ndata: \{"type":"ping"\}\n\n|event: keepalive\ndata: [^\n]*\n\n'
)
_OWN_CODE = re.compile(rb'"message":"(\w+): [^\n]*request gw_')


@dataclass
class Run:
    """One client's request, and its end of the connection. Times count from the request."""

    started_at: float
    # How long the client takes over each write, the first write first.
    pauses: Any
    status: int | None = None
    headers: dict = field(default_factory=dict)
    headers_at: float | None = None
    body: bytes = b""
    # (seconds, step), with HEARTBEAT and error(code) for what the gateway wrote itself.
    timeline: list = field(default_factory=list)
    elapsed: float | None = None
    ended_cleanly: bool = False
    record: Any = None
    # Every request that the gateway made upstream while this one ran.
    exchanges: list = field(default_factory=list)
    on_lost: Any = None
    is_lost: bool = False
    _writes: list = field(default_factory=list)

    @property
    def delivered(self):
        return [step for _, step in self.timeline if step != HEARTBEAT]

    @property
    def heartbeats(self):
        return [seconds for seconds, step in self.timeline if step == HEARTBEAT]

    @property
    def attempts(self):
        return len(self.record.attempts)

    @property
    def routes(self):
        return [attempt.route for attempt in self.record.attempts]

    @property
    def outcomes(self):
        return [attempt.outcome for attempt in self.record.attempts]

    @property
    def waits(self):
        """Between one upstream connection's end and the next one's start."""
        return [round(b.started_at - a.closed_at, 6) for a, b in zip(self.exchanges, self.exchanges[1:], strict=False)]

    def abort(self):
        self.is_lost = True

    def leave(self):
        self.is_lost = True
        if self.on_lost:
            self.on_lost()

    def age(self):
        return round(now() - self.started_at, 6)

    async def send(self, message):
        if pause := next(self.pauses, 0):
            await asyncio.sleep(pause)
        if self.is_lost:
            return
        assert not self.ended_cleanly
        assert (self.status is None) == (message["type"] == "http.response.start")
        if self.status is None:
            self.status, self.headers_at = message["status"], self.age()
            self.headers = {name.decode(): value.decode() for name, value in message["headers"]}
        else:
            self.body += message.get("body", b"")
            self._writes.append((len(self.body), self.age()))
            self.ended_cleanly = not message.get("more_body")

    def transcribe(self, sent):
        position = 0
        while position < len(self.body):
            if data := max((data for data in sent if self.body.startswith(data, position)), key=len, default=None):
                step, position = sent[data], position + len(data)
            elif beat := _HEARTBEAT.match(self.body, position):
                step, position = HEARTBEAT, beat.end()
            elif code := _OWN_CODE.search(self.body, position):
                step, position = error(code[1].decode()), len(self.body)
            else:
                is_reissued = re.search(rb"Simulated|The upstream failed", self.body[position:])
                step, position = error("upstream") if is_reissued else raw(self.body[position:]), len(self.body)
            self.timeline.append((next(seconds for end, seconds in self._writes if end >= position), step))


class VirtualGateway:
    def __init__(self, scripts, settings, log_descriptor):
        for route in scripts:
            scope = "" if route == "default" else f"routes__{route}__"
            settings = {f"{scope}upstream": f"http://{route}.test", f"{scope}api_key": "none", **settings}
        config = config_of(**settings)
        self.exchanges = []
        self._sent = {}
        router = respx.Router(assert_all_called=False)
        for route, own in scripts.items():
            router.route(host=f"{route}.test").mock(side_effect=self._player(own))
        self.telemetry = _Telemetry(config, {}, log_descriptor)
        self.proxy = Proxy(config, Upstreams(config, httpx.MockTransport(router.async_handler)), self.telemetry)

    def _player(self, scripts):
        scripts = list(scripts)

        async def respond(request):
            script = scripts.pop(0) if len(scripts) > 1 else scripts[0]
            self.exchanges.append(exchange := Exchange(request, script() if callable(script) else script, self._sent))
            return await exchange.respond()

        return respond

    async def call(
        self,
        api="chat",
        *,
        stream=True,
        fields=(),
        headers=(),
        path=None,
        method="POST",
        pauses=(),
        leaves_at=None,
        upload_seconds=0,
    ):
        """With *upload_seconds*, the body is too large to keep, and comes evenly over that time."""
        usual_path, body = request_for(api, stream=stream, **dict(fields))
        path, _, query = (path or usual_path).partition("?")
        content = json.dumps(body).encode() if method == "POST" else b""
        run, earlier = Run(now(), iter(pauses)), len(self.exchanges)
        headers = {"host": "localhost", "content-length": str(len(content)), **dict(headers)}
        scope = {"type": "http", "method": method, "path": path, "raw_path": path.encode(), "connection": run}
        scope |= {"query_string": query.encode(), "headers": [(n.encode(), v.encode()) for n, v in headers.items()]}

        parts_left = 11

        async def receive():
            nonlocal parts_left
            if upload_seconds:
                await asyncio.sleep(upload_seconds / 10 if parts_left <= 10 else 0)
                parts_left -= 1
                return {"type": "http.request", "body": bytes(2**19), "more_body": parts_left > 0}
            return {"type": "http.request", "body": content, "more_body": False}

        async def serve():
            self.telemetry.on_begin = lambda record: setattr(run, "record", record)
            await self.proxy(scope, receive, run.send)

        if leaves_at is not None:
            asyncio.get_running_loop().call_later(leaves_at, run.leave)
        await asyncio.create_task(serve())
        run.elapsed, run.exchanges = run.age(), self.exchanges[earlier:]
        run.transcribe(self._sent)
        assert run.record.bug is None, run.record.bug
        return run


@contextlib.asynccontextmanager
async def virtual_gateway(*scripts, routes=(), **settings):
    """Each upstream plays one script for each request, and its last one again when they run out.

    *routes* gives further routes' scripts, by name. A script may be a function that returns one.
    On leaving, checks that no connection, task, timer, slot or buffer is left.
    """
    with open(os.devnull, "wb") as log:
        gateway = VirtualGateway({"default": scripts, **dict(routes)}, settings, log.fileno())
        upstreams = gateway.proxy.upstreams
        free_slots = {name: slots._value for name, slots in upstreams.slots.items()}
        try:
            yield gateway
        finally:
            gateway.telemetry.close()
    await asyncio.sleep(0.001)
    assert all(exchange.closed_at is not None for exchange in gateway.exchanges)
    assert asyncio.all_tasks() == {asyncio.current_task()}
    timers = [timer for timer in asyncio.get_running_loop()._scheduled if not timer.cancelled()]
    assert all(timer._callback.__name__ == "leave" for timer in timers)
    assert {name: slots._value for name, slots in upstreams.slots.items()} == free_slots
    assert upstreams.buffers.used_bytes == 0


_CALL_OPTIONS = ("api", "stream", "fields", "headers", "path", "method", "pauses", "leaves_at", "upload_seconds")


@in_virtual_time
async def play(*scripts, **options):
    """One request through a fresh gateway. Takes the options of `call` and of `virtual_gateway`."""
    asked = {name: options.pop(name) for name in _CALL_OPTIONS if name in options}
    async with virtual_gateway(*scripts, **options) as gateway:
        return await gateway.call(**asked)
