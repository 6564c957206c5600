"""The rows of `seamtap budgets`: what runs spent, and what a tighter budget would have done."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, Self

from seamtap.analyze.overview import median_of, total
from seamtap.analyze.selection import by_task, groups
from seamtap.analyze.summary import Summary
from seamtap.recordings.errors import WrongUsage
from seamtap.recordings.rows import Row
from seamtap.recordings.tally import cost_in_millionths

MEASURES = ("tokens", "completion_tokens", "calls")


class Price(NamedTuple):
    """For a million tokens, in any currency."""

    prompt: float
    completion: float
    cached: float

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            numbers = [float(each) for each in text.split("/")]
        except ValueError:
            numbers = []
        if len(numbers) not in (2, 3) or not all(0 <= each < 1e12 for each in numbers):
            raise WrongUsage(
                f"a price is PROMPT/COMPLETION[/CACHED] for a million tokens, such as 0.3/1.2, not {text!r}"
            )
        return cls(numbers[0], numbers[1], numbers[2] if len(numbers) == 3 else numbers[0])


def cost_of(run: Summary, prices: Mapping[str, Price]) -> float | None:
    """A price is found by the model that was called, else by the run's `model` label, else as `*`."""
    if run.row["prompt_tokens"] is None and run.row["completion_tokens"] is None:
        return None
    cost = 0.0
    for model, spend in run.spend.items():
        price = prices.get(model) or prices.get(run.label("model") or "") or prices.get("*")
        if price is None or spend.cached > spend.prompt:  # such counts contradict each other
            return None
        cost += cost_in_millionths(spend.prompt, spend.completion, spend.cached, price)
    return cost / 1e6 if prices else None


def smallest_cap(runs: Sequence[Summary], measure: str, keep: float) -> int | None:
    """The smallest budget under which the share `keep` of the resolved runs would have run as they did."""
    needs = [run.needs[measure] for run in runs if run.resolved]
    known = sorted(need for need in needs if need is not None)
    kept = math.ceil(Fraction(str(keep)) * len(needs))
    return known[kept - 1] if 0 < kept <= len(known) else None


def budgets(
    runs: Sequence[Summary], by: Sequence[str] = (), keep: float = 0.95, prices: Mapping[str, Price] | None = None
) -> list[Row]:
    return [{"labels": labels, **_figures(members, keep, prices or {})} for labels, members in groups(runs, by)]


def _figures(runs: list[Summary], keep: float, prices: Mapping[str, Price]) -> Row:
    resolved, tokens = sum(run.resolved is True for run in runs), total(run.tokens for run in runs)
    counted_prompt = sum(run.cache_counted_prompt for run in runs)
    stopped = [run for run in runs if run.tokens_after_stall is not None]
    saved = sum(run.tokens_after_stall or 0 for run in stopped)
    costs = [cost_of(run, prices) for run in runs]
    cost = math.fsum(each for each in costs if each is not None) if any(each is not None for each in costs) else None
    cached = sum(run.row["cached_tokens"] or 0 for run in runs)
    has_steps = any(run.row["steps"] is not None for run in runs)
    return {
        "runs": len(runs),
        "resolved": resolved,
        "ended": dict(sorted(Counter(run.row["ended"] for run in runs).items())),
        "tokens": tokens,
        "lower_bound": any(run.row["lower_bound"] for run in runs) or (cost is not None and None in costs),
        "median_peak_context": median_of(run.row["peak_context"] for run in runs),
        "median_context_growth": median_of(run.row["context_growth"] for run in runs),
        "cache_share": cached / counted_prompt if counted_prompt and cached <= counted_prompt else None,
        "keep": keep,
        **{f"max_{measure}": smallest_cap(runs, measure, keep) for measure in MEASURES},
        "stall_stop_runs": len(stopped) if has_steps else None,
        "stall_stop_saves": saved if has_steps and tokens is not None else None,
        "stall_stop_share": saved / tokens if has_steps and tokens else None,
        "stall_stop_loses": sum(run.resolved is True for run in stopped) if has_steps else None,
        "cost": cost,
        "cost_per_resolved": cost / resolved if cost is not None and resolved else None,
        "unpriced_runs": costs.count(None) if prices else None,
    }


def curve(runs: Sequence[Summary], measure: str, by: Sequence[str] = (), caps: Sequence[int] = ()) -> list[Row]:
    """Resolution as a function of a cap: at `caps`, or else at each cap where it rises."""
    rows = []
    for labels, members in groups(runs, by):
        tasks = by_task(run for run in members if run.resolved is not None)
        # What each resolved run adds to the rate, in the order in which a rising cap lets them through.
        gains = [
            (run.needs[measure], 1 / len(task) / len(tasks)) for task in tasks.values() for run in task if run.resolved
        ]
        waiting = sorted(((need, gain) for need, gain in gains if need is not None), reverse=True)
        unknown, resolved, rate = len(gains) - len(waiting), 0, 0.0
        for cap in sorted(set(caps) or {need for need, _ in waiting}):
            while waiting and waiting[-1][0] <= cap:
                resolved, rate = resolved + 1, rate + waiting.pop()[1]
            row = {"labels": labels, "measure": measure, "cap": cap, "resolved": resolved}
            rows.append(row | {"rate": round(rate, 12) if tasks else None, "unmeasured": unknown})
    return rows
