"""The rows of `seamtap analyze`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import reduce
from statistics import median

from seamtap.analyze import statistics as stats
from seamtap.analyze.behaviour.failures import FAILURES
from seamtap.analyze.selection import by_task, groups, label_names, outcomes, require_known
from seamtap.analyze.summary import Summary
from seamtap.recordings.rows import Row
from seamtap.recordings.tally import add_known

_SUMMED = ("calls", "prompt_tokens", "completion_tokens", "cached_tokens", "tokens", "unmetered_calls", "refused_calls")
_MAX_K = 100


def total(counts: Iterable[int | None]) -> int | None:
    return reduce(add_known, counts, None)


def median_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(median(known), 2) if known else None


def overview(runs: Sequence[Summary], by: Sequence[str] = (), cluster: str | None = None) -> list[Row]:
    """With `cluster`, the rate's interval allows for tasks that share that label being alike."""
    require_known([cluster] if cluster and runs else [], label_names(runs))
    every_task = set() if {"task", "run"} & set(by) else {run.label("task") for run in runs} - {None}
    return [
        {
            "labels": labels,
            **figures(members, cluster),
            "missing_tasks": len(every_task - {run.label("task") for run in members}),
        }
        for labels, members in groups(runs, by)
    ]


def figures(runs: Sequence[Summary], cluster: str | None = None) -> Row:
    graded = outcomes(runs)
    tasks = list(graded.values())
    resolved, tokens = sum(count for count, _ in tasks), total(run.tokens for run in runs)
    repetitions = range(1, min([_MAX_K, *(count for _, count in tasks)]) + 1) if tasks else range(0)
    failures = Counter(run.row["failure"] for run in runs)
    return {
        "runs": len(runs),
        "ungraded": sum(run.resolved is None for run in runs),
        "tasks": len(tasks),
        "resolved": resolved,
        "rate": stats.mean_rate(tasks) if tasks else None,
        "rate_interval": stats.rate_interval(_clusters(runs, graded, cluster)) if tasks else None,
        "pass_at_k": {str(k): stats.pass_at_k(tasks, k) for k in repetitions},
        "pass_hat_k": {str(k): stats.pass_hat_k(tasks, k) for k in repetitions},
        **{key: total(run.row[key] for run in runs) for key in _SUMMED},
        "lower_bound": any(run.row["lower_bound"] for run in runs),
        "tokens_per_resolved": tokens / resolved if resolved and tokens is not None else None,
        "tokens_per_resolved_interval": None if tokens is None else _cost_interval(runs),
        "median_calls": median_of(run.row["calls"] for run in runs),
        "median_latency_ms": median_of(value for run in runs for value in run.latencies_ms),
        "median_ttft_ms": median_of(value for run in runs for value in run.ttfts_ms),
        "stalled_runs": total(bool(run.row["stalls"]) for run in runs if run.row["steps"] is not None),
        "failures": {name: failures[name] for name in FAILURES if failures[name]},
        "evidence": sorted({run.row["evidence"] for run in runs}),
    }


def _clusters(
    runs: Sequence[Summary], graded: dict[str, stats.TaskScore], label: str | None
) -> list[list[stats.TaskScore]]:
    clusters: dict[tuple[str | None, str], list[stats.TaskScore]] = {}
    for task, members in by_task(runs).items():
        if task in graded:
            shared = members[0].label(label) if label else None
            clusters.setdefault((shared, task if shared is None else ""), []).append(graded[task])
    return list(clusters.values())


def _cost_interval(runs: Sequence[Summary]) -> list[float | None] | None:
    tasks = list(by_task(runs).values())
    units = tasks if len(tasks) > 1 else [[run] for run in runs]
    tokens = [sum(run.tokens or 0 for run in unit) for unit in units]
    return stats.ratio_interval(tokens, [sum(run.resolved is True for run in unit) for unit in units])
