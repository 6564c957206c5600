"""Writing an export to disk."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from seamtap.analyze.calls import call_rows, step_rows
from seamtap.analyze.exports import FORMATS, private_file
from seamtap.analyze.exports.atif import to_atif
from seamtap.analyze.exports.evidence import INSTRUCTIONS, evidence_pack
from seamtap.analyze.exports.predictions import predictions
from seamtap.analyze.selection import select
from seamtap.analyze.summary import Summary, summarize
from seamtap.analyze.text.tables import json_text, render
from seamtap.recordings.columns import AnyRow
from seamtap.recordings.errors import SeamtapError, WrongUsage
from seamtap.recordings.reader import RecordingSet, Run, folder_name, read_run


def export(
    kind: str,
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    where: Mapping[str, str] | None = None,
    exclude: Sequence[str] = (),
    table: str | None = None,
    warn: Callable[[str], None] = lambda message: None,
) -> int:
    """Returns the number of runs that were written."""
    if kind not in FORMATS or (exclude and kind != "swebench") or (table and kind != "parquet"):
        raise WrongUsage(f"the formats are {', '.join(FORMATS)}; --exclude is for swebench, and --table for parquet")
    recordings, out = RecordingSet(folder), Path(out)
    recordings.require_outside(out)
    folders = {folder_name(each): each for each in recordings.folders}
    chosen = select([summarize(run) for run in recordings], where or {})
    if kind == "evidence":
        chosen = sorted(
            (run for run in chosen if run.resolved is False or run.row["failure"]), key=lambda run: run.case
        )
    if not chosen:
        raise SeamtapError(f"no {'unresolved ' if kind == 'evidence' else ''}run was chosen, so nothing was exported")

    def runs() -> Iterator[Run]:
        return (read_run(folders[run.name]) for run in chosen)

    if kind == "swebench":
        rows = predictions(runs(), exclude, warn)
        private_file(out).write_text(render(rows, "json" if out.suffix == ".json" else "jsonl"))
        return len(rows)
    if kind == "parquet":
        _parquet(chosen, runs, out, table)
        return len(chosen)
    written = _atif(runs(), out, len(chosen)) if kind == "atif" else _evidence(chosen, runs(), out)
    if written < len(chosen):
        warn(f"{len(chosen) - written} of the runs have no recorded conversation, and were left out")
    return written


def _parquet(chosen: list[Summary], runs: Callable[[], Iterator[Run]], out: Path, table: str | None) -> None:
    from seamtap.analyze.exports.parquet import TABLES, write_parquet

    is_file = out.suffix == ".parquet"
    for name in [table] if table else [out.stem if out.stem in TABLES else "runs"] if is_file else TABLES:
        rows: Sequence[AnyRow] = (
            [run.row for run in chosen]
            if name == "runs"
            else [*call_rows(runs())]
            if name == "calls"
            else [*step_rows(runs())]
        )
        write_parquet(rows, private_file(out if is_file else out / f"{name}.parquet"), TABLES[name])


def _atif(runs: Iterator[Run], out: Path, count: int) -> int:
    if out.suffix == ".json" and count > 1:
        raise WrongUsage(f"{count} runs cannot go into one ATIF file; give a folder as --out")
    written = 0
    for run in runs:
        if trajectory := to_atif(run):
            private_file(out if out.suffix == ".json" else out / f"{run.name}.json").write_text(
                json_text(trajectory, is_indented=True)
            )
            written += 1
    return written


def _evidence(chosen: list[Summary], runs: Iterator[Run], out: Path) -> int:
    sheet = out / "labels.csv"
    if sheet.exists():
        raise SeamtapError(f"{sheet} exists, and may hold a reviewer's work; export into another folder")
    cases = []
    for summary, run in zip(chosen, runs, strict=True):
        if pack := evidence_pack(run):
            private_file(out / f"{summary.case}.md").write_text(pack, encoding="utf-8")
            cases.append({"case": summary.case, "failure": None, "note": None})
    if cases:
        private_file(sheet).write_text(render(cases, "csv"))
        private_file(out / "README.md").write_text(INSTRUCTIONS)
    return len(cases)
