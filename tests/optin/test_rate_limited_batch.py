"""A batch against a provider that rate-limits completes no fewer calls through the gateway than directly.

Needs only the test extra, and about a minute: `pytest -m optin -s tests/optin/test_rate_limited_batch.py`.
Run it on an idle machine: whichever batch is slowed down sees more of the limit's one-second windows.
"""

import asyncio
import time

import openai
import pytest

from tests.support.gateway import gateway_process

pytestmark = pytest.mark.optin
CALLS = 300


async def completed_calls(url, simulator, *, rate, stream):
    async def call(client):
        messages = [{"role": "user", "content": "Hello"}]
        try:
            answer = await client.chat.completions.create(model=f"rps={rate},words=3", messages=messages, stream=stream)
        except openai.RateLimitError:
            return False
        choices = [choice async for chunk in answer for choice in chunk.choices] if stream else answer.choices
        return choices[-1].finish_reason == "stop"

    began, earlier = time.monotonic(), simulator.request_count
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="sk-test", max_retries=8, timeout=60) as client:
        count = sum(await asyncio.gather(*[call(client) for _ in range(CALLS)]))
    way = "directly" if url == simulator.url else "through the gateway"
    requests, seconds = simulator.request_count - earlier, time.monotonic() - began
    print(f"\n{rate}/s, {stream=}, {way}: {count} of {CALLS} calls, {requests} upstream requests, {seconds:.1f} s")
    return count


@pytest.mark.parametrize(("rate", "stream"), [(10, False), (10, True), (50, False)])
async def test_the_gateway_completes_no_fewer_calls(simulator, rate, stream):
    directly = await completed_calls(simulator.url, simulator, rate=rate, stream=stream)
    await asyncio.sleep(1)  # The limit is per second, and the second batch starts with a fresh one.
    async with gateway_process(upstream=simulator.url) as gateway:
        assert await completed_calls(gateway.url, simulator, rate=rate, stream=stream) >= directly
