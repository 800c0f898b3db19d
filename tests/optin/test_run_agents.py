"""The real Codex CLI and Claude Code under `gateway run`. See test_coding_agents.py for how to run these."""

import asyncio
import base64
import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from gateway.cli import codex
from gateway.cli.destinations import OPENAI, destinations
from gateway.simulator.behaviour import Behaviour
from gateway.simulator.script import whole_answer
from tests.support.deployments import ROOT

pytestmark = pytest.mark.optin

ANSWER = "".join(text for _, text in whole_answer(Behaviour()))
QUIET_CODEX = (
    'model = "gpt-5.5"\ncheck_for_update_on_startup = false\nanalytics.enabled = false\nfeedback.enabled = false\n'
)
CODEX = ["codex", "exec", "--skip-git-repo-check", "Hello"]
COMMANDS = {
    "codex": CODEX,
    "codex with a setting": [*CODEX, "-c", "model=gpt-5.4"],
    "claude": ["claude", "--print", "Hello"],
}


@pytest.fixture
def environment(tmp_path):
    if not (shutil.which("codex") and shutil.which("claude")):
        pytest.skip("codex and claude are not both on PATH")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("needs a network namespace that has only loopback")
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(QUIET_CODEX)
    quiet = dict.fromkeys(("DO_NOT_TRACK", "DISABLE_TELEMETRY", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"), "1")
    places = {"HOME": str(tmp_path), "CODEX_HOME": str(tmp_path / ".codex"), "PYTHONPATH": str(ROOT)}
    return {"PATH": os.environ["PATH"], **places, **quiet}


async def run(command, environment):
    words = [sys.executable, "-m", "gateway", "run", "--", *command]
    return await asyncio.to_thread(
        subprocess.run,
        words,
        env=environment,
        cwd=environment["HOME"],
        input="",
        capture_output=True,
        text=True,
        timeout=80,
    )


def log_in_with_chatgpt(home):
    claims = {"email": "user@example.com", "exp": 2**32, "https://api.openai.com/auth": {"chatgpt_plan_type": "plus"}}
    token = "e30." + base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=") + ".c2ln"
    tokens = {"id_token": token, "access_token": token, "refresh_token": "r", "account_id": "a"}
    (home / ".codex/auth.json").write_text(json.dumps({"tokens": tokens, "last_refresh": "2099-01-01T00:00:00Z"}))


@pytest.mark.parametrize("agent", COMMANDS)
async def test_a_failure_is_rescued_with_no_set_up(environment, simulator, agent):
    flaky = f"{simulator.url}/sim/error,after=0,times=1"
    keys = {"CODEX_API_KEY": "sk-test", "ANTHROPIC_API_KEY": "sk-test"}
    result = await run(COMMANDS[agent], environment | keys | {OPENAI: f"{flaky}/v1", "ANTHROPIC_BASE_URL": flaky})
    assert (result.returncode, result.stdout.strip()) == (0, ANSWER), result.stderr
    assert "1 rescued (1 retry)" in result.stderr.splitlines()[-1]


async def test_codex_goes_where_its_own_settings_pointed(environment, simulator, dead_url, tmp_path):
    (tmp_path / ".codex/config.toml").write_text(f'openai_base_url = "{simulator.url}/v1"\n{QUIET_CODEX}')
    log_in_with_chatgpt(tmp_path)
    result = await run(CODEX, environment | {OPENAI: dead_url})
    assert (result.returncode, result.stdout.strip()) == (0, ANSWER), result.stderr
    assert "no request" not in result.stderr.splitlines()[-1]


def test_a_chatgpt_log_in_is_bound_for_chatgpt(environment, tmp_path):
    def host(**more):
        return codex.destination(["codex"], environment | more, destinations({})[OPENAI]).upstream.text

    assert host() == "openai"
    log_in_with_chatgpt(tmp_path)
    assert (host(), host(CODEX_API_KEY="sk-test")) == ("https://chatgpt.com/backend-api/codex", "openai")
