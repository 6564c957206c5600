"""Which figures a set publishes, and whether published ones follow from it."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from seamtap.analyze.audit.claims import CountedRuns, Figure, figure, rests_on, rows_of
from seamtap.analyze.audit.findings import Finding, finding
from seamtap.analyze.selection import natural
from seamtap.recordings.errors import WrongUsage
from seamtap.recordings.rows import Row

_USUAL_FACTORS = ("harness", "model", "cell", "start")
_NAMING = ("run", "labels", "level", "section")


def usual_figures(evidence: CountedRuns, by: Sequence[str], seed: int, comparisons: dict[str, str]) -> list[Figure]:
    """Every analysis that the runs' labels allow. Unless it is named, a baseline is the first that a study lists."""
    runs, plan = evidence
    values = {
        label: sorted({run.row["labels"][label] for run in runs if label in run.row["labels"]}, key=natural)
        for label in (*_USUAL_FACTORS, "task", "source")
    }
    by = list(by) or [label for label in _USUAL_FACTORS if values[label][label == "start" :]]
    if not comparisons and values["task"]:
        listed = {"harness": plan.protocol.harnesses, "model": plan.protocol.models} if plan else {}
        for label in ("harness", "model"):
            order = [each.name for each in listed[label] if each.name in values[label]] if plan else values[label]  # type: ignore[attr-defined]
            comparisons = comparisons | ({label: order[0]} if order[1:] else {})
    figures = [figure("analyze", runs, by=grouping) for grouping in ([[], by] if by else [[]])]
    figures += [figure("stalls", runs, by=by), figure("failures", runs), figure("budgets", runs, by=by, keep=0.95)]
    for factor, baseline in comparisons.items():
        others = [label for label in by if label != factor]
        figures.append(figure("compare", runs, factor=factor, baseline=baseline, by=others, seed=seed))
    if values["harness"][1:] and values["model"]:
        figures.append(figure("pairings", runs, seed=seed))
    if values["cell"]:
        figures.append(
            figure("ablate", runs, by=[label for label in by if label != "cell"], baseline="full", seed=seed)
        )
    if plan:
        figures.append(figure("scorecard", runs, plan))
    if values["source"] and values["start"] and values["harness"]:
        figures.append(figure("residual", runs, plan, by=["harness", "model"], seed=seed))
    figures += [figure("runs", runs), *([figure("own", runs)] if runs and runs[0].own else [])]
    return [each for each in figures if each.rows]


def count(figures: Sequence[Figure]) -> int:
    return sum(key not in _NAMING for each in figures for row in each.rows for key in row)


def basis(claimed: Figure, evidence: CountedRuns, own: Sequence[str]) -> Row:
    """For each class of evidence, the keys that rest on it."""
    classes: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for row in claimed.rows for key in row if key not in _NAMING):
        for each in ["own"] if key in own else rests_on(key, evidence.runs):
            classes.setdefault(each, []).append(key)
    named = {"metric": claimed.metric, "version": claimed.version, "parameters": claimed.parameters}
    return named | {"seed": claimed.seed, "figures": count([claimed]), "evidence": dict(sorted(classes.items()))}


def _row_name(row: Row) -> str:
    names = [str(row[key]) for key in ("run", "section", "level") if key in row]
    return " ".join(names if "run" in row else [json.dumps(row.get("labels") or "the whole set"), *names])


def differences(
    claimed: Figure, evidence: CountedRuns, unchecked: Sequence[str], skipped: list[str]
) -> Iterator[Finding]:
    """Keys in `unchecked` that cannot be computed are added to `skipped`, once for each row."""
    options = claimed.parameters | ({} if claimed.seed is None else {"seed": claimed.seed})
    try:
        rows = {_row_name(row): row for row in rows_of(claimed.metric, claimed.version, options, evidence)}
    except (TypeError, WrongUsage) as error:
        yield finding("number_differs", f"{claimed.metric} cannot be computed with {json.dumps(options)}: {error}")
        return
    for row in claimed.rows:
        name = _row_name(row)
        if (actual := rows.pop(name, None)) is None:
            yield finding("number_differs", f"{claimed.metric}, {name}: claimed, but the recordings give no such row")
            continue
        # Keys that later releases add to a row were never claimed, so only the claimed ones are compared.
        for key, value in row.items():
            if key not in actual and key in unchecked:
                skipped.append(key)
            elif key not in actual or not _same(value, actual[key]):
                both = f"claimed as {json.dumps(value)[:300]}, recomputed as {json.dumps(actual.get(key))[:300]}"
                what = f"{claimed.metric}, {name}: {key} is {both}"
                yield finding("number_differs", what, claimed=value, recomputed=actual.get(key))
    for name in rows:
        yield finding(
            "number_differs", f"{claimed.metric}, {name}: the recordings give this row, but it is not claimed"
        )


def _same(claimed: Any, actual: Any) -> bool:
    if isinstance(claimed, dict) and isinstance(actual, dict):
        return claimed.keys() == actual.keys() and all(_same(claimed[key], actual[key]) for key in claimed)
    if isinstance(claimed, list) and isinstance(actual, list):
        return len(claimed) == len(actual) and all(map(_same, claimed, actual))
    if isinstance(actual, float) and type(claimed) in (int, float):
        return abs(claimed) < 1e300 and math.isclose(claimed, actual, rel_tol=1e-12)  # platforms round differently
    return bool(claimed == actual) and isinstance(claimed, bool) == isinstance(actual, bool)
