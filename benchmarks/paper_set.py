"""A seeded recording set at the scale of a paper, written through the proxy's own writer and meter."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path

import msgspec

from benchmarks.shapes import BYTES_A_TOKEN, SHAPES, Turn
from benchmarks.workloads import code, encode
from seamtap import pools
from seamtap.proxy.exchange import Exchange
from seamtap.recordings import index
from seamtap.recordings.records import Api, Request, now
from seamtap.recordings.writer import RunWriter

HARNESSES, MODELS = ("alpha", "beta", "gamma"), ("large", "medium", "small")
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


def write_call(writer: RunWriter, api: Api, history: list[msgspec.Raw], turn: Turn, is_streamed: bool) -> None:
    path, system, key = SHAPES[api][:3]
    apart = {system: history[0]} if system else {}
    body = encode({"model": "m", **apart, key: history[bool(system) :], "tools": _TOOLS, "stream": is_streamed})
    request = Request(writer.next_call, now(), "POST", path, api, {}, writer.pool.store(body)[0], "m", is_streamed)
    if is_streamed and api == "chat":
        request.edits = ["include_usage", "continuous_usage_stats"]
        options = b',"stream_options":{"include_usage":true,"continuous_usage_stats":true}}'
        request.forwarded = writer.pool.store(body[:-1] + options)[0]
    writer.request(request)
    prompt = len(body) // BYTES_A_TOKEN
    exchange = Exchange(request, 1 << 27, itertools.count(0, 0.5).__next__)
    exchange.begin(200, {"content-type": "text/event-stream" if is_streamed else "application/json"})
    exchange.feed(
        b"".join(SHAPES[api].stream(turn, prompt)) if is_streamed else encode(SHAPES[api].whole(turn, prompt))
    )
    exchange.flush()
    writer.response(exchange.record("finished"))


def opening(api: Api, system: str, task: str) -> list[msgspec.Raw]:
    first = system if SHAPES[api].system else {"role": "system", "content": system}
    return [msgspec.Raw(encode(each)) for each in (first, {"role": "user", "content": task})]


def turns(api: Api, name: str, count: int, loop_from: int, history: list[msgspec.Raw]) -> Iterator[Turn]:
    """After each turn, it and its result are added to `history`."""
    chance, command, output = random.Random(name), "", ""
    for number in range(count):
        seed = f"{name}-{number}"
        if not loop_from < number < loop_from + 12:
            command, output = _step(chance, seed)
        turn = Turn(code(f"{seed} thought", 400), f"call_{seed}", command if number < count - 1 else None)
        yield turn
        result = encode({"returncode": int("pytest" in command), "output": output}).decode()
        history += (msgspec.Raw(encode(each)) for each in SHAPES[api].echo(turn, result))


def _write_run(job: tuple[Path, int, int]) -> None:
    root, number, calls = job
    chance = random.Random(number)
    task, (harness, model) = number // 9, divmod(number % 9, 3)
    calls = calls or 20 + number * 37 % 128 - (number % 9 == 0 and number < 1692)  # 150,000 in all
    loop_from = chance.randrange(calls) if chance.random() < 0.15 else calls
    api = list(SHAPES)[harness]
    history = opening(api, code(harness, 8000), code(f"task {task}", 2000))
    with RunWriter(root, f"run-{number:04}") as writer:
        writer.start({"harness": HARNESSES[harness], "model": MODELS[model], "task": f"task-{task:03}"}, {})
        for turn in turns(api, str(number), calls, loop_from, history):
            write_call(writer, api, history, turn, number % 2 == 0)
        ease = random.Random(task).random() + 0.1 * (2 - harness - model) - 0.2 * (loop_from < calls)
        writer.grade("benchmark", chance.random() < ease)


def generate(root: Path, runs: int, calls_each: int = 0) -> None:
    """With its index, as a proxy would leave it."""
    root.mkdir()
    with pools.for_runs() as pool:
        list(pool(_write_run, [(root, number, calls_each) for number in range(runs)]))
    index.refresh(root)
