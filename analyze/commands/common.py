"""Opening a set and printing rows, as every reading command does."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from seamtap.analyze.behaviour.stalls import Thresholds
from seamtap.analyze.custom import Metrics
from seamtap.analyze.selection import select
from seamtap.analyze.summary import Summary, summarize
from seamtap.analyze.tables import render
from seamtap.recordings.errors import DamagedRecording, SeamtapError
from seamtap.recordings.reader import RecordingSet, Run
from seamtap.recordings.rows import Row
from seamtap.recordings.terminal import counted, say, warn

TOKENS = ["prompt_tokens", "completion_tokens"]


def open_runs(folder: Path) -> Iterator[Run]:
    """Read a set, with its warnings. Its index is mended on the way, if it is ours to write."""
    from seamtap.recordings import index

    recordings = RecordingSet(folder)
    if not recordings.is_one_run and os.access(folder, os.W_OK):
        with contextlib.suppress(SeamtapError):  # no row is computed from the index
            index.refresh(folder)
    names: dict[str | None, str] = {}
    try:
        for run in recordings:
            if run.id and names.setdefault(run.id, run.name) != run.name:
                warn(f"{run.name} is a copy of {names[run.id]}, and both are counted; remove one")
            for message in run.warnings:
                warn(message)
            yield run
    except DamagedRecording as error:
        raise DamagedRecording(
            f"{error}. Restore that run, or move its folder out of the set to read the rest."
        ) from None


def summaries(
    folder: Path, where: dict[str, str], thresholds: Thresholds | None = None, metrics: Metrics | None = None
) -> list[Summary]:
    chosen = select([summarize(run, thresholds, metrics) for run in open_runs(folder)], where)
    if doubtful := [run for run in chosen if run.row["disagreements"]]:
        more = f" (and so for {counted(len(doubtful) - 1, 'more run')})" if doubtful[1:] else ""
        warn(f"{doubtful[0].row['disagreements'][0]}{more}")
    return chosen


def print_rows(rows: Sequence[Row], form: str, columns: Sequence[str] | None = None) -> None:
    click.echo(render(rows, form, columns), nl=False)
    if not rows:
        say("no rows")


def note_gaps(runs: Sequence[Summary]) -> None:
    if partly := sum(run.row["lower_bound"] for run in runs) * any(run.tokens for run in runs):
        say(f"note: {counted(partly, 'run')} lacked some token counts, so token totals are lower bounds")
    if ungraded := sum(run.resolved is None for run in runs):
        say(f"note: {ungraded:,} of {counted(len(runs), 'run')} ungraded, and so not counted in a rate")
