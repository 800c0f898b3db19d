"""The gateway in virtual time: script the upstream, and get a transcript of what the client saw.

    run = play([OPENING, text("Hel"), HANG], api="messages")
    assert run.delivered == [OPENING, text("Hel"), error("idle_timeout")]

Scripts name no dialect. A step appears in a transcript only if its bytes arrived unchanged.
"""

import asyncio
import contextlib
import functools
import itertools
import json
import math
import os
import re
import selectors
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import httpx
import respx

from gateway.guards.buffers import BufferPool
from gateway.server.proxy import Proxy
from gateway.simulator.wire import WIRES
from gateway.telemetry.hub import Telemetry
from gateway.upstream.contract import FlowingBody, Transport, UpstreamResponse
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


def for_ever(*steps, after=()):
    return lambda: itertools.chain(after, itertools.cycle(steps))


def _wire_for(path):
    return next((wire for wire in WIRES if path.lower().endswith(wire.path_endings)), WIRES[0])("m")


def _render(step, wire):
    # Gemini and Ollama send no opening, and a tool call only whole.
    is_terse = wire.path_endings in (("generatecontent",), ("/api/chat",))
    match step:
        case ("raw", data):
            return data
        case ("keepalive", _):
            # Unlike the gateway's own.
            return b"\t" if wire.keepalive == b" " else wire.keepalive.replace(b"keep-alive", b"still here")
        case ("opening", _) if is_terse:
            return wire.frame(json.dumps(wire.document([], "", 0)).encode())
        case ("tool", _) if is_terse:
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


class Exchange(FlowingBody):
    """One upstream request and its response."""

    def __init__(self, request, script, sent):
        self.request = request
        self.route = request.url.host.removesuffix(".test")
        self.started_at = now()
        self.closed_at = None
        self._wire = _wire_for(request.target.decode().partition("?")[0])
        self._steps = iter(script)
        self._step = None
        self._silent_until = 0.0
        self._sent = sent
        self.sent = bytearray()
        self._pump = None
        self._is_read = asyncio.Event()
        self._is_read.set()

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
            self.close()
            raise
        status, headers = 200, ()
        if step and step.name == "head":
            self._step, (status, headers) = None, step.value
        return httpx.Response(status, headers=headers, stream=self)

    async def __aiter__(self):
        while step := await self._peek():
            self._step, data = None, _render(step, self._wire)
            self._sent[data] = step
            self.sent += data
            yield data

    async def _push(self, receiver):
        try:
            async for data in self:
                await self._is_read.wait()
                if data:
                    receiver.body_received(data, False)
                await asyncio.sleep(0)
        except httpx.RequestError as broken:
            await self._is_read.wait()
            if self.closed_at is None:
                receiver.body_broke(broken)
        else:
            await self._is_read.wait()
            receiver.body_received(b"", True)

    def flow_to(self, receiver):
        self._pump = asyncio.create_task(self._push(receiver))

    def pause(self):
        self._is_read.clear()

    def resume(self):
        self._is_read.set()

    def close(self):
        if self.closed_at is None:
            self.closed_at = now()
            if self._pump:
                self._pump.cancel()


class _RoutedTransport(Transport):
    def __init__(self, router):
        self._router = router

    async def handle_async_request(self, request):
        if isinstance(request.body, tuple):
            await request.aread()
        else:
            request.stream = httpx.ByteStream(b"".join([piece async for piece in request.body]))
        response = await self._router.async_handler(request)
        return UpstreamResponse(response.status_code, response.headers.raw, response.stream)


class _Telemetry(Telemetry):
    def begin(self, record, headers):
        self.on_begin(record)
        return super().begin(record, headers)


_HEARTBEAT = re.compile(
    rb': keep-alive\n\n|\n| |event: ping\ndata: \{"type":"ping"\}\n\n|event: keepalive\ndata: [^\n]*\n\n'
)
_OWN_CODE = re.compile(rb'"(?:message|error)":"(\w+): [^\n]*request gw_')


@dataclass
class Run:
    """One client's request, and its end of the connection. Times count from the request."""

    started_at: float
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
    is_lost: bool = False
    _writes: list = field(default_factory=list)

    @property
    def delivered(self):
        return [step for _, step in self.timeline if step != HEARTBEAT]

    @property
    def heartbeats(self):
        return [seconds for seconds, step in self.timeline if step == HEARTBEAT]

    @property
    def longest_silence(self):
        times = [0, *(seconds for _, seconds in self._writes)]
        return max(later - before for before, later in itertools.pairwise(times))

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

    def age(self):
        return round(now() - self.started_at, 6)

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


