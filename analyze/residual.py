"""The rows of `seamtap residual`: what inheriting a failed tree costs, against matched clean starts."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from fractions import Fraction
from statistics import fmean

from seamtap.analyze import statistics as stats
from seamtap.analyze.selection import groups
from seamtap.analyze.summary import Summary
from seamtap.recordings.plan import Plan, Source
from seamtap.recordings.rows import Row

Pair = tuple[Summary, Summary]  # a residual start, and its clean one
_MATCHED_ON = ("harness", "model", "task", "source", "repetition")


def residual_gaps(
    runs: Sequence[Summary], plan: Plan | None = None, by: Sequence[str] = ("harness", "model"), seed: int = 0
) -> list[Row]:
    sources = {source.run: source for source in plan.sources} if plan else {}
    matched = [run for run in runs if run.label("source") is not None and run.label("start") in ("residual", "clean")]
    rows = []
    for labels, members in groups(matched, by):
        pairs = _pairs(members)
        counts = {"labels": labels, "pairs": len(pairs), "unpaired": len(members) - 2 * len(pairs)}
        rows.append(counts | _gap(pairs, seed) | _acceptance(pairs, sources))
    return rows


def _pairs(runs: Sequence[Summary]) -> list[Pair]:
    sides: dict[tuple[str | None, ...], dict[str | None, Summary]] = defaultdict(dict)
    for run in runs:
        if run.resolved is not None:
            sides[tuple(map(run.label, _MATCHED_ON))][run.label("start")] = run
    return [(each["residual"], each["clean"]) for each in sides.values() if len(each) == 2]


def _gap(pairs: list[Pair], seed: int) -> Row:
    """Averaged within each task first, so that a task which failed often does not outweigh the others."""
    tasks: dict[str | None, list[Pair]] = defaultdict(list)
    for pair in pairs:
        tasks[pair[0].label("task")].append(pair)
    residual, clean = (
        [(sum(pair[side].resolved is True for pair in each), len(each)) for each in tasks.values()] for side in (0, 1)
    )
    gaps = [Fraction(*one) - Fraction(*other) for one, other in zip(residual, clean, strict=True)]
    if not gaps:
        return {"tasks": 0} | dict.fromkeys(("residual_rate", "clean_rate", "gap", "interval", "p_value"))
    is_one_task = len(gaps) == 1
    return {
        "tasks": len(gaps),
        "residual_rate": stats.mean_rate(residual),
        "clean_rate": stats.mean_rate(clean),
        "gap": fmean(gaps),
        "interval": stats.unpaired_interval(residual[0], clean[0])
        if is_one_task
        else stats.paired_interval(list(map(float, gaps)))[0],
        "p_value": stats.fisher_p(residual[0], clean[0]) if is_one_task else stats.sign_flip_p(gaps, seed),
    }


def _acceptance(pairs: list[Pair], sources: dict[str, Source]) -> Row:
    """Only pairs whose source's failing tests are known can say whether the same ones still fail."""
    known = [
        (*pair, source) for pair in pairs if (source := sources.get(pair[0].label("source") or "")) and source.failing
    ]
    same = [each for each in known if not each[0].resolved and each[0].trial.failing == each[2].failing]
    untouched: Counter[str] = Counter()
    for residual, clean, _ in same:
        needed = residual.trial.needed or (clean.trial.changed if clean.resolved else [])
        untouched.update(f"{residual.label('task')}: {path}" for path in needed if path not in residual.trial.changed)
    return {
        "same_failures": len(same) if known else None,
        "same_failure_share": len(same) / len(known) if known else None,
        "clean_passes": sum(clean.resolved is True for _, clean, _ in same) if known else None,
        "untouched_files": dict(sorted(untouched.items())),
    }
