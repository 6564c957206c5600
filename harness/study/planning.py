"""Which trials a study has, in what order, and whether a set of recordings can continue it."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from seamtap.recordings.errors import TooLarge
from seamtap.recordings.names import slug
from seamtap.recordings.plan import Protocol, Trial

MAX_TRIALS = 200_000


def _shuffled(items: Sequence[Any], *salt: object) -> list[Any]:
    return sorted(items, key=lambda item: hashlib.sha256(repr((*salt, item)).encode()).digest())


def fair_order(protocol: Protocol, starts: Sequence[tuple[str, str | None]], taken: set[str]) -> list[Trial]:
    """Trials for each start, which is a task and perhaps a run to inherit from.

    All candidates take one start before any takes the next, and who goes first rotates. So a server that warms up or
    slows down, or a study that is cut short, favours none.
    """
    candidates = [(harness.name, model.name) for harness in protocol.harnesses for model in protocol.models]
    if len(candidates) * len(starts) * protocol.repetitions > MAX_TRIALS:
        raise TooLarge(f"the study has over {MAX_TRIALS:,} trials; split it")
    candidates, trials, blocks = _shuffled(candidates, protocol.seed), [], itertools.count()
    taken = {name.lower() for name in taken}  # some file systems ignore case
    for repetition in range(1, protocol.repetitions + 1):
        for task, source in _shuffled(starts, protocol.seed, repetition):
            turn = next(blocks)
            for place in range(len(candidates)):
                harness, model = candidates[(turn + place) % len(candidates)]
                pair = ("residual", "clean") if (turn + place) % 2 else ("clean", "residual")
                for start in pair if source else ("clean",):
                    tag = [hashlib.sha256(source.encode()).hexdigest()[:6], start] if source else []
                    stem = slug(task, harness, model, str(repetition), *tag)
                    name = next(n for k in itertools.count(1) if (n := stem + f"+{k}" * (k > 1)).lower() not in taken)
                    taken.add(name.lower())
                    trial = Trial(run=name, harness=harness, model=model, task=task, repetition=repetition)
                    trial.start, trial.source = "residual" if start == "residual" else "clean", source
                    trials.append(trial)
    return trials


def differences(planned: Protocol, now: Protocol) -> Iterator[str]:
    """The places where two protocols differ."""
    before, after = (msgspec.json.decode(msgspec.json.encode(each)) for each in (planned, now))
    for key in before:
        if key in ("harnesses", "models", "tasks"):
            old, new = ({each.get("name") or each["id"]: each for each in side[key]} for side in (before, after))
            for name in dict.fromkeys([*old, *new]):
                if name not in old or name not in new:
                    yield f"{key}: {name} was {'removed' if name in old else 'added'}"
                elif keys := [k for k in old[name] | new[name] if old[name].get(k) != new[name].get(k)]:
                    yield f"{key}: {name} has another {', '.join(keys)}"
        elif before[key] != after[key]:
            yield key
