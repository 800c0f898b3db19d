"""The status page in a real browser.

Needs `chromium` on the PATH (Debian: `apt-get install chromium`) and `pip install playwright`.
Run with `pytest -m optin tests/optin/test_status_page.py`.
"""

import asyncio
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import aiohttp
import pytest

from gateway.cli.demo import SCENES
from tests.support.gateway import clean_environment, gateway_here
from tests.support.telemetry import ask, status_feed

playwright = pytest.importorskip("playwright.async_api", reason="needs playwright")
pytestmark = [pytest.mark.optin, pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")]

expect = playwright.expect
expect.set_options(timeout=20_000)
MARKUP = "<img src=x onerror=document.title=1><b>bold</b>"


@pytest.fixture
async def open_page(stack):
    """On leaving, checks that no script failed and that the page asked for nothing but itself and its feed."""
    driver = await stack.enter_async_context(playwright.async_playwright())
    browser = await stack.enter_async_context(await driver.chromium.launch(executable_path=shutil.which("chromium")))
    trouble = []

    async def open_page(url, **options):
        page = await browser.new_page(**options)
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: "attribute" in message.text and trouble.append(message.text))
        page.on("request", lambda request: request.url.startswith(f"{url}/status") or trouble.append(request.url))
        await page.goto(f"{url}/status")
        await expect(page.locator("#connection")).to_have_text("Live")
        return page

    yield open_page
    assert trouble == []


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
async def demo(http, open_page):
    """`gateway demo`, as soon as it listens. The browser is up first, so that it sees the traffic arrive."""
    address = free_address()
    command = [sys.executable, "-m", "gateway", "demo", "--listen", address]
    with subprocess.Popen(command, env=clean_environment(), stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                try:
                    (await http.get(f"http://{address}/readyz")).close()
                    break
                except aiohttp.ClientConnectionError:
                    await asyncio.sleep(0.05)
            yield SimpleNamespace(url=f"http://{address}", admin_url=f"http://{address}")
        finally:
            process.kill()


async def test_the_demos_traffic_shows_and_markup_stays_text(http, demo, open_page):
    page = await open_page(demo.url)
    # On a busy machine the demo's short clocks change some endings, so the feed says what to expect.
    incidents, finished = [], 0
    async with status_feed(http, demo) as next_snapshot:
        while finished < len(SCENES):
            snapshot = await next_snapshot()
            incidents += snapshot["incidents"]
            finished = sum(sum(route["kinds"].values()) for route in snapshot["routes"])
    assert {"rescued", "stopped", "failed"} <= {incident["kind"] for incident in incidents}
    await expect(page.locator("#incidents .tag")).to_contain_text([each["outcome"] for each in reversed(incidents)])
    await expect(page.locator("#timeline rect.stopped").first).to_be_visible()
    variables = ["GATEWAY_IDLE_TIMEOUT=1s", "GATEWAY_IDLE_TIMEOUT=1s", "GATEWAY_MAX_RESPONSE_BYTES=1MiB"]
    await expect(page.locator(".limits")).to_have_text(variables)
    await expect(page.locator("text.limit")).to_have_text(["1s", "1s", "1MiB"])
    await expect(page.locator("#plots svg:has(rect.stopped)")).to_have_count(3)

    response = await ask(http, demo, MARKUP, headers={"x-simulate": "cut", "x-request-id": f"id{MARKUP}"})
    rows = page.locator("#incidents li:visible")
    for request_id in (response.headers["x-gateway-request-id"], f"id{MARKUP}", response.headers["x-request-id"]):
        await page.fill("#search", "no such id")
        await expect(rows).to_have_count(0)
        await page.fill("#search", request_id)
        await expect(rows).to_have_count(1)
    assert (await rows.inner_text()).count(MARKUP) == 2
    assert (await page.locator("img").count(), await page.title()) == (0, "Gateway status")

    await page.click("nav a[href='#hedged']")
    await expect(page.locator("#plots")).to_contain_text("GATEWAY_ROUTES__HEDGED__HEDGE_AFTER=300ms")
    await expect(page.locator("#outcomes")).to_have_text("rescued by hedge 1")


async def test_it_asks_for_a_key_and_outlives_a_restart(http, simulator, open_page):
    key = "key-of-the-web-app"
    settings = {"upstream": simulator.url, "listen": free_address(), "client_keys": key}
    async with gateway_here(**settings) as gateway:
        await ask(http, gateway, "cut", headers={"x-gateway-key": key})
        page = await open_page(gateway.url, http_credentials={"username": "", "password": key})
        await expect(page.locator("#incidents li")).to_have_count(1)
    await expect(page.locator("#connection")).to_have_text("Reconnecting")
    async with gateway_here(**settings):
        await expect(page.locator("#connection")).to_have_text("Live")
        await expect(page.locator("#matches")).to_have_text("None so far")
        await expect(page.get_by_text("Nothing measured yet")).to_have_count(3)


async def test_it_fits_a_phone_and_follows_the_colour_scheme(http, simulator, start_gateway, open_page):
    routes = {f"routes__a_route_with_a_long_name_{number}__model": "m" for number in range(100)}
    gateway = await start_gateway(upstream=simulator.url, **routes)
    await ask(http, gateway, "m" * 500, headers={"x-simulate": "cut", "x-request-id": "i" * 500})
    backgrounds = set()
    for scheme in ("light", "dark"):
        page = await open_page(gateway.url, color_scheme=scheme, viewport={"width": 360, "height": 740})
        await page.click("nav a:last-child")
        await expect(page.locator("#route")).to_contain_text("a_route_with")
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360
        backgrounds.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
