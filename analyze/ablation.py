"""The rows of `seamtap ablate`: each cell's figures, and what switching each seam did."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean

from seamtap.analyze import statistics as stats
from seamtap.analyze.compare import contrast
from seamtap.analyze.facts.own_columns import merge
from seamtap.analyze.overview import figures, total
from seamtap.analyze.selection import groups, label_names, require_known
from seamtap.analyze.summary import Summary
from seamtap.recordings.errors import WrongUsage
from seamtap.recordings.rows import Row
from seamtap.recordings.terminal import counted

_ISOLATES = re.compile(r"(no|without|with)[_-](.+)")
_FROM_CONTRAST = ("tasks", "difference", "interval", "test", "p_value", "detectable")
_MAX_REPETITIONS = 300


def ablate(
    runs: Sequence[Summary], by: Sequence[str] = (), baseline: str = "full", margin: float | None = None, seed: int = 0
) -> list[Row]:
    """A cell named no_X isolates the seam X by switching it off, and one named with_X by switching it on."""
    require_known(["cell"] if runs else [], label_names(runs))
    if "cell" in by:
        raise WrongUsage("ablate has a row for each cell already, so cell cannot be in --by")
    rows = []
    for labels, members in groups(runs, by):
        cells = {cell["cell"]: each for cell, each in _cells(members)}
        ordered = sorted(cells, key=lambda cell: (cell != baseline, bool(_ISOLATES.fullmatch(cell or ""))))
        base = cells.get(baseline, [])
        for cell in ordered:
            row = {"labels": labels | {"cell": cell}, **_cell_figures(cells[cell])}
            row |= _effect(cell or "", cells[cell], [] if cell in (baseline, None) else base, members, seed)
            for name in cells[cell][0].own:
                if name in row:
                    raise WrongUsage(f"the metric {name} has the name of a built-in column; rename it")
                row[name] = merge([run.own[name] for run in cells[cell]])
            rows.append(row)
    family = [row for row in rows if row["seam"] and row["p_value"] is not None]
    for row, corrected in zip(family, stats.holm([row["p_value"] for row in family]), strict=True):
        row["p_holm"] = corrected
    for row in rows:
        if row["seam"]:
            _judge(row, margin, len(family))
    return rows


def _cells(runs: list[Summary]) -> list[tuple[dict[str, str | None], list[Summary]]]:
    return groups(runs, ["cell"]) if "cell" in label_names(runs) else [({"cell": None}, runs)]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _cell_figures(runs: list[Summary]) -> Row:
    overall = figures(runs)
    (path, runs_on_path), *_ = Counter(run.seams.path for run in runs).most_common(1)
    return {
        **{key: overall[key] for key in ("runs", "ungraded", "resolved", "rate", "rate_interval", "lower_bound")},
        "mean_calls": _mean(run.row["calls"] for run in runs),
        "mean_tokens": _mean(run.tokens for run in runs),
        "finals_out_of_band": total(run.seams.final_out_of_band for run in runs),
        "published_out_of_band": total(run.seams.published_out_of_band for run in runs),
        "tool_errors": total(run.row["rejected_steps"] for run in runs),
        "stalls": total(len(run.row["stalls"]) for run in runs if run.row["steps"] is not None),
        "typical_path": path or None,
        "typical_path_runs": runs_on_path if path else None,
        "claimed_tool_errors": total(run.seams.claimed_tool_errors for run in runs),
        "claimed_published_out_of_band": total(run.seams.claimed_published_out_of_band for run in runs),
        "claimed_ends": dict(sorted(Counter(run.seams.claimed_end for run in runs if run.seams.claimed_end).items())),
    }


def _triggers(runs: list[Summary], seam: str | None, is_observed: bool) -> int | None:
    if is_observed and not any(
        seam in run.seams.observed_triggers if seam else run.seams.observed_triggers for run in runs
    ):
        return None  # a seam in the proxy looks for its trigger only while it is on
    counts = (
        each for run in runs for each in (*run.seams.observed_triggers.items(), *run.seams.claimed_triggers.items())
    )
    return sum(count for name, count in counts if seam is None or name.lower() == seam.lower())


def _effect(cell: str, runs: list[Summary], base: list[Summary], group: list[Summary], seed: int) -> Row:
    isolated = _ISOLATES.fullmatch(cell) if base else None
    seam = isolated[2] if isolated else None
    is_observed = any(seam in run.seams.observed_triggers if seam else run.seams.observed_triggers for run in group)
    # A harness that reports no event at all says nothing of its triggers, which is not to say that there were none.
    source = "observed" if is_observed else "claimed" if any(run.seams.claimed_triggers for run in group) else None
    compared = contrast(runs, base, seed) if base else {}
    ours, theirs = _mean(run.tokens for run in runs), _mean(run.tokens for run in base)
    return {
        "seam": seam,
        "seam_is_on": isolated and isolated[1] == "with",
        "triggers": source and _triggers(runs, seam, is_observed),
        "baseline_triggers": _triggers(base, seam, is_observed) if source and seam else None,
        "triggers_from": source,
        **{key: compared.get(key) for key in _FROM_CONTRAST},
        "baseline_rate": compared.get("baseline_rate"),
        "token_difference": None if ours is None or theirs is None else ours - theirs,
        **dict.fromkeys(("p_holm", "verdict", "repetitions_needed", "tasks_needed", "reading")),
    }


def _judge(row: Row, margin: float | None, family: int) -> None:
    is_shown = row["p_holm"] is not None and row["p_holm"] < stats.ALPHA
    gain = (row["difference"] or 0) * (1 if row["seam_is_on"] else -1)  # what having the seam adds
    way = f"{abs(gain) * 100:.0f} points {'higher' if gain > 0 else 'lower'}"
    if row["triggers_from"] and not (row["triggers"] or row["baseline_triggers"]):
        verdict, reading = "not_exercised", "It never had a turn, so these runs say nothing about it."
        reading += " Yet the cells differ, so look for another cause, or an unreported trigger." if is_shown else ""
    elif row["p_value"] is None:
        verdict, reading = "unclear", "No task is graded in both cells."
    elif is_shown:
        verdict, reading = "helps" if gain > 0 else "hurts", f"With it, the rate is {way}."
    elif margin is not None and all(abs(end) < margin for end in row["interval"]):
        verdict, reading = "no_effect", f"Any effect on the rate is within {margin * 100:g} points."
    elif gain:
        verdict = "unclear"
        opening = "A trend" if row["p_value"] < 0.5 else "Too few runs to tell"
        reading = f"{opening}: with it, the rate is {way} (p = {row['p_value']:.2g} before correction). "
        reading += _to_settle(row, family)
    else:
        verdict, reading = "unclear", "The rates are equal, which does not show that it has no effect."
        reading += " Give --margin to test that." if margin is None else " The interval is wider than the margin."
    row |= {"verdict": verdict, "reading": reading}


def _to_settle(row: Row, family: int) -> str:
    """How much evidence would pass the correction, if the rates stayed as they are."""
    level = stats.ALPHA / family
    if row["test"] != "fisher":
        errors = row["detectable"] / stats.DETECTABLE * NormalDist().inv_cdf(1 - level / 2) / abs(row["difference"])
        least = max(row["tasks"] + 1, math.ceil(math.log2(2 / level)))  # each differing task at most halves p
        row["tasks_needed"] = max(least, math.ceil(row["tasks"] * errors**2))
        return f"About {counted(row['tasks_needed'], 'task')} would settle it, at these rates."
    base = row["baseline_rate"]
    for runs in range(row["runs"] - row["ungraded"] + 1, _MAX_REPETITIONS + 1):
        if stats.fisher_p((round((base + row["difference"]) * runs), runs), (round(base * runs), runs)) < level:
            row["repetitions_needed"] = runs
            return f"{counted(runs, 'repetition')} would settle it, at these rates."
    return f"Even {_MAX_REPETITIONS} repetitions would not settle it, at these rates."
