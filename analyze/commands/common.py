"""Opening a set and printing rows, as every reading command does."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import click

from seamtap.analyze.audit.claims import excluded_runs
from seamtap.analyze.behaviour.stalls import Thresholds
from seamtap.analyze.choosing import choose
from seamtap.analyze.doubts import other_models
from seamtap.analyze.facts.own_columns import Metrics
from seamtap.analyze.selection import select
from seamtap.analyze.sets import summarize_set
from seamtap.analyze.sets.workers import WorkerPool, WorkerPools
from seamtap.analyze.summary import Summary
from seamtap.analyze.text.tables import render
from seamtap.recordings.columns import NO_COLUMNS, AnyRow, Columns
from seamtap.recordings.errors import DamagedRecording, SeamtapError
from seamtap.recordings.reader import RecordingSet, Run
from seamtap.recordings.terminal import counted, one_line, say, warn

TOKENS = ["prompt_tokens", "completion_tokens"]
_FEW_RUNS = 100
_FEW_NOTES = 10
_Row = TypeVar("_Row", bound=AnyRow)


@contextlib.contextmanager
def workers(ray: str | None = None) -> Iterator[WorkerPool]:
    """The entry point's pool for reading runs, with a progress bar on a terminal."""
    pools: WorkerPools = click.get_current_context().obj
    with pools.for_runs(ray) as pool:

        def with_progress(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
            is_hidden = len(items) < _FEW_RUNS or not sys.stderr.isatty()
            results = pool(function, items)
            with click.progressbar(
                results, len(items), "Reading runs", is_hidden, show_pos=True, file=sys.stderr
            ) as bar:
                yield from bar

        yield with_progress


def _mend_index(folder: Path) -> None:
    from seamtap.recordings import index

    if not RecordingSet(folder).is_one_run and os.access(folder, os.W_OK):
        with contextlib.suppress(SeamtapError):  # no row is computed from the index
            index.refresh(folder)


@contextlib.contextmanager
def _advising() -> Iterator[None]:
    try:
        yield
    except DamagedRecording as error:
        raise DamagedRecording(
            f"{error}. Restore that run, or move its folder out of the set to read the rest."
        ) from None


def _warn_of(name: str, run_id: str | None, warnings: list[str], seen: dict[str, str]) -> None:
    if run_id and seen.setdefault(run_id, name) != name:
        warn(f"{name} is a copy of {seen[run_id]}, and both are counted; remove one")
    for message in warnings:
        warn(message)


def open_runs(folder: Path) -> Iterator[Run]:
    """Read a set, with its warnings. Its index is mended on the way, if it is ours to write."""
    _mend_index(folder)
    seen: dict[str, str] = {}
    with _advising():
        for run in RecordingSet(folder):
            _warn_of(run.name, run.id, run.warnings, seen)
            yield run


def _read(folder: Path, thresholds: Thresholds | None, metrics: Metrics | None, ray: str | None) -> list[Summary]:
    _mend_index(folder)
    with _advising(), workers(ray) as pool:
        runs = summarize_set(folder, thresholds, metrics, pool=pool)
    seen: dict[str, str] = {}
    for run in runs:
        _warn_of(run.name, run.trial.id, run.warnings, seen)
    return runs


def summaries(
    folder: Path,
    where: dict[str, str],
    thresholds: Thresholds | None = None,
    metrics: Metrics | None = None,
    ray: str | None = None,
) -> list[Summary]:
    _note_doubts(folder, chosen := select(_read(folder, thresholds, metrics, ray), where))
    return chosen


def _note_doubts(folder: Path, runs: list[Summary]) -> None:
    if excluded := sorted(excluded_runs(folder) & {run.name for run in runs}):
        say(f"note: this counts {counted(len(excluded), 'run')} that the published figures exclude; `check` lists them")
    for doubt in islice(other_models(runs), _FEW_NOTES):
        say(one_line(f"note: {doubt}"))
    if doubtful := [run for run in runs if run.row["disagreements"]]:
        more = f" (and so for {counted(len(doubtful) - 1, 'more run')})" if doubtful[1:] else ""
        warn(f"{doubtful[0].row['disagreements'][0]}{more}")


def tabulate(
    folder: Path,
    where: dict[str, str],
    table: Callable[[list[Summary]], Sequence[_Row]],
    columns: Columns,
    thresholds: Thresholds | None = None,
    metrics: Metrics | None = None,
    ray: str | None = None,
    **choosing: Any,
) -> tuple[list[_Row], list[Summary]]:
    """The rows that `where` keeps, and the runs that their table was made from."""
    chosen = choose(_read(folder, thresholds, metrics, ray), where, table, columns, **choosing)
    _note_doubts(folder, chosen.runs)
    for note in chosen.notes:
        say(f"note: {note}")
    return chosen.rows, chosen.runs


def print_rows(
    rows: Sequence[AnyRow], form: str, columns: Sequence[str] | None = None, declared: Columns = NO_COLUMNS
) -> None:
    click.echo(render(rows, form, columns, declared), nl=False)
    if not rows:
        say("no rows")


def telling(rows: Sequence[AnyRow], *keys: str) -> list[str]:
    """Columns that say nothing for this set are left out of a table."""
    return [key for key in keys if any(row[key] for row in rows)]


def note_gaps(runs: Sequence[Summary]) -> None:
    if partly := sum(run.row["lower_bound"] for run in runs) * any(run.tokens for run in runs):
        say(f"note: {counted(partly, 'run')} lacked some token counts, so token totals are lower bounds")
    if ungraded := sum(run.resolved is None for run in runs):
        say(f"note: {ungraded:,} of {counted(len(runs), 'run')} ungraded, and so not counted in a rate")
