import argparse
import asyncio
import os
from dataclasses import dataclass
from pathlib import Path

import httpx
import uvloop
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gateway.cli.signals import stop_requested
from gateway.config.addresses import Address
from gateway.config.load import load_config
from gateway.config.settings import SettingsError
from gateway.dialects.jsontext import as_dict, as_dicts, loads_or_none
from gateway.dialects.vendors import CAP_CODES
from gateway.server.process import running_gateway
from gateway.server.sockets import listen, parse_listen_flag
from gateway.simulator.server import Simulator

# How long the demo's client waits, and how much it takes, before it gives a response up.
_PATIENCE_SECONDS = 4
# It declares its timeout as the official SDKs do, and the gateway hedges a hang within half of that.
_HEADERS = {"x-stainless-read-timeout": str(_PATIENCE_SECONDS)}
_MAX_BYTES = 2 * 2**20


@dataclass(frozen=True, slots=True)
class Scene:
    title: str
    model: str
    # The error code that the gateway should end it with, or None for an answer.
    code: str | None = None
    route: str = "default"

    @property
    def floods(self) -> bool:
        return self.code in CAP_CODES


SCENES = (
    Scene("is healthy", "healthy,pace=20ms"),
    Scene("answers 503 twice", "status=503,times=2"),
    Scene("opens, then is overloaded once", "error,after=0,times=1"),
    Scene("hangs once (default settings)", "stall,after=0,times=1", route="untuned"),
    Scene("answers nothing once", "empty,times=1"),
    Scene("ignores the request to stream", "mismatch"),
    Scene("sends a web page", "webpage", "upstream_invalid"),
    Scene("refuses the key", "status=401,code=invalid_api_key", "invalid_api_key"),
    Scene("stalls in mid-answer", "stall,after=8", "idle_timeout"),
    Scene("sends only keep-alives", "keepalives,after=8", "progress_timeout"),
    Scene("ends early, as if finished", "cut,after=8", "upstream_interrupted"),
    Scene("resets the connection", "reset,after=8", "upstream_interrupted"),
    Scene("aborts in mid-answer", "abort,after=8", "upstream_interrupted"),
    Scene("never stops", "runaway", "response_too_large"),
    Scene("loops", "loop,period=200", "runaway_repetition"),
    Scene("writes 500 words (ceiling: 12)", "words=500", route="brief"),
    Scene("is down (with a fallback)", "status=503", route="failover"),
    Scene("is cut once (held to the end)", "cut,after=8,times=1", route="held"),
    Scene("is cut at 40 of 60 words (continued)", "cut,after=40,words=60,times=1", route="continued"),
)
# The default route has short clocks, so that nobody waits a minute for them.
_FLAGS = {"idle_timeout": "1s", "progress_timeout": "2s", "drain_timeout": "1s", "log_level": "off"}
_ROUTES = {
    "GATEWAY_ROUTES__BRIEF__MAX_OUTPUT_TOKENS": "12",
    "GATEWAY_ROUTES__FAILOVER__FALLBACKS": "spare",
    "GATEWAY_ROUTES__UNTUNED__IDLE_TIMEOUT": "auto",
    "GATEWAY_ROUTES__UNTUNED__PROGRESS_TIMEOUT": "10m",
    "GATEWAY_ROUTES__HELD__HOLD_UNTIL": "end",
    "GATEWAY_ROUTES__CONTINUED__CONTINUE_ON": "interruption",
    "GATEWAY_ROUTES__SPARE__MODEL": "healthy",
}
_TRY_IT = """
Try it, with any fault as the model (this gateway's idle timeout is 1s):

  curl -N {url}/v1/chat/completions \\
    -d '{{"model": "stall,after=8,pace=100ms", "stream": true, "messages": []}}'

  from openai import OpenAI
  client = OpenAI(base_url="{url}/v1", api_key="unused")
  for chunk in client.chat.completions.create(model="status=503,times=2", messages=[], stream=True):
      print(chunk.choices[0].delta.content or "" if chunk.choices else "", end="")

Status page: {url}/status
"""


@dataclass(slots=True)
class Seen:
    words: int = 0
    size: int = 0
    finish_reason: str | None = None
    code: str | None = None
    trouble: str | None = None
    status: int = 200
    attempts: int = 1
    route: str | None = None


def run(arguments: argparse.Namespace) -> int:
    os.environ["no_proxy"] = "*"  # A proxy could not reach the simulator.
    return uvloop.run(_demo(_choose_address(arguments), once=arguments.once))


