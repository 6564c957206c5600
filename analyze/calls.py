"""The rows of `seamtap calls` and `seamtap steps`."""

from collections.abc import Iterable, Iterator, Mapping

from seamtap.analyze.behaviour.stalls import Thresholds
from seamtap.analyze.behaviour.trace import trace
from seamtap.analyze.selection import equals, require_known
from seamtap.recordings.jsonvalues import well_formed
from seamtap.recordings.reader import Run
from seamtap.recordings.rows import Row, request_columns, response_columns

_MAX_TEXT = 2000


def _filtered(rows_by_run: Iterable[tuple[Run, list[Row]]], where: Mapping[str, str]) -> Iterator[Row]:
    known: set[str] = set()
    for run, rows in rows_by_run:
        labels = run.labels
        known.update(labels, *rows[:1])
        yield from (
            row for row in rows if all(equals(labels.get(key, row.get(key)), wanted) for key, wanted in where.items())
        )
    if "run" in known:
        require_known(where, known, "label or column")


def call_rows(runs: Iterable[Run], where: Mapping[str, str] | None = None) -> Iterator[Row]:
    """A row for each call, of any kind. `where` names labels of its run or keys of the row."""

    def rows_of(run: Run) -> list[Row]:
        behaviour = trace(run)
        return [
            request_columns(run.name, call.request)
            | response_columns(call.response)
            | {
                "thread": (turn := behaviour.turns.get(call.number)) and turn.thread.number,
                "role": behaviour.role_of(call.number),
            }
            for call in run.calls
        ]

    return _filtered(((run, rows_of(run)) for run in runs), where or {})


def step_rows(
    runs: Iterable[Run], where: Mapping[str, str] | None = None, thresholds: Thresholds | None = None
) -> Iterator[Row]:
    """A row for each step. Long actions and results are cut; `seamtap show` has them whole."""

    def rows_of(run: Run) -> list[Row]:
        behaviour = trace(run, thresholds)
        stalled = {step: stall.kind for stall in behaviour.stalls for step in stall.steps}
        return [
            {
                "run": run.name,
                "step": number,
                "call": step.call,
                "thread": step.thread,
                "role": behaviour.threads[step.thread - 1].role,
                "kind": step.kind,
                "tool": well_formed(step.action.tool),
                "action": well_formed(step.action.text[:_MAX_TEXT]),
                "files": [well_formed(name) for name in step.files],
                "result": step.result and well_formed(step.result[:_MAX_TEXT]),
                "failed": step.failed,
                "rejected": step.rejected,
                "polling": step.polling,
                "stall": stalled.get(step),
            }
            for number, step in enumerate(behaviour.steps, 1)
        ]

    return _filtered(((run, rows_of(run)) for run in runs), where or {})
