"""`gateway run`. All four variables point at this test's own servers, so nothing can reach a provider."""

import asyncio
import contextlib
import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from gateway.simulator.behaviour import Behaviour
from gateway.simulator.script import whole_answer
from tests.support.gateway import clean_environment, eventually, variables
from tests.support.upstream import json_reply

ANSWER = "".join(text for _, text in whole_answer(Behaviour()))
VARIABLES = ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "OLLAMA_HOST")
ASK = """
import json, os, urllib.request

def ask(model):
    body = json.dumps({"model": model, "messages": [], "stream": True}).encode()
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    try:
        return urllib.request.urlopen(url, body).read().decode()
    except urllib.error.HTTPError as error:
        return error.read().decode()
"""
ALL_SDKS = """
import anthropic, ollama, openai
from google import genai

hello = [{"role": "user", "content": "Hello"}]
flaky = "error,after=0,times=1"
stream = openai.OpenAI(api_key="k", max_retries=0).chat.completions.create(model=flaky, messages=hello, stream=True)
print("".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices))
print(anthropic.Anthropic(api_key="k").messages.create(model="healthy", messages=hello, max_tokens=99).content[0].text)
with genai.Client(api_key="k") as google:
    print(google.models.generate_content(model="healthy", contents="Hello").text)
    print(google.interactions.create(model="healthy", input="Hello").steps[0].content[0].text)
print("".join(line.message.content for line in ollama.chat(flaky, hello, stream=True)))
"""
TAKE_TERMINAL = (
    sys.executable,
    "-c",
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execvp(sys.argv[1], sys.argv[1:])",
)


def python(script):
    return "--", sys.executable, "-c", script


@pytest.fixture
def start(simulator, stack, tmp_path):
    def start(*words, environment=None, launcher=(), **options):
        own = dict.fromkeys(VARIABLES, simulator.url) | {"OPENAI_BASE_URL": f"{simulator.url}/v1"}
        process = subprocess.Popen(
            [*launcher, sys.executable, "-m", "gateway", "run", *words],
            env=clean_environment() | own | variables({"backoff": "1ms"}) | (environment or {}),
            cwd=tmp_path,
            text=True,
            start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options,
        )

        @stack.callback
        def end():
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

        return process

    return start


@pytest.fixture
def run(start):
    async def run(*words, typed="", **options):
        process = start(*words, **options)
        output, errors = await asyncio.to_thread(process.communicate, typed, 80)
        return process.returncode, output, errors

    return run


async def test_the_sdks_go_through_it_and_a_failure_is_rescued(run, simulator):
    assert await run(*python(ALL_SDKS)) == (0, f"{ANSWER}\n" * 5, "gateway: 5 requests: 2 rescued (2 retry)\n")
    assert simulator.request_count == 7


async def test_ollamas_client_finds_its_server_by_host_and_port(run, start_upstream):
    server = await start_upstream(json_reply({"models": [{"model": "tiny"}]}))
    script = "import ollama; print(ollama.list().models[0].model)"
    result = await run(*python(script), environment={"OLLAMA_HOST": server.url.removeprefix("http://")})
    assert result == (0, "tiny\n", "gateway: 1 request: none rescued or cut\n")
    assert server.requests[0].target == "/api/tags"


async def test_settings_apply_and_the_last_line_says_what_was_cut(run, tmp_path):
    script = ASK + "assert 'response_too_large' in ask('runaway'); ask('status=400')"
    result = await run("--max-response-bytes", "1KB", "--log-file", "log", *python(script))
    assert result == (0, "", "gateway: 2 requests: 1 cut (1 response_too_large), 1 failed (1 upstream_4xx)\n")
    lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [line["route"] for line in lines if line["event"] == "request"] == ["openai"] * 2


async def test_the_command_has_its_own_input_arguments_variables_and_status(run):
    script = "import os, sys; print(input(), sys.argv[1:], os.environ['OTEL_PROPAGATORS']); sys.exit(7)"
    result = await run(*python(script), "--help", "--", typed="typed\n", environment={"OTEL_PROPAGATORS": "b3"})
    assert result == (7, "typed ['--help', '--'] b3\n", "gateway: no request came through the gateway\n")


async def test_the_status_is_the_commands_even_if_nobody_reads_the_last_line(start):
    process = start("--", "sh", "-c", "exit 5")
    process.stderr.close()
    assert await asyncio.to_thread(process.wait, 60) == 5


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["--", "no-such-program"], 127, "cannot run no-such-program: No such file"),
        (["--", os.devnull], 126, "Permission denied"),
        (["--"], 2, "name the command"),
        (["--log-file", ".", "--", "true"], 2, "--log-file: cannot write"),
    ],
)
async def test_a_command_that_cannot_run_is_one_line(run, words, status, said):
    exited, output, errors = await run(*words)
    assert (exited, output, errors.count("\n"), said in errors) == (status, "", 1, True)


