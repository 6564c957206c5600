"""A seeded recording set at the scale of a paper, written through the proxy's own writer and meter."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.workloads import code, encode
from seamtap import pools
from seamtap.proxy.exchange import Exchange
from seamtap.recordings import index
from seamtap.recordings.records import Request, now
from seamtap.recordings.writer import RunWriter

HARNESSES, MODELS = ("alpha", "beta", "gamma"), ("large", "medium", "small")
BYTES_A_TOKEN = 4
_PATH = "/v1/chat/completions"
_TOOLS = [{"type": "function", "function": {"name": "bash", "description": code("tool", 2400)}}]


def _step(chance: random.Random, seed: str) -> tuple[str, str]:
    """A command and its output: 40% reads, 20% searches, 15% edits, 15% tests and 10% scripts."""
    name, size = f"src/module_{chance.randrange(40)}.py", chance.randint(200, 6100)
    kind = chance.random()
    if kind < 0.4:
        return f"sed -n '{(line := chance.randrange(900))},{line + 90}p' {name}", code(seed, size)
    if kind < 0.6:
        return f"grep -rn 'name_{chance.randrange(9999)}' src | head -60", code(seed, size)
    if kind < 0.75:
        return f"cat > {name} <<'EOF'\n{code(seed, 500)}\nEOF", ""
    if kind < 0.9:
        report = f"\nFAILED tests/test_{chance.randrange(9)}.py::test_it\n1 failed, 80 passed in {chance.random():.2f}s"
        return "python -m pytest -x -q", code(seed, size) + report
    return f"python scripts/probe.py {chance.randrange(9999)}", code(seed, size)


def _stream(message: dict[str, Any], prompt: int) -> Iterator[bytes]:
    """As vLLM sends it: a chunk for each token, each with the usage so far."""

    def pieces(text: str) -> list[str]:
        return [text[at : at + BYTES_A_TOKEN] for at in range(0, len(text), BYTES_A_TOKEN)]

    deltas: list[dict[str, Any]] = [{"content": piece} for piece in pieces(message["content"])]
    for call in message.get("tool_calls", ()):
        deltas.append(
            {"tool_calls": [{"index": 0, "id": call["id"], "type": "function", "function": {"name": "bash"}}]}
        )
        deltas += [
            {"tool_calls": [{"index": 0, "function": {"arguments": piece}}]}
            for piece in pieces(call["function"]["arguments"])
        ]
    head = {"id": f"chatcmpl-{prompt:032x}", "object": "chat.completion.chunk", "created": 1790000000, "model": "m"}
    for count, delta in enumerate([*deltas, {}], 1):
        usage = {"prompt_tokens": prompt, "total_tokens": prompt + count, "completion_tokens": count}
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None if delta else "stop"}
        yield b"data: %b\n\n" % encode(head | {"choices": [choice], "usage": usage})
    yield b"data: %b\n\ndata: [DONE]\n\n" % encode(head | {"choices": [], "usage": usage})


def _write_call(writer: RunWriter, history: list[msgspec.Raw], message: dict[str, Any], is_streamed: bool) -> None:
    body = encode({"model": "m", "messages": history, "tools": _TOOLS, "stream": is_streamed})
    request = Request(writer.next_call, now(), "POST", _PATH, "chat", {}, writer.pool.store(body)[0], "m", is_streamed)
    if is_streamed:
        request.edits = ["include_usage", "continuous_usage_stats"]
        options = b',"stream_options":{"include_usage":true,"continuous_usage_stats":true}}'
        request.forwarded = writer.pool.store(body[:-1] + options)[0]
    writer.request(request)
    prompt = len(body) // BYTES_A_TOKEN
    usage = {"prompt_tokens": prompt, "completion_tokens": len(encode(message)) // BYTES_A_TOKEN}
    whole = {"model": "m", "choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": usage}
    exchange = Exchange(request, 1 << 27, itertools.count(0, 0.5).__next__)
    exchange.begin(200, {"content-type": "text/event-stream" if is_streamed else "application/json"})
    exchange.feed(b"".join(_stream(message, prompt)) if is_streamed else encode(whole))
    exchange.flush()
    writer.response(exchange.record("finished"))


def _write_run(job: tuple[Path, int]) -> None:
    root, number = job
    chance = random.Random(number)
    task, (harness, model) = number // 9, divmod(number % 9, 3)
    calls = 20 + number * 37 % 128 - (number % 9 == 0 and number < 1692)  # 150,000 in all
    loop_from = chance.randrange(calls) if chance.random() < 0.15 else calls
    opening = {"system": code(harness, 8000), "user": code(f"task {task}", 2000)}
    history = [msgspec.Raw(encode({"role": role, "content": text})) for role, text in opening.items()]
    with RunWriter(root, f"run-{number:04}") as writer:
        writer.start({"harness": HARNESSES[harness], "model": MODELS[model], "task": f"task-{task:03}"}, {})
        command = output = ""
        for turn in range(calls):
            seed = f"{number}-{turn}"
            if not loop_from < turn < loop_from + 12:
                command, output = _step(chance, seed)
            message: dict[str, Any] = {"role": "assistant", "content": code(f"{seed} thought", 400)}
            if turn < calls - 1:
                function = {"name": "bash", "arguments": encode({"command": command}).decode()}
                message["tool_calls"] = [{"id": f"call_{seed}", "type": "function", "function": function}]
            _write_call(writer, history, message, number % 2 == 0)
            result = encode({"returncode": int("pytest" in command), "output": output}).decode()
            history.append(msgspec.Raw(encode(message)))
            history.append(msgspec.Raw(encode({"role": "tool", "tool_call_id": f"call_{seed}", "content": result})))
        ease = random.Random(task).random() + 0.1 * (2 - harness - model) - 0.2 * (loop_from < calls)
        writer.grade("benchmark", chance.random() < ease)


def generate(root: Path, runs: int) -> None:
    """With its index, as a proxy would leave it."""
    root.mkdir()
    with pools.for_runs() as pool:
        list(pool(_write_run, [(root, number) for number in range(runs)]))
    index.refresh(root)
