"""Where `gateway run` sends a command's requests."""

import os
from pathlib import Path

import ollama
import pytest

from gateway.cli import codex
from gateway.cli.destinations import OPENAI, destinations, ollama_url, plan, proxy_exemption
from gateway.config.addresses import Address, base_url
from gateway.config.settings import SettingsError
from gateway.config.sources import read_sources
from tests.support.gateway import variables


def planned(environment=None, flags=None, **settings):
    environment = (environment or {}) | variables(settings)
    config, paths = plan(read_sources(flags or {}, environment, Path(os.devnull)), destinations(environment))
    return config.routes.by_name, list(paths.values())


def test_with_no_variables_each_goes_to_its_provider():
    routes, paths = planned()
    assert paths == ["/openai/v1", "/anthropic", "/gemini", "/ollama"]
    assert [route.upstream.host for route in routes.values()] == [
        "api.openai.com",
        "api.anthropic.com",
        "generativelanguage.googleapis.com",
        "127.0.0.1",
    ]


def test_a_base_url_without_a_path_gains_none():
    assert planned({OPENAI: "https://llm.example"})[1][0] == "/openai"


def test_the_default_route_takes_only_what_was_bound_for_its_upstream():
    routes, paths = planned(upstream="https://api.anthropic.com/v1", api_key="held", model="m")
    assert paths == ["/openai/v1", "", "/gemini", "/ollama"]
    assert (routes["openai"].api_key, routes["openai"].model) == (None, None)


def test_the_upstream_flag_takes_everything():
    assert planned({OPENAI: "https://llm.example"}, {"upstream": "ollama"})[1] == ["/v1", "", "", ""]


def test_the_routes_can_be_given_settings():
    routes, _ = planned(routes__anthropic__max_attempts=5, routes__openai__upstream="openrouter")
    assert (routes["anthropic"].max_attempts, routes["anthropic"].upstream.host) == (5, "api.anthropic.com")
    assert routes["openai"].upstream.host == "openrouter.ai"


def test_a_bad_variable_is_named():
    with pytest.raises(SettingsError, match=r"^OPENAI_BASE_URL \(environment\): use a base URL"):
        planned({OPENAI: "localhost:1"})


@pytest.mark.parametrize(
    "host", ["", ":5", "box", "box:5", "box/a/", "http://box", "https://box/a", "https://box:5", "[::1]", "[::1]:5/a"]
)
def test_ollama_host_is_read_as_its_client_reads_it(host):
    assert base_url(ollama_url(host)) == base_url(str(ollama.Client(host)._client.base_url))


@pytest.mark.parametrize("host", ["0.0.0.0", "0.0.0.0:11434", "http://0.0.0.0:11434", "::", "[::]:11434"])
def test_an_ollama_that_listens_everywhere_is_on_this_machine(host):
    assert ollama_url(host) == "http://127.0.0.1:11434"


@pytest.mark.parametrize(
    ("environment", "exempt"),
    [
        ({}, None),
        ({"ALL_PROXY": "p", "no_proxy": "*"}, None),
        ({"http_proxy": "p"}, "127.0.0.1"),
        ({"HTTP_PROXY": "p", "NO_PROXY": "a,b"}, "a,b,127.0.0.1"),
    ],
)
def test_the_gateway_is_exempt_from_a_proxy(environment, exempt):
    expected = {"no_proxy": exempt, "NO_PROXY": exempt} if exempt else {}
    assert proxy_exemption(environment, Address("127.0.0.1", 1)) == expected


@pytest.mark.parametrize(
    ("command", "invocation"),
    [
        ("/opt/codex exec hi", "/opt/codex"),
        ("npx -y @openai/codex@latest hi", "npx -y @openai/codex@latest"),
        ("npx -p @openai/codex codex exec hi", "npx -p @openai/codex codex"),
        ("bunx --package=@openai/codex codex", "bunx --package=@openai/codex codex"),
        ("npx --registry http://127.0.0.1/codex @openai/codex", "npx --registry http://127.0.0.1/codex @openai/codex"),
        ("man codex", ""),
        ("npx eslint src/codex", ""),
        ("npx -y another-agent -p codex", ""),
        ("npx --help", ""),
    ],
)
def test_codex_is_recognised(command, invocation):
    assert codex.invocation(command.split()) == invocation.split()
