"""The rows of `seamtap compare`: each level of a factor against a baseline, paired by task."""

import math
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction

from seamtap.analyze import statistics as stats
from seamtap.analyze.selection import groups, label_names, natural, outcomes, require_known
from seamtap.analyze.summary import Summary
from seamtap.recordings.errors import WrongUsage
from seamtap.recordings.rows import Row
from seamtap.recordings.terminal import counted

_UNTESTED: Row = dict.fromkeys(("baseline_rate", "rate", "difference", "interval", "test", "p_value", "detectable"))


def compare(runs: Sequence[Summary], factor: str, baseline: str, by: Sequence[str] = (), seed: int = 0) -> list[Row]:
    """All the rows are one family for Holm's correction."""
    require_known([factor], label_names(runs))
    levels = sorted({level for run in runs if (level := run.label(factor)) is not None}, key=natural)
    if baseline not in levels or len(levels) < 2:
        raise WrongUsage(f"--baseline must be one of at least two values of {factor}; there are: {', '.join(levels)}")
    if factor in by:
        raise WrongUsage(f"{factor} is the factor, so it cannot also be in --by")
    rows = []
    for labels, members in groups(runs, by):
        arms: dict[str | None, list[Summary]] = defaultdict(list)
        for run in members:
            arms[run.label(factor)].append(run)
        for level in (level for level in levels if level != baseline):
            if level in arms or arms.keys() - {None} == {baseline}:
                rows.append(
                    {"labels": labels, "level": level, **contrast(arms.get(level, []), arms.get(baseline, []), seed)}
                )
    corrected = iter(stats.holm([row["p_value"] for row in rows if row["p_value"] is not None]))
    for row in rows:
        row["p_holm"] = None if row["p_value"] is None else next(corrected)
        row["reading"] = _reading(row)
    return rows


def _pooled(runs: Sequence[Summary]) -> dict[str, stats.TaskScore]:
    graded = [run.resolved for run in runs if run.resolved is not None]
    return {"": (sum(graded), len(graded))} if graded else {}


def contrast(level: Sequence[Summary], baseline: Sequence[Summary], seed: int = 0) -> Row:
    """Only tasks that are graded on both sides are compared. Without `task` labels, all runs are one task."""
    has_tasks = any(run.label("task") is not None for run in (*level, *baseline))
    ours, theirs = map(outcomes if has_tasks else _pooled, (level, baseline))
    pairs = [(ours[task], theirs[task]) for task in ours if task in theirs]
    exact = [Fraction(*one) - Fraction(*other) for one, other in pairs]
    every_task = {run.label("task") for run in (*level, *baseline)} - {None}
    row = {
        "tasks": len(pairs),
        "unpaired_tasks": len(every_task | ours.keys() | theirs.keys()) - len(pairs),
        "ungraded": sum(run.resolved is None for run in (*level, *baseline)),
        "baseline_resolved": sum(other[0] for _, other in pairs),
        "resolved": sum(one[0] for one, _ in pairs),
        "gained": sum(each > 0 for each in exact),
        "lost": sum(each < 0 for each in exact),
        **_UNTESTED,
    }
    if not pairs:
        return row
    row |= {
        "baseline_rate": stats.mean_rate([other for _, other in pairs]),
        "rate": stats.mean_rate([one for one, _ in pairs]),
        "difference": float(sum(exact) / len(exact)),
    }
    if len(pairs) == 1:
        ((one, other),) = pairs
        pooled = (one[0] + other[0] + 1) / (one[1] + other[1] + 2)
        return row | {
            "interval": stats.unpaired_interval(one, other),
            "test": "fisher",
            "p_value": stats.fisher_p(one, other),
            "detectable": stats.DETECTABLE * math.sqrt(pooled * (1 - pooled) * (1 / one[1] + 1 / other[1])),
        }
    differences = [float(each) for each in exact]
    return row | {
        "interval": stats.paired_interval(differences)[0],
        "test": "mcnemar" if all(one[1] == other[1] == 1 for one, other in pairs) else "sign_flip",
        "p_value": stats.sign_flip_p(exact, seed),
        "detectable": stats.smallest_detectable(differences),
    }


def _reading(row: Row) -> str:
    if not row["tasks"]:
        return "No task is graded on both sides, so there is nothing to compare."
    scope = ", on this one task" if row["tasks"] == 1 else ""
    if row["p_holm"] < stats.ALPHA:
        direction = "Better" if row["difference"] > 0 else "Worse"
        return f"{direction} than the baseline by {abs(row['difference']) * 100:.1f} points{scope}."
    reach = f"a difference under {row['detectable'] * 100:.1f} points would probably be missed"
    reach = reach if row["detectable"] < 1 else "even the largest difference could be missed"
    differing = row["gained"] + row["lost"]
    if row["test"] == "fisher" and row["detectable"] > 0.5:
        return f"Too few runs to tell: {reach}."
    if row["test"] != "fisher" and differing < stats.MIN_DIFFERING_TASKS:
        needed = f"significance needs {stats.MIN_DIFFERING_TASKS}"
        return f"Too few runs to tell: the outcome differs on {counted(differing, 'task')}, and {needed}; {reach}."
    if row["p_value"] < stats.ALPHA:
        return f"Not shown once the number of comparisons is allowed for; {reach}."
    return f"No difference shown{scope}, which does not show that there is none: {reach}."
