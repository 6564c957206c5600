"""The upstream's URL."""

import base64
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote, urlsplit

from seamtap.recordings.errors import WrongUsage


def authority(host: str, port: int | None) -> str:
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


def tls_context(ca: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError:
        raise WrongUsage(f"{ca} is not a readable file of PEM certificates") from None


@dataclass(frozen=True)
class Address:
    tls: bool
    host: str
    port: int
    authority: str
    prefix: str  # the path before /v1
    basic_auth: str | None = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        try:
            parts = urlsplit(url.strip())
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError as error:
            raise WrongUsage(f"the upstream is not a URL: {error}") from None
        if parts.scheme not in ("http", "https") or not host or " " in host:
            raise WrongUsage("the upstream must be an http:// or https:// URL, such as http://127.0.0.1:8000")
        if parts.query or parts.fragment:
            raise WrongUsage("the upstream URL takes no query or fragment; give a key with --upstream-key")
        prefix = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%:@=,+")
        if prefix.endswith(("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses", "/v1/models")):
            raise WrongUsage("the upstream URL names an endpoint; end it at /v1 or before")
        login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        basic_auth = f"Basic {base64.b64encode(login.encode()).decode()}" if login != ":" else None
        tls = parts.scheme == "https"
        return cls(tls, host, port or (443 if tls else 80), authority(host, port), prefix, basic_auth)

    @property
    def url(self) -> str:
        """Without its password, so it can be printed and stored."""
        return f"{'https' if self.tls else 'http'}://{self.authority}{self.prefix}"
