"""The commands that read recordings."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click

from seamtap.analyze import audit, options
from seamtap.analyze.calls import call_rows
from seamtap.analyze.overview import overview
from seamtap.analyze.selection import select
from seamtap.analyze.summary import Summary, summarize
from seamtap.analyze.tables import render
from seamtap.analyze.transcript import transcript
from seamtap.recordings import names
from seamtap.recordings.errors import SeamtapError
from seamtap.recordings.reader import RecordingSet, Run
from seamtap.recordings.rows import Row
from seamtap.recordings.terminal import counted, one_line, printable, say, warn

_TOKENS = ["prompt_tokens", "completion_tokens"]
ANALYZE_COLUMNS = ["labels", "runs", "resolved", "rate", "calls", *_TOKENS, "tokens_per_resolved"]
ANALYZE_COLUMNS += ["median_latency_ms", "median_ttft_ms"]


def open_set(folder: Path) -> RecordingSet:
    """Open a set for reading, and mend its index on the way if it is ours to write."""
    from seamtap.recordings import index

    recordings = RecordingSet(folder)
    if not recordings.is_one_run and os.access(folder, os.W_OK):
        with contextlib.suppress(SeamtapError):  # no row is computed from the index
            index.refresh(folder)
    return recordings


def warned(runs: Iterable[Run]) -> Iterator[Run]:
    for run in runs:
        for message in run.warnings:
            warn(message)
        yield run


def summaries(folder: Path, where: dict[str, str]) -> list[Summary]:
    return select([summarize(run) for run in warned(open_set(folder))], where)


def print_rows(rows: Sequence[Row], form: str, columns: Sequence[str] | None = None) -> None:
    click.echo(render(rows, form, columns), nl=False)
    if not rows:
        say("no rows")


def note_gaps(runs: Sequence[Summary]) -> None:
    if unmetered := sum(run.row["unmetered_calls"] for run in runs):
        say(f"note: {counted(unmetered, 'call')} had no final usage, so token totals are lower bounds")
    if ungraded := sum(run.resolved is None for run in runs):
        say(f"note: {ungraded:,} of {counted(len(runs), 'run')} ungraded, and so not counted in a rate")


@click.command()
@click.argument("folder", metavar="DIR/RUN", type=click.Path(path_type=Path))
@click.option("--call", "number", type=int, metavar="N", help="Only this call, with its whole prompt.")
@click.option("--request", is_flag=True, help="Print the exact bytes that the agent sent in that call.")
@click.option("--forwarded", is_flag=True, help="Print the exact bytes that the server was sent.")
@click.option("--response", is_flag=True, help="Print the exact bytes that the server sent.")
@click.option("--full", is_flag=True, help="Do not shorten long messages.")
def show(folder: Path, number: int | None, request: bool, forwarded: bool, response: bool, full: bool) -> None:
    """Print a run's transcript, or one body's exact bytes."""
    bodies = request + forwarded + response
    if bodies > 1 or (bodies and number is None):
        raise click.UsageError("give --call N with one of --request, --forwarded and --response")
    recordings = RecordingSet(folder)
    if len(recordings) > 1:
        raise click.UsageError(f"{folder} has {len(recordings)} runs; name one, such as {recordings.folders[0]}")
    (run,) = warned(recordings)
    if not bodies or number is None:
        for line in transcript(run, only=number, full=full):
            click.echo(line)
        return
    call = run.call(number)
    if call.response is None if response else call.request.body is None:
        raise SeamtapError(f"that body of call {number} was not recorded: the call is {call.outcome}")
    body = call.response_body() if response else call.request_body() if request else call.forwarded_body()
    if sys.stdout.isatty():  # a terminal would obey escape sequences in it
        click.echo(printable(body.decode(errors="replace")))
    else:
        click.echo(body, nl=False)


@click.command()
@options.folder
@options.where
@options.form
def calls(folder: Path, where: dict[str, str], form: str) -> None:
    """Print a row for each call."""
    columns = ["run", "call", "api", "model", "status", "outcome", "usage", *_TOKENS, "cached_tokens"]
    print_rows(list(call_rows(warned(open_set(folder)), where)), form, [*columns, "latency_ms", "ttft_ms", "error"])


@click.command()
@options.folder
@options.where
@options.form
def runs(folder: Path, where: dict[str, str], form: str) -> None:
    """Print a row for each run."""
    rows = [run.row for run in summaries(folder, where)]
    print_rows(rows, form, ["run", "labels", "calls", *_TOKENS, "unmetered_calls", "refused_calls", "resolved"])


@click.command()
@options.folder
@options.by
@options.where
@options.form
def analyze(folder: Path, by: list[str], where: dict[str, str], form: str) -> None:
    """Print resolution, tokens and timings, for the set or for groups of its runs."""
    chosen = summaries(folder, where)
    print_rows(overview(chosen, by), form, ANALYZE_COLUMNS)
    note_gaps(chosen)


@click.command(name="index")
@options.folder
def rebuild_index(folder: Path) -> None:
    """Rebuild index.db from the JSONL."""
    from seamtap.recordings import index

    if RecordingSet(folder).is_one_run:
        raise click.UsageError(f"{folder} is one run; give the folder that holds the runs")
    if problems := index.refresh(folder, rebuild=True):
        raise SeamtapError("left out of the index: " + "; ".join(problems))
    say(f"Rebuilt {folder / names.INDEX}")


@click.command()
@options.folder
@options.by
def publish(folder: Path, by: list[str]) -> None:
    """Write the set's figures and file digests to claims.json."""
    result = audit.publish(folder, by)
    for message in (message for run in result.runs for message in run.warnings):
        warn(message)
    say(f"Wrote {folder / names.CLAIMS}: {counted(result.figures, 'figure')} from {counted(result.files, 'file')}")
    note_gaps(result.runs)


@click.command()
@options.folder
def check(folder: Path) -> None:
    """Recompute the published figures from the JSONL.

    Exit status 1 on any difference.
    """
    result = audit.check(folder)
    for message in (message for run in result.runs for message in run.warnings):
        warn(message)
    for finding in result.findings:
        click.echo(one_line(f"{finding.kind.replace('_', ' ')}: {finding.message}"))
    if result.findings:
        click.echo(f"FAILED: {counted(len(result.findings), 'finding')}")
        raise SystemExit(1)
    click.echo(f"OK: {counted(result.files, 'file')} unchanged, and {counted(result.figures, 'figure')} recomputed")
    note_gaps(result.runs)


COMMANDS = [show, calls, runs, analyze, rebuild_index, publish, check]
