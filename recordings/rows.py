"""The flat form of a call and of a run, shared by the index and the commands that print rows."""

from typing import Any

from seamtap.recordings.reader import Run
from seamtap.recordings.records import Request, Response, Stated
from seamtap.recordings.tally import Tally, add_known

Row = dict[str, Any]
_TOKENS = ("prompt_tokens", "completion_tokens", "cached_tokens")
_STATED = ("calls", *_TOKENS, "tokens", "cost")


def request_columns(run: str, request: Request) -> Row:
    return {
        "run": run,
        "call": request.call,
        "time": request.time and request.time.isoformat(),
        "method": request.method,
        "path": request.path,
        "api": request.api,
        "model": request.model,
        "stream": request.stream,
        "edits": request.edits,
    }


def response_columns(response: Response | None) -> Row:
    return {
        "status": response and response.status,
        "outcome": response.outcome if response else "lost",
        "usage": response.usage if response else "unknown",
        "prompt_tokens": response and response.prompt_tokens,
        "completion_tokens": response and response.completion_tokens,
        "cached_tokens": response and response.cached_tokens,
        "reasoning_tokens": response and response.reasoning_tokens,
        "latency_ms": response and response.latency_ms,
        "ttft_ms": response and response.ttft_ms,
        "finish_reason": response.reply[0].finish_reason if response and response.reply else None,
        "error": response and (response.cause or response.error),
    }


def run_columns(run: Run, tally: Tally) -> Row:
    totals, stated = tally.totals(), run.stated
    if run.evidence == "imported" and not tally.calls:  # an outcome alone says nothing of what it cost
        totals |= dict.fromkeys(("calls", *_TOKENS))
    tokens = add_known(totals["prompt_tokens"], totals["completion_tokens"])
    disagreements = _disagreements(stated, totals) if stated else []
    uses_stated = stated is not None and tokens is None and not stated.estimated
    if stated and uses_stated:
        totals |= {key: getattr(stated, key) for key in _TOKENS}
        totals["calls"] = totals["calls"] or stated.calls
        is_whole = stated.tokens is not None or None not in (stated.prompt_tokens, stated.completion_tokens)
        tokens = add_known(stated.prompt_tokens, stated.completion_tokens) if stated.tokens is None else stated.tokens
    else:
        is_whole = tokens is not None and not tally.unmetered_calls and not (stated and _leaves_out(stated, totals))
    return {
        "run": run.name,
        "labels": run.labels,
        **totals,
        "tokens": tokens,
        "lower_bound": not is_whole,
        "resolved": run.resolved,
        "exit_code": run.end and run.end.exit_code,
        "evidence": run.evidence,
        "totals_from": "stated" if uses_stated else "calls",
        "stated": stated and {key: value for key in _STATED if (value := getattr(stated, key)) is not None},
        "disagreements": disagreements,
    }


def _leaves_out(stated: Stated, summed: Row) -> bool:
    return bool(stated.missing) or any(
        (getattr(stated, key) or 0) > (summed[key] or 0) for key in ("calls", *_TOKENS[:2])
    )


def _disagreements(stated: Stated, summed: Row) -> list[str]:
    found = [
        f"{stated.source} states {said:,} {key.replace('_', ' ')}, but its steps sum to {summed[key]:,}"
        for key in ("calls", *_TOKENS)
        if (said := getattr(stated, key)) is not None and summed[key] is not None and said != summed[key]
    ]
    return found + ([f"{stated.source} refers to absent files: {', '.join(stated.missing)}"] if stated.missing else [])
