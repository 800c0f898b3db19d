"""The image's pins, and the settings of every example in deploy/, through the gateway's own loader."""

import asyncio
import io
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import dotenv
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gateway.config import addresses, values
from gateway.config.load import load_config
from gateway.config.names import ALL_NAMES
from gateway.config.settings import RouteSettings
from tests.support.deployments import (
    DEPLOY,
    MANIFESTS,
    NO_ENV_FILE,
    ROOT,
    config_in_image,
    env_example_with_key,
    resources_of,
)
from tests.support.gateway import clean_environment, config_of

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
REQUIRED = {
    "runtime": PYPROJECT["project"]["dependencies"],
    "otel": PYPROJECT["project"]["optional-dependencies"]["otel"],
    "build": PYPROJECT["build-system"]["requires"],
}


def pins_of(name):
    entries = (DEPLOY / "requirements" / f"{name}.txt").read_text().replace("\\\n", "").splitlines()
    return [entry.split("--hash=") for entry in entries]


def applies(requirement, python):
    versions = {"python_version": python, "python_full_version": f"{python}.0", "sys_platform": "linux"}
    return not requirement.marker or requirement.marker.evaluate(versions)


@pytest.mark.parametrize("name", REQUIRED)
def test_every_pin_is_exact_and_hashed_and_names_no_index(name):
    for requirement, *hashes in pins_of(name):
        assert re.fullmatch(r"[\w.-]+==[\w.]+ *(;[^/]+)?", requirement)
        assert hashes and all(re.fullmatch(r"sha256:[0-9a-f]{64} *", digest) for digest in hashes)


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
@pytest.mark.parametrize("name", REQUIRED)
def test_the_pins_satisfy_pyproject(name, python):
    pins = [Requirement(entry[0]) for entry in pins_of(name) + pins_of("runtime") * (name == "otel")]
    versions = {pin.name: next(iter(pin.specifier)).version for pin in pins if applies(pin, python)}
    for wanted in map(Requirement, REQUIRED[name]):
        if applies(wanted, python):
            version = versions.get(canonicalize_name(wanted.name))
            assert version and version in wanted.specifier, f"{wanted}: run deploy/requirements/update.sh"


def test_the_image_installs_under_45_packages():
    assert len([*pins_of("runtime"), "the gateway itself"]) < 45


def test_every_variable_in_the_examples_is_a_setting():
    """The loader ignores a variable that resembles no setting, so loading alone would not show one."""
    files = [ROOT / "Dockerfile", DEPLOY / "compose.yaml", DEPLOY / ".env.example", *MANIFESTS]
    named = {name for file in files for name in re.findall(r"GATEWAY_(?:ROUTES__\w+?__)?(\w+)", file.read_text())}
    assert named and {name.lower() for name in named} <= set(ALL_NAMES)


def test_the_env_example_loads_as_it_is_and_with_every_line_switched_on(tmp_path):
    plain = load_config({}, {}, DEPLOY / ".env.example")
    assert not plain.holds_credential
    (tmp_path / ".env").write_text(env_example_with_key("sk-held").replace("#GATEWAY_", "GATEWAY_"))
    full = load_config({}, {}, tmp_path / ".env")
    assert list(full.routes.by_name) == ["default", "claude"]
    assert sorted(full.process.client_keys.values()) == ["batch", "web"]
    # The example says that the guards' values are the defaults.
    defaults = config_of(upstream="https://api.openai.com/v1", api_key="sk-held")
    for name in RouteSettings.model_fields:
        assert getattr(full.routes.default, name) == getattr(defaults.routes.default, name), name


def test_the_toml_example_loads_and_routes_as_its_comments_say(tmp_path):
    text = (DEPLOY / "gateway.example.toml").read_text()
    for secret in re.findall(r'"/run/secrets/(.+)"', text):
        (tmp_path / secret).write_text(f"key-of-{secret}\n")
    (tmp_path / "gateway.toml").write_text(text.replace("/run/secrets", str(tmp_path)))
    routes = load_config({"config": str(tmp_path / "gateway.toml")}, {}, NO_ENV_FILE).routes
    keys = [routes.for_model(model).held_key for model in ("gpt-5", "claude-opus-5", "qwen3")]
    assert keys == ["key-of-openai", "key-of-anthropic", None]
    assert [routes.by_name[name].held_key for name in routes.default.fallbacks] == ["key-of-azure"]


def compose_services(env_file):
    variables = dotenv.dotenv_values(stream=io.StringIO(env_file))
    text = (DEPLOY / "compose.yaml").read_text()
    services = yaml.safe_load(re.sub(r"\$\{(\w+):-(.*?)\}", lambda m: variables.get(m[1]) or m[2], text))["services"]
    services["gateway"]["environment"] = variables | services["gateway"]["environment"]
    return services


