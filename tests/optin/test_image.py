"""Builds the Dockerfile, and runs the image's own command as its own user: as process 1, on a read-only root.

Needs Linux, root, `buildah`, `unshare` and a package index. No container engine is used.

    pytest -m optin -s tests/optin/test_image.py

BASE_IMAGE replaces the Dockerfile's base. With no image registry at hand, it can be a directory:

    debootstrap --variant=minbase --include=python3,python3-venv,python-is-python3,ca-certificates bookworm /tmp/base
    BASE_IMAGE=/tmp/base pytest -m optin -s tests/optin/test_image.py

If SSL_CERT_FILE is set, pip trusts that file during the build.
"""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

import openai
import pytest

from tests.support.deployments import ROOT
from tests.support.gateway import eventually, variables

pytestmark = [pytest.mark.optin, pytest.mark.timeout(900)]

ENTER_READ_ONLY = """
root=$1 user=$2; shift 2
mount --bind -o ro "$root" "$root" && mount -t proc proc "$root/proc" &&
exec "$(command -v chroot)" --userspec="$user" --groups="" "$root" env -i "$@"
"""


@dataclass
class Image:
    root: Path
    config: dict

    def command(self, words, **settings):
        environment = [*self.config["Env"], *map("=".join, variables(settings).items())]
        isolate = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-c", ENTER_READ_ONLY, "sh"]
        return [*isolate, self.root, self.config["User"], *environment, *words]

    def run(self, *words, **settings):
        return subprocess.run(self.command(words, **settings), capture_output=True, text=True)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    if not (shutil.which("buildah") and shutil.which("unshare") and os.geteuid() == 0):
        pytest.skip("needs buildah, unshare and root")
    storage = tmp_path_factory.mktemp("buildah")

    def buildah(*arguments):
        command = ["buildah", "--root", storage / "root", "--runroot", storage / "run", "--storage-driver=vfs"]
        environment = {"PATH": os.environ["PATH"], "BUILDAH_ISOLATION": "chroot"}
        return subprocess.check_output([*command, *arguments], env=environment, text=True).strip()

    options = []
    if base := os.environ.get("BASE_IMAGE"):
        if Path(base).is_dir():
            buildah("add", container := buildah("from", "scratch"), base, "/")
            buildah("config", "--env", "PATH=/usr/local/bin:/usr/bin:/bin", container)
            buildah("commit", "--quiet", "--rm", container, base := "localhost/base")
        options += ["--build-arg", f"BASE_IMAGE={base}"]
    if certificates := os.environ.get("SSL_CERT_FILE"):
        (storage / "pip.conf").write_text("[global]\ncert = /run/build.crt\n")
        options += ["-v", f"{certificates}:/run/build.crt:ro", "-v", f"{storage}/pip.conf:/etc/pip.conf:ro"]

    def build_image(*arguments):
        # The OCI format has no health check.
        print(buildah("build", "--format=docker", "--tag=localhost/gateway", *options, *arguments, ROOT)[-2000:])
        config = json.loads(buildah("inspect", "--type=image", "localhost/gateway"))["Docker"]["config"]
        return Image(Path(buildah("mount", buildah("from", "localhost/gateway"))), config)

    yield build_image
    shutil.rmtree(storage)


@pytest.fixture(scope="module")
def image(build):
    return build()


def installed(image):
    """The number of packages, and their size in MB with bytecode."""
    environment = image.root / "opt/gateway"
    files = [file for file in environment.glob("lib/**/*") if file.is_file()]
    count, size = len(list(environment.glob("lib/*/site-packages/*.dist-info"))), sum(f.stat().st_size for f in files)
    print(f"\n{count} packages, {size / 1e6:.1f} MB")
    return count, size / 1e6


@contextlib.asynccontextmanager
async def serving(image, log, **settings):
    """Yields the container and the gateway's process id outside it."""
    command = image.command(image.config["Entrypoint"] + image.config["Cmd"], **settings)
    with log.open("w") as sink, subprocess.Popen(command, stdout=sink, stderr=sink) as container:
        pid = None
        try:
            await eventually(lambda: "listening" in log.read_text() or container.poll() is not None, 60)
            assert container.poll() is None, log.read_text()
            pid = int(Path(f"/proc/{container.pid}/task/{container.pid}/children").read_text())
            yield container, pid
        finally:
            # Changing user has cleared the signal that --kill-child relies on.
            if pid and container.poll() is None:
                os.kill(pid, signal.SIGKILL)
            container.kill()


def test_the_dependencies_stay_under_45_packages_and_100_mb(image):
    count, megabytes = installed(image)
    assert 0 < count < 45 and 0 < megabytes < 100


def test_the_root_is_read_only_in_these_tests(image):
    assert "Read-only file system" in image.run("touch", "/tmp/file").stderr


def test_the_image_refuses_to_offer_a_held_key_to_anyone(image):
    result = image.run("gateway", "check", upstream="http://127.0.0.1:1", api_key="sk-held")
    assert result.returncode == 2 and "GATEWAY_CLIENT_KEYS" in result.stderr


async def test_the_image_streams_reports_its_health_and_drains(image, simulator, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        listen = f"127.0.0.1:{reserved.getsockname()[1]}"
    settings = {"upstream": simulator.url, "listen": listen, "drain_timeout": "10s"}
    kind, *health_check = image.config["Healthcheck"]["Test"]
    assert kind == "CMD" and image.run(*health_check, **settings).returncode == 1

    async def text_of(stream):
        return "".join([choice.delta.content or "" async for chunk in stream for choice in chunk.choices])

    async with (
        serving(image, tmp_path / "log", **settings) as (container, pid),
        openai.AsyncOpenAI(base_url=f"http://{listen}/v1", api_key="sk-test", max_retries=0) as client,
    ):
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        assert "0" not in status["Uid"].split() + status["Gid"].split()
        assert status["NSpid"].split()[-1] == "1"
        assert image.run(*health_check, **settings).returncode == 0

        def ask(model):
            return client.chat.completions.create(model=model, messages=[], stream=True)

        whole = await text_of(await ask("healthy"))
        assert len(whole.split()) == 24
        stalled, slow = await ask("stall"), await ask("pace=100ms")
        os.kill(pid, signal.SIGTERM)
        assert await text_of(slow) == whole
        assert image.run(*health_check, **settings).returncode == 1
        with pytest.raises(openai.APIError, match="shutting_down"):
            await text_of(stalled)
        assert await asyncio.to_thread(container.wait, 30) == 0


def test_the_otel_extra_is_a_build_argument(image, build):
    traced = build("--build-arg", "EXTRA=otel")
    check = ("python", "-c", "import gateway.telemetry.traces")
    assert (image.run(*check).returncode, traced.run(*check).returncode) == (1, 0)
    assert installed(traced)[1] < 100