def _choose_address(arguments: argparse.Namespace) -> Address:
    if arguments.listen:
        return parse_listen_flag(arguments.listen)
    try:
        listen(usual := Address("127.0.0.1", 8080), "--listen").close()
    except SettingsError:
        return Address("127.0.0.1", 0)
    return usual


async def _demo(address: Address, *, once: bool) -> int:
    console = Console(highlight=False, markup=False)
    async with Simulator().serving(listen(Address("127.0.0.1", 0), "the simulator")) as simulator:
        config = load_config(_FLAGS | {"upstream": simulator.url, "listen": str(address)}, _ROUTES, Path(os.devnull))
        async with running_gateway(config, {}, log_descriptor=1) as gateway, httpx.AsyncClient(timeout=None) as session:
            url = f"http://{gateway.address}"
            with console.status(
                f"Sending {len(SCENES)} requests to a simulated provider, directly and through the gateway"
            ):
                # Floods go first: sharing this process with them would upset the other scenes' clocks.
                floods = {scene: await _compare(session, simulator.url, url, scene) for scene in SCENES if scene.floods}
                timed = [scene for scene in SCENES if not scene.floods]
                compared = await asyncio.gather(*(_compare(session, simulator.url, url, scene) for scene in timed))
                seen = floods | dict(zip(timed, compared, strict=True))
                console.print(_table(seen))
            console.print(_TRY_IT.format(url=url), soft_wrap=True)
            if once:
                console.print("Run `gateway demo` without --once to keep it serving.")
            else:
                stop = stop_requested()
                console.print("Serving until Ctrl-C.")
                await stop.wait()
    return int(any(guarded.code != scene.code or guarded.trouble for scene, (_, guarded) in seen.items()))


async def _compare(session: httpx.AsyncClient, provider: str, gateway: str, scene: Scene) -> tuple[Seen, Seen]:
    guarded = _ask(session, f"{gateway}/{scene.route}", scene, patience=None)
    return await asyncio.gather(_ask(session, provider, scene, patience=_PATIENCE_SECONDS), guarded)


async def _ask(session: httpx.AsyncClient, url: str, scene: Scene, *, patience: float | None) -> Seen:
    """What a client that does not retry gets."""
    seen = Seen()
    request = {"model": scene.model, "stream": True, "messages": [{"role": "user", "content": url}]}
    try:
        async with (
            asyncio.timeout(patience),
            session.stream("POST", f"{url}/v1/chat/completions", json=request, headers=_HEADERS) as response,
        ):
            seen.status, seen.route = response.status_code, response.headers.get("x-gateway-route")
            seen.attempts = int(response.headers.get("x-gateway-attempts", 1))
            async for line in response.aiter_lines():
                chunk = as_dict(loads_or_none(line.removeprefix("data: ").encode()))
                seen.code = as_dict(chunk.get("error")).get("code", seen.code)
                for choice in as_dicts(chunk.get("choices")) if line.startswith("data: ") else ():
                    text = choice["delta"].get("content", "")
                    seen.words += len(text.split())
                    seen.size += len(text.encode())
                    seen.finish_reason = choice["finish_reason"]
                if seen.size > _MAX_BYTES:
                    seen.trouble = "and still going"
                    break
    except TimeoutError:
        seen.trouble = f"still waiting after {_PATIENCE_SECONDS} s"
    except httpx.TransportError:
        seen.trouble = "connection error"
    return seen


def _table(seen: dict[Scene, tuple[Seen, Seen]]) -> Table:
    table = Table("The provider…", "Directly", "Through the gateway", box=box.SIMPLE_HEAD, pad_edge=False)
    for scene in SCENES:
        table.add_row(scene.title, *(_describe(scene, side) for side in seen[scene]))
    return table


def _describe(scene: Scene, seen: Seen) -> Text:
    got = f"{seen.size / 1024:,.0f} KiB" if seen.size > 4000 else f"{seen.words} words"
    if seen.trouble:
        return Text(f"{got}, {seen.trouble}", "red")
    if seen.code:
        before = got if seen.status == 200 else f"HTTP {seen.status}"
        return Text(f"{before}, {seen.code}", "yellow")
    if seen.finish_reason not in ("stop", "length") or not seen.words:
        return Text(f"{got}, and no error", "red")
    notes = [got, f"finish: {seen.finish_reason}"]
    if seen.attempts > 1:
        notes.append(f"attempt {seen.attempts}" if seen.route == scene.route else f"from {seen.route}")
    return Text(", ".join(notes), "green")
