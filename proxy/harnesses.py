"""Which harness a call comes from."""

import re
from functools import lru_cache

UNKNOWN = "unknown"
_PRODUCTS = {
    "claude-cli": "claude-code",
    "claude-code": "claude-code",
    "codex": "codex",
    "opencode": "opencode",
    "qwencode": "qwen-code",
    "geminicli": "gemini-cli",
    "aider": "aider",
    "openhands": "openhands",
    "cline": "cline",
    "roocode": "roo-code",
    "kilo-code": "kilo-code",
    "goose": "goose",
}
# These send only their library's User-Agent, so they are known by how their system prompts start.
_OPENINGS = {
    "aider": rb"Act as an expert (?:software developer|code analyst|architect engineer)"
    rb"|You are an expert software engineer that generates concise|\*Briefly\* summarize this partial"
    rb"|You are an expert on the AI coding tool called Aider",
    "openhands": rb"You are OpenHands",
    "mini-swe-agent": rb"You are a helpful assistant that can interact (?:multiple times )?with a computer",
}
_OPENING = re.compile(b"|".join(b"(%b)" % pattern for pattern in _OPENINGS.values()))
_OPENING_BYTES = 400
KNOWN = frozenset((*_PRODUCTS.values(), *_OPENINGS))


@lru_cache(maxsize=256)
def _product_of(user_agent: str) -> str:
    words = re.match(r"[a-z][\w.-]*(?:/[a-z]+\b)?", user_agent.lower(), re.ASCII)
    product = words[0].replace("/", "-")[:40] if words else UNKNOWN
    return next((name for start, name in _PRODUCTS.items() if product.startswith(start)), product)


def harness_of(user_agent: str, body: bytes) -> str:
    """One that is not known is named after its library, as in `openai-python`."""
    if (product := _product_of(user_agent[:200])) in KNOWN:
        return product
    found = _OPENING.search(body, 0, _OPENING_BYTES)
    return list(_OPENINGS)[found.lastindex - 1] if found and found.lastindex else product