@pytest.mark.parametrize(
    ("env_file", "host", "key"),
    [("", "simulator", None), (env_example_with_key("sk-held"), "api.openai.com", "sk-held")],
    ids=["no key", "a key"],
)
def test_the_compose_file_loads(env_file, host, key):
    services = compose_services(env_file)
    config = config_in_image(services["gateway"]["environment"])
    assert (config.routes.default.upstream.host, config.routes.default.held_key) == (host, key)
    assert urlsplit(services["app"]["environment"]["OPENAI_BASE_URL"]).netloc == str(config.process.listen)
    grace_seconds = values.duration(services["gateway"]["stop_grace_period"])
    assert grace_seconds > config.process.drain_delay + config.process.drain_timeout + 1


def test_in_compose_the_shared_network_belongs_to_neither_the_gateway_nor_the_application():
    services = compose_services("")
    [mode] = {services[name]["network_mode"] for name in ("gateway", "app")}
    owner = mode.removeprefix("service:")
    assert owner not in ("gateway", "app")
    assert [name for name, service in services.items() if "ports" in service] == [owner]


async def run_example_app(gateway, **overrides):
    own = compose_services("")["app"]["environment"] | {"OPENAI_BASE_URL": f"{gateway.url}/v1", **overrides}
    command = [sys.executable, DEPLOY / "example_app.py"]
    return await asyncio.to_thread(
        subprocess.run, command, env=clean_environment() | own, capture_output=True, text=True
    )


async def test_the_example_application_shows_a_rescue_and_fails_on_a_cut(simulator, start_gateway):
    gateway = await start_gateway(upstream=f"{simulator.url}/v1")
    rescued, cut = await asyncio.gather(run_example_app(gateway), run_example_app(gateway, MODEL="cut"))
    assert rescued.returncode == 0
    assert rescued.stdout.startswith("Rain fell on the harbour") and rescued.stdout.endswith("(attempts: 3)\n")
    assert cut.returncode == 1 and "upstream_interrupted" in cut.stderr


def gateway_of(manifest, directory):
    """The pod, its gateway container, and that container's settings with its Secret mounted under *directory*."""
    pod = resources_of(manifest)["Deployment"]["spec"]["template"]["spec"]
    (container,) = [each for each in pod.get("initContainers", []) + pod["containers"] if each["name"] == "gateway"]
    volumes = {volume["name"]: volume["secret"] for volume in pod["volumes"]}
    mounted = {}
    for mount in container["volumeMounts"]:
        for item in volumes[mount["name"]]["items"]:
            (file := directory / item["key"]).write_text(f"secret-{item['key']}\n")
            mounted[str(Path(mount["mountPath"], item["path"]))] = str(file)
    environment = {entry["name"]: mounted.get(entry["value"], entry["value"]) for entry in container["env"]}
    return pod, container, config_in_image(environment)


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda path: path.stem)
def test_a_manifest_loads_and_agrees_with_its_own_settings(manifest, tmp_path):
    pod, container, config = gateway_of(manifest, tmp_path)
    process = config.process
    assert config.routes.default.held_key == "secret-api-key"
    assert pod["terminationGracePeriodSeconds"] > process.drain_delay + process.drain_timeout + 1
    assert values.size_limit(container["resources"]["limits"]["memory"] + "B") >= 4 * process.max_buffered_bytes
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    for probe, path in {"startupProbe": "/readyz", "readinessProbe": "/readyz", "livenessProbe": "/healthz"}.items():
        target = container[probe]["httpGet"]
        assert (target["path"], f"0.0.0.0:{ports[target['port']]}") == (path, str(process.admin_listen))


def test_the_sidecar_serves_its_own_pod_only(tmp_path):
    pod, container, config = gateway_of(DEPLOY / "kubernetes" / "sidecar.yaml", tmp_path)
    assert container in pod["initContainers"] and container["restartPolicy"] == "Always"
    assert addresses.is_loopback(config.process.listen.host)
    assert {"name": "OPENAI_BASE_URL", "value": f"http://{config.process.listen}/v1"} in pod["containers"][0]["env"]


def test_the_shared_resources_all_point_at_the_gateway(tmp_path):
    manifest = DEPLOY / "kubernetes" / "shared.yaml"
    resources, (_, container, config) = resources_of(manifest), gateway_of(manifest, tmp_path)
    deployment, service = resources["Deployment"], resources["Service"]["spec"]
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert service["selector"] == resources["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    assert resources["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert {"name": service["ports"][0]["targetPort"], "containerPort": config.process.listen.port} in container[
        "ports"
    ]
    assert config.process.client_keys
    assert config.routes.default.heartbeat_interval == 30
