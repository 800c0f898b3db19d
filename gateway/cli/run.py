"""Runs a command through a gateway that lives as long as the command does."""

import argparse
import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping
from typing import BinaryIO

import uvloop

from gateway.cli import ENV_FILE, codex, flags_of
from gateway.cli.destinations import OPENAI, destinations, plan, proxy_exemption
from gateway.cli.serve import settle_in
from gateway.config.load import Config
from gateway.config.settings import DEFAULT_ROUTE, SettingsError
from gateway.config.sources import read_sources
from gateway.server.process import running_gateway

_CODEX = "codex"
# A terminal, or the shell in it, sends these to the command as well.
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGCONT)
_PASSED_ON = (*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# As a shell reports them.
_NOT_EXECUTABLE, _NOT_FOUND, _KILLED_BY_SIGNAL = 126, 127, 128


def run(arguments: argparse.Namespace) -> int:
    command, environment = arguments.words[arguments.words[:1] == ["--"] :], arguments.environment
    if not command:
        raise SettingsError("name the command to run, as in `gateway run -- claude`")
    wanted = destinations(environment)
    if invocation := codex.invocation(command):
        wanted[_CODEX] = codex.destination(invocation, environment, wanted[OPENAI])
    config, paths = plan(read_sources(flags_of(arguments), environment, ENV_FILE), wanted)
    if config.routes.default and not {"", "/v1"} & set(paths.values()):
        unused = config.given[DEFAULT_ROUTE]["pool" if config.routes.default.pool else "upstream"]
        _say(f"{unused} is not where the command's requests go; give it as a flag to send them there")
    try:
        log = open(arguments.log_file or os.devnull, "ab")  # noqa: SIM115
    except OSError as error:
        raise SettingsError(f"--log-file: cannot write the file: {error.strerror}") from None
    with log:
        status = uvloop.run(_run(command, environment, config, paths, log))
    if status == -signal.SIGINT:
        # A shell leaves a loop on Ctrl-C only if its command died of that signal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return status if status >= 0 else _KILLED_BY_SIGNAL - status


async def _run(
    command: list[str], environment: Mapping[str, str], config: Config, paths: Mapping[str, str], log: BinaryIO
) -> int:
    async with running_gateway(config, environment, log_descriptor=log.fileno()) as gateway:
        address = gateway.address.from_this_machine()
        urls = {key: f"http://{address}{path}" for key, path in paths.items()}
        if _CODEX in urls:
            command = codex.with_base_url(command, urls.pop(_CODEX))
        redirected = {**environment, **urls, **proxy_exemption(environment, address)}
        signals = _catch_signals()
        try:
            # The gateway's own descriptors close on exec; those that the caller opened are the command's.
            child = subprocess.Popen(command, env=redirected, close_fds=False)
        except OSError as error:
            _say(f"cannot run {command[0]}: {error.strerror}")
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        passing_on = asyncio.create_task(_pass_on(signals, child))
        settle_in(gateway)
        status = await asyncio.to_thread(_wait_for, child)
        passing_on.cancel()
        gateway.hurry.set()
    _say(_what_happened(gateway.proxy.telemetry.status.requests.total))
    return status


def _wait_for(child: subprocess.Popen[bytes]) -> int:
    """The shell sees only the gateway, which therefore is suspended when the command is, and not before."""
    while os.WIFSTOPPED(status := os.waitpid(child.pid, os.WUNTRACED)[1]):
        if _has_the_keyboard():
            signal.raise_signal(signal.SIGSTOP)
    child.returncode = os.waitstatus_to_exitcode(status)
    return child.returncode


def _catch_signals() -> asyncio.Queue[int]:
    """One that is ignored, as under `nohup`, stays so, and the command inherits that."""
    caught: asyncio.Queue[int] = asyncio.Queue()
    for number in _PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, caught.put_nowait, number)
    return caught


async def _pass_on(signals: asyncio.Queue[int], child: subprocess.Popen[bytes]) -> None:
    while number := await signals.get():
        if number not in _FROM_KEYBOARD or not _has_the_keyboard():
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, number)


def _has_the_keyboard() -> bool:
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _what_happened(requests: Mapping[tuple[str, str], int]) -> str:
    """*requests* are counted by their kind, and by their rescue or outcome."""
    # Codex asks for a WebSocket first, and goes on without one.
    counts = Counter({key: count for key, count in requests.items() if key[1] != "upgrade_unsupported"})
    if not (total := counts.total()):
        return "no request came through the gateway"
    parts = []
    for kind, word in (("rescued", "rescued"), ("stopped", "cut"), ("failed", "failed")):
        if causes := {cause: count for (of, cause), count in counts.most_common() if of == kind}:
            listed = ", ".join(f"{count} {cause}" for cause, count in causes.items())
            parts.append(f"{sum(causes.values())} {word} ({listed})")
    return f"{total} request{'s' * (total != 1)}: {', '.join(parts) or 'none rescued or cut'}"


def _say(line: str) -> None:
    # The command's exit status counts even if its terminal or pipe has gone.
    with contextlib.suppress(OSError):
        os.write(sys.stderr.fileno(), os.fsencode(f"gateway: {line}\n"))
