"""Streams one answer and prints it: the application in compose.yaml."""

import json
import os
import sys

import httpx

with httpx.stream(
    "POST",
    os.environ["OPENAI_BASE_URL"] + "/chat/completions",
    headers={"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]},
    json={"model": os.environ["MODEL"], "stream": True, "messages": [{"role": "user", "content": "Say hello."}]},
    timeout=None,  # The gateway keeps the time.
) as response:
    if response.is_error:
        sys.exit(response.read().decode())
    for line in response.iter_lines():
        if line.startswith("data: {"):
            chunk = json.loads(line.removeprefix("data: "))
            if chunk.get("error"):
                sys.exit("\n" + chunk["error"]["message"])
            for choice in chunk["choices"]:
                print(choice["delta"].get("content") or "", end="", flush=True)
    print(f"\n(attempts: {response.headers['x-gateway-attempts']})")
