"""Who may use the gateway."""

import hashlib
import re

from gateway.config.addresses import is_loopback
from gateway.config.load import Config
from gateway.model.codes import Refusal
from gateway.model.failure import Headers
from gateway.upstream.credentials import CREDENTIAL_HEADERS, CREDENTIAL_PARAMETERS, parameter

_KEY_HEADERS = CREDENTIAL_HEADERS | {b"x-gateway-key"}
# Names that no stranger's DNS can point at this machine.
_LOCAL_HOST = re.compile(rb"(?i)([\d.]+|\[[0-9a-f:.]+\]|[\w-]+|[\w.-]+\.(localhost|internal))\.?(:\d+)?")


def _digest(key: bytes) -> bytes:
    # Looking a digest up takes the same time however much of a guess was right.
    return hashlib.sha256(key).digest()


class Access:
    def __init__(self, config: Config) -> None:
        process = config.process
        self.needs_key = bool(process.client_keys)
        self._clients = {_digest(key): name for key, name in process.client_keys.items()}
        self._origins = {origin.encode() for origin in process.allowed_origins}
        self._origin_hosts = {origin.partition(b"://")[2] for origin in self._origins}
        # Beyond loopback the gateway goes by names that it cannot know.
        self._checks_host = is_loopback(process.listen.host)
        self.refuses_web_pages = config.holds_credential and not self.needs_key

    def client_for(self, credential: bytes) -> str | None:
        if credential[:7].lower() == b"bearer ":
            credential = credential[7:].lstrip()
        return self._clients.get(_digest(credential))

    def authenticate(self, headers: Headers, query: str) -> tuple[str, Headers, str]:
        """The client's name, and the headers and the query without any client key."""
        client = None
        kept_headers, kept_pairs = [], []
        for name, value in headers:
            if name in _KEY_HEADERS and (known := self.client_for(value)):
                client = known
            else:
                kept_headers.append((name, value))
        for pair in query.split("&") if query else ():
            key, text = parameter(pair)
            if key in CREDENTIAL_PARAMETERS and (known := self.client_for(text.encode())):
                client = known
            else:
                kept_pairs.append(pair)
        if client is None:
            raise Refusal("unauthorized", "send one of GATEWAY_CLIENT_KEYS as the API key, or in x-gateway-key")
        return client, kept_headers, "&".join(kept_pairs)

    def refuse_web_pages(self, headers: dict[bytes, bytes]) -> None:
        """Any page that its user opens can send requests to a developer's own machine."""
        origin = headers.get(b"origin")
        if b"*" in self._origins or (origin is not None and origin.lower() in self._origins):
            return
        is_foreign = origin is not None or headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
        if is_foreign or self.is_rebound(headers):
            raise Refusal(
                "unauthorized",
                "this Origin or Host may not use the gateway's key: list it in GATEWAY_ALLOWED_ORIGINS, "
                "or set GATEWAY_CLIENT_KEYS",
            )

    def is_rebound(self, headers: dict[bytes, bytes]) -> bool:
        host = headers.get(b"host", b"localhost")
        return self._checks_host and not _LOCAL_HOST.fullmatch(host) and host.lower() not in self._origin_hosts
