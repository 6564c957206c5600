"""All that the analyses need to know of one run. It is a pure function of that run's files."""

from itertools import pairwise
from statistics import median

from msgspec import Struct, field

from seamtap.analyze.behaviour import failures
from seamtap.analyze.behaviour.stalls import Stall, Thresholds
from seamtap.analyze.behaviour.trace import Trace, trace
from seamtap.analyze.behaviour.violations import violation_columns
from seamtap.analyze.facts.own_columns import Metrics, Value, measure
from seamtap.analyze.facts.seams import SeamFacts, seam_facts
from seamtap.analyze.facts.trials import TrialFacts, trial_facts
from seamtap.recordings.reader import Call, Run, case_id
from seamtap.recordings.rows import Row, run_columns


class Spend(Struct):
    """Tokens of one model, for pricing."""

    prompt: int = 0
    completion: int = 0
    cached: int = 0


class Summary(Struct):
    row: Row  # as `seamtap runs` prints it
    case: str  # its name in evidence packs
    spend: dict[str, Spend]  # by model
    latencies_ms: list[float]
    ttfts_ms: list[float]
    needs: dict[str, int | None]  # for each kind of budget, the smallest that would not have stopped it
    tokens_after_stall: int | None  # None if no call followed a stall
    cache_counted_prompt: int  # prompt tokens of the calls that reported their cached tokens
    reviews: dict[str, str]
    seams: SeamFacts
    warnings: list[str]
    own: dict[str, Value] = {}  # an experimenter's own metrics
    trial: TrialFacts = field(default_factory=TrialFacts)

    @property
    def name(self) -> str:
        return str(self.row["run"])

    @property
    def resolved(self) -> bool | None:
        verdict: bool | None = self.row["resolved"]
        return verdict

    @property
    def tokens(self) -> int | None:
        """Charged tokens: prompt plus completion."""
        charged: int | None = self.row["tokens"]
        return charged

    def label(self, key: str) -> str | None:
        """A label. Where the run has none of that name, `run` is its name and `model` what its calls asked for."""
        labels: dict[str, str] = self.row["labels"]
        if key in labels:
            return labels[key]
        return {"run": self.name, "model": "+".join(sorted(filter(None, self.spend))) or None}.get(key)


def summarize(run: Run, thresholds: Thresholds | None = None, metrics: Metrics | None = None) -> Summary:
    calls = [call for call in run.calls if call.is_model_call]
    responses = [call.response for call in calls if call.response]
    # Timings are of answers only: a quick error would flatter them.
    answers = [each for each in responses if each.outcome == "complete" and (each.status or 200) < 400]
    behaviour = trace(run, thresholds)
    row = run_columns(run, run.tally) | _behaviour_columns(run, behaviour)
    row |= violation_columns(run, behaviour.steps, row)
    stop_at = min((stall.stop_at for stall in behaviour.stalls if stall.stop_at), default=None)
    unspent = [call for call in calls if stop_at and call.number >= stop_at]
    is_summed = row["totals_from"] == "calls"
    return Summary(
        row=row,
        case=case_id(run),
        spend=_spend(calls) if is_summed else {run.labels.get("model", ""): _stated_spend(row)},
        latencies_ms=[answer.latency_ms for answer in answers if answer.latency_ms is not None],
        ttfts_ms=[answer.ttft_ms for answer in answers if answer.ttft_ms is not None],
        needs=_needs(row, calls[-1] if calls and is_summed else None),
        tokens_after_stall=sum(call.charged_tokens for call in unspent) if unspent else None,
        cache_counted_prompt=sum(each.prompt_tokens or 0 for each in responses if each.cached_tokens is not None)
        if is_summed
        else (row["prompt_tokens"] or 0) * (row["cached_tokens"] is not None),
        reviews=dict(failures.reviews_of(run)),
        seams=seam_facts(run, behaviour),
        warnings=run.warnings,
        own=measure(metrics or {}, run),
        trial=trial_facts(run, behaviour),
    )


def _spend(calls: list[Call]) -> dict[str, Spend]:
    by_model: dict[str, Spend] = {}
    for call in calls:
        spend = by_model.setdefault(call.request.model or "", Spend())
        if call.response:
            spend.prompt += call.response.prompt_tokens or 0
            spend.completion += call.response.completion_tokens or 0
            spend.cached += call.response.cached_tokens or 0
    return by_model


def _stated_spend(row: Row) -> Spend:
    return Spend(row["prompt_tokens"] or 0, row["completion_tokens"] or 0, row["cached_tokens"] or 0)


def _needs(row: Row, last: Call | None) -> dict[str, int | None]:
    """The call that crosses a budget finishes, so a run needs one token more than it had used before its last."""
    tokens, completion = row["tokens"], row["completion_tokens"]
    if last and tokens is not None:
        tokens += 1 - last.charged_tokens
    if last and completion is not None:
        completion += 1 - ((last.response and last.response.completion_tokens) or 0)
    return {"tokens": tokens, "completion_tokens": completion, "calls": row["calls"]}


def _stall_columns(stall: Stall, run: Run) -> Row:
    responses = [run.call(step.call).response for step in stall.wasted]
    return {
        "kind": stall.kind,
        "first_call": stall.first_call,
        "last_call": stall.last_call,
        "thread": stall.steps[0].thread,
        "steps": len(stall.steps),
        "period": stall.period,
        "tokens": stall.tokens if any(each and each.usage != "unknown" for each in responses) else None,
        "recovered": stall.recovered or run.resolved is True,
        "stop_at": stall.stop_at,
        "action": f"{stall.steps[0].action.tool}: {stall.steps[0].action.text[:200]}",
    }


def _behaviour_columns(run: Run, behaviour: Trace) -> Row:
    rule = failures.by_rule(run, behaviour)
    review = None if run.resolved else failures.settled(run)
    verdict = review or rule
    roles = [behaviour.role_of(number) for number in behaviour.turns]
    main = [turn.call.response for turn in behaviour.turns.values() if behaviour.role_of(turn.call.number) == "main"]
    contexts = [response.prompt_tokens for response in main if response and response.prompt_tokens is not None]
    growth = [after - before for before, after in pairwise(contexts)]
    is_seen = bool(run.calls) or run.evidence == "observed"
    counts = {
        "steps": len(behaviour.steps),
        "rejected_steps": sum(step.rejected for step in behaviour.steps),
        "polls": sum(step.polling for step in behaviour.steps),
        "retries": roles.count("retry"),
        "side_calls": roles.count("side"),
        "subagents": sum(thread.role == "subagent" for thread in behaviour.threads),
        "compactions": sum(thread.compactions for thread in behaviour.threads),
    }
    return {
        **(counts if is_seen else dict.fromkeys(counts)),
        "peak_context": max(contexts, default=None),
        "context_growth": median(growth) if growth else None,
        "ended": behaviour.ended,
        "stalls": [_stall_columns(stall, run) for stall in behaviour.stalls],
        "failure": verdict.failure,
        "failure_from": verdict.failure and ("review" if review else "rule"),
        "failure_evidence": verdict.evidence,
        "rule_failure": rule.failure,
    }
