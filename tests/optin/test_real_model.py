"""The unmodified OpenAI SDK, through `gateway serve`, against a real model server.

The server needs an environment of its own, and the model has to be downloaded first:

    python -m venv /tmp/tf && /tmp/tf/bin/pip install torch==2.13.0 'transformers[serving]' requests
    /tmp/tf/bin/hf download HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' --include '*.safetensors'
    TRANSFORMERS_PROGRAM=/tmp/tf/bin/transformers pytest -m optin -s tests/optin/test_real_model.py

The test starts the server itself, offline and on one thread. `-s` shows the seams of the forced cuts.
"""

import asyncio
import collections
import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from dataclasses import dataclass

import httpx
import openai
import pytest

from tests.support.gateway import clean_environment, eventually, gateway_process
from tests.support.upstream import RESET, reply

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROGRAM = os.environ.get("TRANSFORMERS_PROGRAM")
SHORT = "What is the capital of France? Answer in one sentence."
LONG = "Write a long story about a lighthouse keeper."
QUESTIONS = [
    LONG,
    "Explain how rain forms.",
    "Describe the city of Rome.",
    "Why do cats purr?",
    "How do I bake bread?",
    "What is a black hole?",
    "List five tips for sleeping well.",
    "Write a Python function that reverses a list, and explain it.",
    "Tell me about the history of the bicycle.",
    "Write a letter that thanks a teacher.",
]
CUTS = (12, 28)

pytestmark = [
    pytest.mark.optin,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not PROGRAM, reason="set TRANSFORMERS_PROGRAM to the path of `transformers`"),
]


@dataclass
class ModelServer:
    process: subprocess.Popen
    url: str

    @contextlib.contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def events(self, question, tokens):
        """What the server streams when it is asked directly."""
        response = httpx.post(
            f"{self.url}/chat/completions", json=request(question, tokens), timeout=600, trust_env=False
        )
        return [event + b"\n\n" for event in response.raise_for_status().content.split(b"\n\n") if event]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "OMP_NUM_THREADS": "1"}
    output = tmp_path_factory.mktemp("model") / "output"
    command = [PROGRAM, "serve", MODEL, "--device", "cpu", "--host", "127.0.0.1", "--port", str(port)]
    with output.open("wb") as sink:
        # In a session of its own: a stopped process gets SIGHUP when the shell of its group goes away.
        process = subprocess.Popen(
            command, env=clean_environment() | quiet, stdout=sink, stderr=sink, start_new_session=True
        )
    try:
        while True:
            assert process.poll() is None, output.read_text()
            with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        server = ModelServer(process, f"http://127.0.0.1:{port}/v1")
        server.events(SHORT, 1)
        yield server
    finally:
        process.kill()
        process.wait()


def request(question, tokens=None):
    limit = {"max_tokens": tokens} if tokens else {}
    messages = [{"role": "user", "content": question}]
    return {"model": MODEL, "messages": messages, "stream": True, "temperature": 0, **limit}


def text_in(events):
    choices = (choice for event in events for choice in json.loads(event.removeprefix(b"data:"))["choices"])
    return "".join(choice["delta"].get("content") or "" for choice in choices)


async def ask(gateway, question, tokens=None, on_text=lambda: None):
    """The text that arrives, and its finish reason or its error's code."""
    text, ending = "", None
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0) as client:
        try:
            async for chunk in await client.chat.completions.create(**request(question, tokens)):
                for choice in chunk.choices:
                    ending = choice.finish_reason or ending
                    if choice.delta.content:
                        text += choice.delta.content
                        on_text()
        except openai.APIError as error:
            ending = error.code
    return text, ending


async def log_line(gateway, number=0):
    def lines():
        whole = [line for line in gateway.output.read_text().splitlines(keepends=True) if line.endswith("\n")]
        return [line for line in map(json.loads, whole) if line["event"] == "request"]

    return (await eventually(lambda: lines()[number:]))[0]


async def test_a_whole_answer_is_what_the_server_says_directly(server):
    async with gateway_process(upstream=server.url) as gateway:
        text, ending = await ask(gateway, SHORT)
    assert (text, ending) == (text_in(server.events(SHORT, None)), "stop")
    assert "Paris" in text


async def test_the_ceiling_ends_a_long_answer(server):
    async with gateway_process(upstream=server.url, max_output_tokens=8) as gateway:
        assert await ask(gateway, LONG, 500) == (text_in(server.events(LONG, 8)), "length")


async def test_the_cap_keeps_what_was_streamed(server):
    whole = text_in(server.events(LONG, 30))
    async with gateway_process(upstream=server.url, max_response_bytes=50) as gateway:
        text, ending = await ask(gateway, LONG, 30)
        assert len((await log_line(gateway))["attempts"]) == 1
    assert ending == "response_too_large"
    assert whole.startswith(text)
    assert 30 < len(text.encode()) <= 50


async def test_a_paused_server_is_an_idle_timeout_and_the_client_keeps_its_part(server):
    whole = text_in(server.events(LONG, 30))
    async with gateway_process(upstream=server.url, idle_timeout="3s", first_content_timeout="5m") as gateway:
        with contextlib.ExitStack() as pauses:
            text, ending = await ask(gateway, LONG, 30, on_text=lambda: pauses.enter_context(server.paused()))
        assert len((await log_line(gateway))["attempts"]) == 1
    assert ending == "idle_timeout"
    assert whole.startswith(text)
    assert 0 < len(text) < len(whole)


async def test_a_retry_succeeds_once_the_server_resumes(server):
    whole = text_in(server.events(SHORT, None))
    async with gateway_process(upstream=server.url, idle_timeout="20s") as gateway:
        with server.paused():
            answer = asyncio.create_task(ask(gateway, SHORT))
            await asyncio.sleep(22)
        assert await answer == (whole, "stop")
        outcomes = [attempt["outcome"] for attempt in (await log_line(gateway))["attempts"]]
    assert (outcomes[0], outcomes[-1]) == ("idle_timeout", "ok")


async def test_a_forced_cut_is_rescued_or_ends_in_the_original_error(server, start_upstream):
    """The default route replays the start of the model's own answer and resets; the link goes to the model."""
    answers = {question: server.events(question, max(CUTS) + 4) for question in QUESTIONS}
    cuts = [(question, events[: 1 + cut]) for question, events in answers.items() for cut in CUTS]
    cutter = await start_upstream(*(reply(*events, then=RESET) for _, events in cuts))
    settings = {"fallbacks": "model", "routes__model__upstream": server.url, "routes__model__api_key": "none"}
    tally = collections.Counter()
    async with gateway_process(
        upstream=cutter.url, continue_on="interruption", max_continuations=1, breaker_failures="off", **settings
    ) as gateway:
        for number, (question, events) in enumerate(cuts):
            before = text_in(events)
            text, ending = await ask(gateway, question, len(before) // 4 + 40)
            line = await log_line(gateway, number)
            outcome = "rescued" if line.get("continuations") else line["skipped"]["continuation"]
            tally[outcome] += 1
            print(f"{outcome}, {ending}: {before[-60:]!r} | {text[len(before) :]!r}")
            assert text.startswith(before)
            if outcome == "rescued":
                assert ending in ("stop", "length")
                assert len(text) > len(before)
            else:
                assert (text, ending) == (before, "upstream_interrupted")
    print(dict(tally))
    assert tally["link_refused"] == 0