class _Client:
    """Writes what the gateway sends into a Run. *pauses* is how long it takes over each write, the first first."""

    watcher = None
    is_behind = False

    def __init__(self, run, method, target, headers, read, pauses):
        self.method, self.headers, self.read = method, headers, read
        self.raw_path, _, self.query = target.encode().partition(b"?")
        self._run, self._pauses, self._head = run, iter(pauses), None

    @property
    def is_lost(self):
        return self._run.is_lost

    def start(self, status, headers, length):
        assert self._head is None
        self._head = status, {name.decode(): value.decode() for name, value in headers}

    def write(self, data):
        run = self._run
        if run.is_lost:
            return
        assert not run.ended_cleanly
        if run.status is None:
            (run.status, run.headers), run.headers_at = self._head, run.age()
        run.body += data
        run._writes.append((len(run.body), run.age()))
        if not self.is_behind and (pause := next(self._pauses, 0)):
            self.is_behind = True
            asyncio.get_running_loop().call_later(pause, self.catch_up)

    def finish(self, data=b""):
        if not self._run.ended_cleanly:
            self.write(data)
            self._run.ended_cleanly, self.watcher = not self.is_lost, None

    def abort(self):
        self._run.is_lost = True

    def catch_up(self):
        self.is_behind = False
        if self.watcher:
            self.watcher.client_caught_up()

    def leave(self):
        self._run.is_lost = True
        if self.watcher:
            self.watcher.client_left()


# Reading the settings costs more than playing a request.
_config_of = functools.lru_cache(typed=True)(config_of)


class VirtualGateway:
    def __init__(self, scripts, settings, log_descriptor):
        for route in scripts:
            scope = "" if route == "default" else f"routes__{route}__"
            settings = {f"{scope}upstream": f"http://{route}.test", f"{scope}api_key": "none", **settings}
        config = _config_of(**settings)
        self.exchanges = []
        # For each run, the step behind each piece of bytes that an upstream sent for it.
        self._sent = {}
        router = respx.Router(assert_all_called=False)
        for route, own in scripts.items():
            router.route(host=f"{route}.test").mock(side_effect=self._player(own))
        self.telemetry = _Telemetry(config, {}, log_descriptor)
        self.proxy = Proxy(config, _RoutedTransport(router), BufferPool(), self.telemetry)

    def _player(self, scripts):
        scripts = list(scripts)

        async def respond(request):
            script = scripts.pop(0) if len(scripts) > 1 else scripts[0]
            sent = self._sent[request.headers["x-run"]]
            self.exchanges.append(exchange := Exchange(request, script() if callable(script) else script, sent))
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
        content = json.dumps(body).encode() if method == "POST" else b""
        run, earlier = Run(now()), len(self.exchanges)
        headers = {"host": "localhost", "content-length": str(len(content)), **dict(headers)}
        headers["x-run"] = str(len(self._sent))
        sent = self._sent[headers["x-run"]] = {}
        parts_left = 11

        async def read():
            nonlocal parts_left
            if upload_seconds:
                await asyncio.sleep(upload_seconds / 10 if parts_left <= 10 else 0)
                parts_left -= 1
                return bytes(2**19), parts_left > 0
            return content, False

        lines = [(name.encode(), value.encode()) for name, value in headers.items()]
        client = _Client(run, method, path or usual_path, lines, read, pauses)

        async def serve():
            self.telemetry.on_begin = lambda record: setattr(run, "record", record)
            await self.proxy.serve(client)

        if leaves_at is not None:
            asyncio.get_running_loop().call_later(leaves_at, client.leave)
        await asyncio.create_task(serve())
        run.elapsed, run.exchanges = run.age(), self.exchanges[earlier:]
        run.transcribe(sent)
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
        try:
            yield gateway
        finally:
            gateway.proxy.end_running_requests()
            gateway.telemetry.close()
    await asyncio.sleep(0.001)
    assert all(exchange.closed_at is not None for exchange in gateway.exchanges)
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert not gateway.proxy.resources.timers._deferred
    timers = [timer for timer in asyncio.get_running_loop()._scheduled if not timer.cancelled()]
    assert {timer._callback.__name__ for timer in timers} <= {"leave", "catch_up", "_start_deferred"}
    for lane in gateway.proxy.snapshot.lanes.values():
        assert lane.slots is None or lane.slots._value == lane.route.max_concurrency
        assert lane.load == 0
        assert not any(line.waiting or line.pace.in_flight for line in lane.health.lines.by_key.values())
    assert gateway.proxy.buffers.used_bytes == 0


_CALL_OPTIONS = ("api", "stream", "fields", "headers", "path", "method", "pauses", "leaves_at", "upload_seconds")


@in_virtual_time
async def play(*scripts, **options):
    """One request through a fresh gateway. Takes the options of `call` and of `virtual_gateway`."""
    asked = {name: options.pop(name) for name in _CALL_OPTIONS if name in options}
    async with virtual_gateway(*scripts, **options) as gateway:
        return await gateway.call(**asked)
