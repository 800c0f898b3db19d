"""What `gateway run` does for Codex, which takes its base URL from its own settings and ignores the variable."""

import contextlib
import os
import re
import subprocess
import tomllib
from collections.abc import Mapping
from pathlib import Path

from gateway.cli.destinations import Destination
from gateway.config.sources import Given

_SETTING = "openai_base_url"
_CHATGPT = "https://chatgpt.com/backend-api/codex"
_PROGRAM = re.compile(r"(.*/)?codex(@[\w.-]+)?")
_LAUNCHERS = ("npx", "bunx", "pnpx")
_LAUNCHER_OPTIONS_WITH_A_VALUE = ("-p", "--package", "--registry", "--cache", "--loglevel")
_LOG_IN_STATUS_SECONDS = 20


def invocation(command: list[str]) -> list[str]:
    """The words that start Codex, without its arguments. Empty for any other command."""
    program = 0
    if Path(command[0]).name in _LAUNCHERS:
        operands = (n for n in range(1, len(command)) if not command[n].startswith("-"))
        program = next((n for n in operands if command[n - 1] not in _LAUNCHER_OPTIONS_WITH_A_VALUE), 0)
    return command[: program + 1] if _PROGRAM.fullmatch(command[program]) else []


def destination(codex: list[str], environment: Mapping[str, str], openai: Destination) -> Destination:
    settings = Path(environment.get("CODEX_HOME") or os.path.expanduser("~/.codex"), "config.toml")
    # Codex itself says what is wrong with its file.
    with contextlib.suppress(OSError, ValueError):
        if url := tomllib.loads(settings.read_text(encoding="utf-8")).get(_SETTING):
            return Destination("codex", Given(str(url), _SETTING, str(settings)), expects_version=True)
    if not environment.get("CODEX_API_KEY") and _is_logged_in_with_chatgpt(codex, environment):
        return Destination("codex", Given(_CHATGPT, _SETTING, "default"), expects_version=True)
    return openai


def _is_logged_in_with_chatgpt(codex: list[str], environment: Mapping[str, str]) -> bool:
    """Only Codex can tell, as the log-in may be in the system's keyring."""
    try:
        status = subprocess.run(
            [*codex, "login", "status"], env=environment, input=b"", capture_output=True, timeout=_LOG_IN_STATUS_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return b"Logged in using ChatGPT" in status.stdout + status.stderr


def with_base_url(command: list[str], url: str) -> list[str]:
    start = len(invocation(command))
    return [*command[:start], "-c", f'{_SETTING}="{url}"', *command[start:]]