async def test_neither_a_proxy_nor_the_settings_of_a_shared_gateway_get_in_the_way(run, simulator, dead_url, tmp_path):
    taken = simulator.url.removeprefix("http://")
    (tmp_path / ".env").write_text(
        f"GATEWAY_LISTEN={taken}\nGATEWAY_ADMIN_LISTEN={taken}\nGATEWAY_CLIENT_KEYS=web:k\nGATEWAY_CLIENTS=web\n"
        f"GATEWAY_DRAIN_DELAY=1h\nGATEWAY_UPSTREAM={dead_url}\n"
    )
    by_name = simulator.url.replace("127.0.0.1", "localhost")
    proxied = {"http_proxy": dead_url, "no_proxy": "localhost", "OPENAI_BASE_URL": f"{by_name}/v1"}
    status, output, errors = await run(*python(ASK + "print(ask('healthy'))"), environment=proxied)
    assert (status, "[DONE]" in output) == (0, True)
    assert errors.startswith("gateway: GATEWAY_UPSTREAM (.env) is not where the command's requests go")


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGINT, -2)])
async def test_a_signal_goes_to_the_command(start, sent, status):
    # Tests that run in the background or under nohup would hand the signal down as ignored.
    process = start(
        "--", "sh", "-c", "echo ready; exec sleep 60", preexec_fn=lambda: signal.signal(sent, signal.SIG_DFL)
    )
    await asyncio.to_thread(process.stdout.readline)
    process.send_signal(sent)
    _, errors = await asyncio.to_thread(process.communicate, timeout=30)
    assert (process.returncode, errors.count("\n")) == (status, 1)


class Terminal:
    def __init__(self):
        self.keyboard, self.device = pty.openpty()
        os.set_blocking(self.keyboard, False)
        self.screen = bytearray()
        self.files = dict.fromkeys(("stdin", "stdout", "stderr"), self.device)

    def type(self, keys):
        os.write(self.keyboard, keys)

    async def shows(self, text):
        def is_shown():
            with contextlib.suppress(BlockingIOError):
                self.screen.extend(os.read(self.keyboard, 4096))
            return text in self.screen

        await eventually(is_shown, 60)


@pytest.fixture
def terminal():
    yield (terminal := Terminal())
    os.close(terminal.keyboard)
    os.close(terminal.device)


async def test_ctrl_c_reaches_the_command_once_and_the_gateway_serves_on(start, terminal):
    script = ASK + (
        "import signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])\n"
        "print('ready', os.isatty(0), flush=True)\n"
        "signal.sigwait([signal.SIGINT])\n"
        "print('answered', '[DONE]' in ask('healthy'), 'again', bool(signal.sigpending()))\n"
    )
    process = start(*python(script), launcher=TAKE_TERMINAL, **terminal.files)
    await terminal.shows(b"ready True\r\n")
    terminal.type(b"\x03")
    await terminal.shows(b"or cut\r\n")
    assert await asyncio.to_thread(process.wait, 30) == 0
    assert terminal.screen.decode().splitlines() == [
        "ready True",
        "^Canswered True again False",
        "gateway: 1 request: none rescued or cut",
    ]


@pytest.mark.parametrize(
    ("on_ctrl_z", "stops"),
    [
        ("signal.raise_signal(signal.SIGSTOP)", True),
        ("os.kill(0, signal.SIGTSTP); signal.pthread_sigmask(signal.SIG_SETMASK, [])", True),
        ("pass", False),
    ],
    ids=["stops itself", "stops its job", "goes on"],
)
async def test_the_job_is_suspended_when_the_command_is_and_only_then(start, terminal, on_ctrl_z, stops):
    script = ASK + (
        "import signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])\n"
        "print('ready', flush=True)\n"
        f"signal.sigwait([signal.SIGTSTP]); {on_ctrl_z}\n"
        "print('answered', '[DONE]' in ask('healthy'))\n"
    )
    shell = ["bash", "-mc", '"$@" || { echo back in the shell; fg >/dev/null; }', "bash"]
    process = start(*python(script), launcher=[*TAKE_TERMINAL, *shell], **terminal.files)
    await terminal.shows(b"ready\r\n")
    terminal.type(b"\x1a")
    await terminal.shows(b"answered True\r\n")
    assert await asyncio.to_thread(process.wait, 30) == 0
    assert (b"back in the shell\r\n" in terminal.screen) == stops
