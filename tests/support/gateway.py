"""A gateway on a real socket, in the test's own event loop or as a process."""

import asyncio
import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gateway.config import addresses
from gateway.config.addresses import BaseUrl
from gateway.config.load import load_config
from gateway.server.process import RunningGateway, running_gateway


def variables(settings):
    """`idle_timeout="1s"` and `routes__spare__model="m"` as GATEWAY_* variables."""
    return {f"GATEWAY_{name.upper()}": str(value) for name, value in settings.items()}


def config_of(**settings):
    return load_config({}, variables(settings), Path(os.devnull))


def bear_the_name_of(upstream, monkeypatch):
    """Routes get the provider's host name, while their origin, to which they connect, stays the scripted upstream."""
    host = addresses.base_url(upstream).host
    monkeypatch.setattr(addresses, "BaseUrl", lambda origin, _, path, query: BaseUrl(origin, host, path, query))


async def eventually(condition, seconds=10):
    """Waits for a state, not for a time. Returns the condition's value."""
    async with asyncio.timeout(seconds):
        while not (value := condition()):
            await asyncio.sleep(0.005)
    return value


def _request_lines(log):
    lines = [json.loads(line) for line in log.read_text().splitlines(keepends=True) if line.endswith("\n")]
    return [line for line in lines if line["event"] == "request"]


@dataclass
class Gateway:
    running: RunningGateway
    log: Path

    @property
    def url(self):
        return f"http://{self.running.address}"

    @property
    def admin_url(self):
        return f"http://{self.running.admin_address}"

    async def log_lines(self, count=1):
        """The request lines, once there are at least *count*."""
        await eventually(lambda: len(_request_lines(self.log)) >= count)
        return _request_lines(self.log)


@contextlib.asynccontextmanager
async def gateway_here(*, environment=None, timeouts=None, **settings):
    """On leaving, checks that no request hit a bug and that no buffer is still on the books."""
    config = config_of(**{"listen": "127.0.0.1:0", "drain_timeout": "0.2s", **settings})
    with tempfile.NamedTemporaryFile() as log:
        serving = running_gateway(config, environment or {}, log_descriptor=log.fileno(), timeouts=timeouts)
        async with serving as running:
            yield Gateway(running, Path(log.name))
        assert running.proxy.buffers.used_bytes == 0
        assert '"bug":' not in Path(log.name).read_text()


def clean_environment():
    """This process's variables, without any that would configure a gateway."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith(("GATEWAY_", "OTEL_")) and not name.upper().endswith("_PROXY")
    }


@dataclass
class GatewayProcess:
    process: subprocess.Popen
    url: str
    admin_url: str
    # Standard output and standard error together.
    output: Path

    def lines(self, event):
        lines = [json.loads(line) for line in self.output.read_text().splitlines(keepends=True) if line.endswith("\n")]
        return [line for line in lines if line["event"] == event]

    def sockets(self):
        """Linux only."""
        names = set()
        for descriptor in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                names.add(os.readlink(descriptor))
        return {name for name in names if name.startswith("socket:")}

    def queued_in_kernel(self):
        """Linux only. The bytes in its sockets' queues, both ways."""
        own, rows = self.sockets(), map(str.split, Path("/proc/net/tcp").read_text().splitlines()[1:])
        return sum(int(size, 16) for row in rows if f"socket:[{row[9]}]" in own for size in row[4].split(":"))

    def memory_bytes(self, field="VmRSS"):
        """Linux only. VmHWM is the peak."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) * 1024

    async def stop(self):
        """Sends SIGTERM and returns the exit status."""
        self.process.send_signal(signal.SIGTERM)
        return await asyncio.to_thread(self.process.wait, 40)


@contextlib.asynccontextmanager
async def gateway_process(*, environment=None, limits=None, **settings):
    """`gateway serve`, started in an empty directory. *limits* maps `resource.RLIMIT_*` to hard limits."""

    def set_limits():
        for which, most in limits.items():
            resource.setrlimit(which, (most, most))

    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "output")
        own = variables({"listen": "127.0.0.1:0", **settings}) | (environment or {})
        with output.open("wb") as sink:
            process = subprocess.Popen(
                [sys.executable, "-m", "gateway", "serve"],
                env=clean_environment() | own,
                cwd=directory,
                stdout=sink,
                stderr=sink,
                preexec_fn=limits and set_limits,
            )
        try:
            await eventually(lambda: "listening" in output.read_text() or process.poll() is not None, 30)
            assert process.poll() is None, output.read_text()
            started = next(json.loads(line) for line in output.read_text().splitlines() if "listening" in line)
            yield GatewayProcess(process, started["url"], started["status_page"].removesuffix("/status"), output)
        finally:
            process.kill()
            process.wait()
