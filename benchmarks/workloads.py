"""Seeded agent traffic. The text is Python source, so it escapes and compresses as real prompts do."""

import base64
import random
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec

TURNS = 60
CHUNKS = 300
History = Literal["verbatim", "new system prompt", "old results elided"]
encode = msgspec.json.encode


@cache
def _library() -> str:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "\n".join(module.read_text(errors="replace") for module in modules)


def code(seed: object, length: int) -> str:
    start = random.Random(str(seed)).randrange(len(_library()) - length)
    return _library()[start : start + length]


def model_turn(seed: str) -> dict[str, Any]:
    call = {"name": "bash", "arguments": encode({"command": code(f"{seed} command", 120)}).decode()}
    calls = [{"id": f"call_{seed}", "type": "function", "function": call}]
    return {"role": "assistant", "content": code(seed, 400), "tool_calls": calls}


def conversation(name: str, turns: int = TURNS, scale: int = 1, history: History = "verbatim") -> Iterator[bytes]:
    """One request a turn, each resending those before it. By default they average about 105 KB."""
    sizes = random.Random(name)
    parameters = {"type": "object", "properties": {"command": {"type": "string"}}}
    tools = [
        {"type": "function", "function": {"name": tool, "description": code(tool, 600), "parameters": parameters}}
        for tool in ("bash", "read", "edit", "grep")
    ]
    system = code("system", 4000 * scale)
    messages = [
        encode({"role": "system", "content": system}),
        encode({"role": "user", "content": code(name, 2000 * scale)}),
    ]
    for turn in range(turns):
        if history == "new system prompt":
            messages[0] = encode({"role": "system", "content": f"This is turn {turn}.\n{system}"})
        if history == "old results elided" and turn > 5:
            messages[-11] = encode({"role": "tool", "tool_call_id": f"call_{name}-{turn - 6}", "content": "(elided)"})
        yield encode(
            {"model": "m", "messages": [*map(msgspec.Raw, messages)], "tools": tools, "user": f"{name}-{turn}"}
        )
        result = code(f"{name}-{turn} result", sizes.randint(200, 4600) * scale)
        messages.append(encode(model_turn(f"{name}-{turn}")))
        messages.append(encode({"role": "tool", "tool_call_id": f"call_{name}-{turn}", "content": result}))


def stream(name: str, pause: float, asks_usage: bool = True) -> bytes:
    """A request for a stream with `pause` seconds between its chunks."""
    options = {"stream_options": {"include_usage": True}} if asks_usage else {}
    messages = [{"role": "user", "content": code(name, 2000)}]
    return encode({"model": "m", "messages": messages, "stream": True, **options, "pause": pause, "user": name})


def image(name: str, megabytes: int) -> bytes:
    """A request of that size, nearly all of it a picture that no run has seen and that does not compress."""
    picture = base64.b64encode(random.Random(name).randbytes(megabytes * 750_000)).decode()
    content = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture}"}}]
    return encode({"model": "m", "messages": [{"role": "user", "content": content}], "user": name})
