"""seamtap publish and check."""

from pathlib import Path

import click

from seamtap.analyze import audit
from seamtap.analyze.commands import options
from seamtap.analyze.commands.common import note_gaps
from seamtap.recordings import names
from seamtap.recordings.terminal import counted, one_line, say, warn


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


COMMANDS = [publish, check]
