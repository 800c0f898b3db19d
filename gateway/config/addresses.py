"""Where the gateway listens and where its upstreams are. As with other values, an error never quotes its input."""

import re
from dataclasses import dataclass, field
from ipaddress import ip_address
from urllib.parse import urlsplit

_ENDPOINTS = ("/completions", "/responses", "/v1/messages", "/embeddings", "generatecontent")

PROVIDERS = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com",
    "gemini": "https://generativelanguage.googleapis.com",
    "openrouter": "https://openrouter.ai/api/v1",
    "ollama": "http://127.0.0.1:11434/v1",
}


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def from_this_machine(self) -> "Address":
        """Where to connect, to reach what listens here."""
        return Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host), self.port)


def address(text: str) -> Address:
    match = re.fullmatch(r"(?:http://)?(?:(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]*)):)?(\d{1,5})/?", text.lower())
    if not match or int(match[3]) > 65535:
        raise ValueError("use host:port, such as 127.0.0.1:8080 or [::]:8080")
    return Address(match[1] or match[2] or "127.0.0.1", int(match[3]))


@dataclass(frozen=True, slots=True)
class BaseUrl:
    origin: str
    host: str
    path: str
    query: str = field(repr=False)

    def __str__(self) -> str:
        return self.origin + self.path + ("?…" if self.query else "")


def base_url(text: str) -> BaseUrl:
    advice = f"use a base URL such as http://localhost:8000/v1, or one of {', '.join(PROVIDERS)}"
    try:
        url = urlsplit(PROVIDERS.get(text.lower(), text))
        port = url.port
        host = (url.hostname or "").encode("idna").decode()
    except ValueError:
        raise ValueError(advice) from None
    default_port = {"http": 80, "https": 443}.get(url.scheme)
    is_well_formed = re.fullmatch(r"[\w.:-]+", host) and re.fullmatch(r"[!-~]*", url.path + url.query)
    if not (default_port and is_well_formed) or port == 0:
        raise ValueError(advice)
    if re.search(r",https?://", url.path):
        raise ValueError("use one URL; give each further one a route of its own, and list those in FALLBACKS")
    if url.username or url.password:
        raise ValueError("move the credentials out of the URL, into API_KEY or HEADERS")
    path = url.path.rstrip("/")
    if path.lower().endswith(_ENDPOINTS):
        raise ValueError("use the base URL, without the endpoint that the SDK appends")
    authority = str(Address(host, port or default_port)).removesuffix(f":{default_port}")
    return BaseUrl(f"{url.scheme}://{authority}", host, path, url.query)
