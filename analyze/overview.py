"""The rows of `seamtap analyze`."""

from collections.abc import Iterable, Sequence
from functools import reduce
from statistics import fmean, median

from seamtap.analyze.selection import by_task, groups
from seamtap.analyze.summary import Summary
from seamtap.recordings.rows import Row
from seamtap.recordings.tally import add_known


def total(counts: Iterable[int | None]) -> int | None:
    return reduce(add_known, counts, None)


def _median(values: list[float]) -> float | None:
    return round(median(values), 2) if values else None


def overview(runs: Sequence[Summary], by: Sequence[str] = ()) -> list[Row]:
    return [{"labels": labels, **_figures(members)} for labels, members in groups(runs, by)]


def _figures(runs: list[Summary]) -> Row:
    tasks = by_task(run for run in runs if run.resolved is not None)
    resolved = sum(run.resolved is True for run in runs)
    tokens = total(run.tokens for run in runs)
    summed = ("calls", "prompt_tokens", "completion_tokens", "cached_tokens", "unmetered_calls", "refused_calls")
    return {
        "runs": len(runs),
        "ungraded": sum(run.resolved is None for run in runs),
        "resolved": resolved,
        "rate": fmean(fmean(run.resolved is True for run in task) for task in tasks.values()) if tasks else None,
        **{key: total(run.row[key] for run in runs) for key in summed},
        "lower_bound": any(run.row["lower_bound"] for run in runs),
        "tokens_per_resolved": tokens / resolved if resolved and tokens is not None else None,
        "median_latency_ms": _median([value for run in runs for value in run.latencies_ms]),
        "median_ttft_ms": _median([value for run in runs for value in run.ttfts_ms]),
    }
