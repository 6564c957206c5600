"""What of a header, query string or command line may reach the disk."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from seamtap.recordings.jsonvalues import well_formed

REDACTED = "REDACTED"

# Lists of what is safe, because a gateway can ask for its key under any name.
_SAFE_HEADER = re.compile(
    r"content-(type|encoding)|user-agent|retry-after|anthropic-(version|beta)"
    r"|x-(should-retry|stainless-retry-count|openai-subagent|codex-turn-metadata|vllm-priority)"
    r"|(.*[-_])?(session|thread|agent|request|conversation)[-_]id"
)
_SAFE_QUERY_KEYS = {"beta", "api-version", "stream", "limit", "order", "after", "before", "model"}

_SECRET_NAME = r"[\w.-]*?(?:key|token|secret|password|passwd|credentials?|authorization|auth|cookie)"
_SECRET_FLAG = re.compile(rf"--?{_SECRET_NAME}", re.I)
_SECRET_VARIABLE = re.compile(rf"{_SECRET_NAME}(?:_\w*)?", re.I)
_BEFORE_SECRET = (
    r"(?:key|token|secret|password|passwd|credentials?|authorization|cookie)"
    r"""["']?(?:=|:\s*)["']?(?:bearer\s+|basic\s+)?"""
    r"""|(?<![\w-])--[\w-]{0,40}?(?:key|token|secret|password)\s+["']?|\bbearer\s+"""
)
_SECRET_VALUE = re.compile(rf"""({_BEFORE_SECRET})[^\s"'&]+""", re.I)
_QUOTED_SECRET = re.compile(
    r"""((?:key|token|secret|password|authorization)["'\]]{0,2} {0,9}[=:] {0,9}["'](?:bearer )?|\bbearer )"""
    r"[\w.+/=-]{16,}",
    re.I,
)
_URL_PASSWORD = re.compile(r"(://)[^/@\s]+@")
_MIN_SECRET_LENGTH = 8  # a shorter value, such as "1" or "dummy", would match innocent text


@lru_cache(maxsize=512)
def _is_safe_header(name: str) -> bool:
    return _SAFE_HEADER.fullmatch(name) is not None


def safe_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """`headers` has lower-case names."""
    return {name: well_formed(value) for name, value in headers.items() if _is_safe_header(name)}


def safe_target(target: str) -> str:
    """A path, with its query's values hidden except for a few known keys."""
    path, mark, query = well_formed(target).partition("?")
    return path + mark + (query and "&".join(_safe_pair(*pair.partition("=")) for pair in query.split("&")))


def _safe_pair(key: str, equals: str, value: str) -> str:
    if key in _SAFE_QUERY_KEYS:
        return key + equals + value
    return f"{key}={REDACTED}" if equals else REDACTED


def is_secret_name(name: str) -> bool:
    return _SECRET_VARIABLE.fullmatch(name[:200]) is not None


def secrets_in(environment: Mapping[str, str]) -> list[str]:
    return [value for name, value in environment.items() if is_secret_name(name)]


def safe_text(text: str, secrets: Iterable[str]) -> str:
    """Hide the known `secrets`, and any value that follows a name such as api_key."""
    return _hidden(text, secrets, _SECRET_VALUE)


def without_keys(code: str, secrets: Iterable[str]) -> str:
    """As `safe_text`, for source code, where what follows `key=` is hidden only if it is a long, quoted word."""
    return _hidden(code, secrets, _QUOTED_SECRET)


def _hidden(text: str, secrets: Iterable[str], named: re.Pattern[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, REDACTED)
    return well_formed(_URL_PASSWORD.sub(rf"\1{REDACTED}@", named.sub(rf"\1{REDACTED}", text)))


def safe_command(command: Sequence[str], secrets: Sequence[str]) -> list[str]:
    return [
        REDACTED if _SECRET_FLAG.fullmatch(previous) and not word.startswith("-") else safe_text(word, secrets)
        for previous, word in zip(["", *command], command, strict=False)
    ]
