"""Choosing and grouping runs by their labels."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from seamtap.analyze.summary import Summary
from seamtap.recordings.errors import WrongUsage

Labels = dict[str, str | None]


def equals(value: Any, wanted: str) -> bool:
    """Compare a row's value with one that was typed."""
    if value is None or isinstance(value, bool):
        return wanted.lower() in {None: ("null", "none"), True: ("true", "yes"), False: ("false", "no")}[value]
    return str(value) == wanted


def label_names(runs: Iterable[Summary]) -> set[str]:
    return {"run", "model", *(key for run in runs for key in run.row["labels"])}


def require_known(keys: Iterable[str], known: set[str], what: str = "label") -> None:
    for key in keys:
        if key not in known:
            raise WrongUsage(f"no run has the {what} {key!r}; there are: {', '.join(sorted(known))}")


def select(runs: Sequence[Summary], where: Mapping[str, str]) -> list[Summary]:
    """The runs whose labels, or else whose row's keys, have these values."""
    labels = label_names(runs)
    columns = {key for run in runs[:1] for key, value in run.row.items() if not isinstance(value, dict | list)}
    require_known(where, labels | columns, "label or column")
    return [
        run
        for run in runs
        if all(equals(run.label(key) if key in labels else run.row[key], wanted) for key, wanted in where.items())
    ]


def natural(value: str | None) -> tuple[bool, list[str | int], str]:
    """A sort key that puts 2 before 10, and a missing label last."""
    pieces = re.split(r"([0-9]{1,18})", value or "")
    return value is None, [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], value or ""


def groups(runs: Sequence[Summary], by: Sequence[str]) -> list[tuple[Labels, list[Summary]]]:
    """A run that lacks one of the labels is grouped under None, not dropped."""
    if runs:
        require_known(by, label_names(runs))
    return subgroups(runs, by)


def subgroups(runs: Sequence[Summary], by: Sequence[str]) -> list[tuple[Labels, list[Summary]]]:
    """The same for part of a set, in which no run need have the labels."""
    found: dict[tuple[str | None, ...], list[Summary]] = defaultdict(list)
    for run in runs:
        found[tuple(map(run.label, by))].append(run)
    ordered = sorted(found, key=lambda values: [natural(value) for value in values])
    return [(dict(zip(by, values, strict=True)), found[values]) for values in ordered]


def main_runs(runs: Sequence[Summary], has_own_trials: bool | None = None) -> list[Summary]:
    """Residual starts and their clean partners are only of tasks that somebody failed, so they would tilt a rate.

    The clean ones stand in where there are no others. A plan can say whether there should be.
    """
    own = [run for run in runs if run.label("source") is None or run.label("start") is None]
    uses_own = bool(own) if has_own_trials is None else has_own_trials
    return own if uses_own else [run for run in runs if run.label("start") == "clean"]


def by_task(runs: Iterable[Summary]) -> dict[str, list[Summary]]:
    """A run with no `task` label is a task of its own."""
    tasks: dict[str, list[Summary]] = defaultdict(list)
    for run in runs:
        task = run.label("task")
        tasks[f"run:{run.name}" if task is None else task].append(run)
    return dict(sorted(tasks.items()))


def outcomes(runs: Iterable[Summary]) -> dict[str, tuple[int, int]]:
    """For each task with a graded run: how many are resolved, and how many graded."""
    graded = by_task(run for run in runs if run.resolved is not None)
    return {task: (sum(run.resolved is True for run in each), len(each)) for task, each in graded.items()}
