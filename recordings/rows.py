"""The flat form of a call and of a run, shared by the index and the commands that print rows."""

from typing import Any

from seamtap.recordings.reader import Run
from seamtap.recordings.records import Request, Response
from seamtap.recordings.tally import Tally

Row = dict[str, Any]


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
    return {
        "run": run.name,
        "labels": run.labels,
        **tally.totals(),
        "lower_bound": tally.unmetered_calls > 0,
        "resolved": run.resolved,
        "exit_code": run.end and run.end.exit_code,
    }
