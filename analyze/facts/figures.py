"""Figures of one run that add up over many. Each is declared here alone, with how it is measured.

That puts it in `runs`, `analyze`, Parquet, the claims and, after `make docs`, the reference.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Annotated, Any, TypedDict, cast

from seamtap.analyze.behaviour.trace import Trace
from seamtap.recordings.columns import AnyRow, Basis, Column, Unit, columns_of
from seamtap.recordings.reader import Run
from seamtap.recordings.tally import add_known


def total(counts: Iterable[int | None]) -> int | None:
    return reduce(add_known, counts, None)


@dataclass(frozen=True, eq=False)
class RunFigure(Column):
    measure: Callable[[Run, Trace], int | float | None]
    merge: Callable[[list[Any]], int | float | None] = sum  # of the runs that have a value
    in_tables: bool = False  # a table shows only the main columns; the other formats have them all


class RunFigures(TypedDict):
    steps: Annotated[
        int | None,
        RunFigure(
            Unit.COUNT, Basis.RULES, "Actions of the agent and its sub-agents.", lambda run, trace: len(trace.steps)
        ),
    ]
    rejected_steps: Annotated[
        int | None,
        RunFigure(
            Unit.COUNT,
            Basis.RULES,
            "Steps that the harness could not or would not run.",
            lambda run, trace: sum(step.rejected for step in trace.steps),
        ),
    ]
    polls: Annotated[
        int | None,
        RunFigure(
            Unit.COUNT,
            Basis.RULES,
            "Steps that waited for something.",
            lambda run, trace: sum(step.polling for step in trace.steps),
        ),
    ]
    retries: Annotated[
        int | None,
        RunFigure(
            Unit.COUNT,
            Basis.RULES,
            "Calls that repeat a prompt whose answer was not used.",
            lambda run, trace: list(trace.roles.values()).count("retry"),
        ),
    ]
    side_calls: Annotated[
        int | None,
        RunFigure(
            Unit.COUNT,
            Basis.RULES,
            "Calls that stand alone, as for a title or a commit message.",
            lambda run, trace: list(trace.roles.values()).count("side"),
        ),
    ]
    subagents: Annotated[
        int | None,
        RunFigure(
            Unit.COUNT,
            Basis.RULES,
            "Conversations that belong to a sub-agent.",
            lambda run, trace: sum(thread.role == "subagent" for thread in trace.threads),
        ),
    ]
    compactions: Annotated[
        int | None,
        RunFigure(
            Unit.COUNT,
            Basis.RULES,
            "Times that a conversation's history was made shorter.",
            lambda run, trace: sum(thread.compactions for thread in trace.threads),
        ),
    ]


FIGURES = cast(dict[str, RunFigure], columns_of(RunFigures))
IN_TABLES = [key for key, figure in FIGURES.items() if figure.in_tables]


def measured(run: Run, trace: Trace) -> RunFigures:
    """An import that has only an outcome shows none of them, and nor does a run that has only its counts."""
    is_seen = run.has_text and (bool(run.calls) or run.evidence == "observed")
    return cast(RunFigures, {key: each.measure(run, trace) if is_seen else None for key, each in FIGURES.items()})


def merged(rows: Sequence[AnyRow]) -> RunFigures:
    known = {key: [row[key] for row in rows if row[key] is not None] for key in FIGURES}
    return cast(RunFigures, {key: FIGURES[key].merge(values) if values else None for key, values in known.items()})
