"""The smallest request in each dialect."""

APIS = ("chat", "completions", "responses", "messages", "gemini")


def request_for(api, *, stream=True, model="m", prompt="Hello", **fields):
    """The path and the body."""
    if api == "gemini":
        action = "streamGenerateContent?alt=sse" if stream else "generateContent"
        return f"/v1beta/models/{model}:{action}", {"contents": [{"parts": [{"text": prompt}]}], **fields}
    turns = [{"role": "user", "content": prompt}]
    path, body = {
        "chat": ("/v1/chat/completions", {"messages": turns}),
        "completions": ("/v1/completions", {"prompt": prompt, "max_tokens": 1000}),
        "responses": ("/v1/responses", {"input": prompt}),
        "messages": ("/v1/messages", {"messages": turns, "max_tokens": 1000}),
    }[api]
    return path, {"model": model, "stream": stream, **body, **fields}
