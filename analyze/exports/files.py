"""Writing an export to disk."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from seamtap.analyze.calls import calls_of, steps_of
from seamtap.analyze.exports import FORMATS, private_file
from seamtap.analyze.exports.atif import to_atif
from seamtap.analyze.exports.evidence import INSTRUCTIONS, evidence_pack
from seamtap.analyze.exports.predictions import predictions
from seamtap.analyze.selection import select
from seamtap.analyze.sets import summarize_set
from seamtap.analyze.sets.mapping import Mapped, OnDamage, map_runs
from seamtap.analyze.sets.workers import WorkerPool, in_turn
from seamtap.analyze.summary import Summary
from seamtap.analyze.text.tables import json_text, render
from seamtap.recordings.errors import SeamtapError, WrongUsage
from seamtap.recordings.reader import RecordingSet, Run, folder_name, read_run

_EachRun = Callable[[Callable[[Run], Any]], Iterator[Mapped[Any]]]
_ROWS_OF: dict[str, Callable[[Run], Any] | None] = {"runs": None, "calls": calls_of, "steps": steps_of}


def export(
    kind: str,
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    where: Mapping[str, str] | None = None,
    exclude: Sequence[str] = (),
    table: str | None = None,
    patterns: Sequence[str] = (),
    counts_only: bool = False,
    warn: Callable[[str], None] = lambda message: None,
    pool: WorkerPool = in_turn,
    on_damage: OnDamage = None,
) -> int:
    """Returns the number of runs that were written."""
    if kind not in FORMATS or (exclude and kind != "swebench") or (table and kind != "parquet"):
        raise WrongUsage(f"the formats are {', '.join(FORMATS)}; --exclude is for swebench, and --table for parquet")
    if (patterns or counts_only) and kind != "redacted":
        raise WrongUsage("--pattern and --counts-only are for redacted")
    recordings, out = RecordingSet(folder), Path(out)
    recordings.require_outside(out)
    folders = {folder_name(each): each for each in recordings.folders}
    chosen = select(summarize_set(folder, pool=pool, on_damage=on_damage), where or {})
    if kind == "evidence":
        chosen = sorted(
            (run for run in chosen if run.resolved is False or run.row["failure"]), key=lambda run: run.case
        )
    if not chosen:
        raise SeamtapError(f"no {'unresolved ' if kind == 'evidence' else ''}run was chosen, so nothing was exported")

    def each_run(function: Callable[[Run], Any]) -> Iterator[Mapped[Any]]:
        return map_runs(function, [folders[run.name] for run in chosen], pool, on_damage)

    if kind == "redacted":
        from seamtap.analyze.exports.redacted import write_redacted

        return write_redacted(recordings, each_run, out, patterns, counts_only, warn)
    if kind == "swebench":
        rows = predictions((read_run(folders[run.name], calls=False) for run in chosen), exclude, warn)
        private_file(out).write_text(render(rows, "json" if out.suffix == ".json" else "jsonl"))
        return len(rows)
    if kind == "parquet":
        _parquet(chosen, each_run, out, table)
        return len(chosen)
    written = _atif(each_run, out, len(chosen)) if kind == "atif" else _evidence(chosen, each_run, out)
    if written < len(chosen):
        warn(f"{len(chosen) - written} of the runs have no recorded conversation, and were left out")
    return written


def _parquet(chosen: list[Summary], each_run: _EachRun, out: Path, table: str | None) -> None:
    from seamtap.analyze.exports.parquet import TABLES, write_parquet

    is_file = out.suffix == ".parquet"
    for name in [table] if table else [out.stem if out.stem in _ROWS_OF else "runs"] if is_file else _ROWS_OF:
        rows_of = _ROWS_OF[name]
        rows = [row for run in each_run(rows_of) for row in run.result] if rows_of else [run.row for run in chosen]
        write_parquet(rows, private_file(out if is_file else out / f"{name}.parquet"), TABLES[name])


def _write_atif(out: Path, run: Run) -> bool:
    if trajectory := to_atif(run):
        file = private_file(out if out.suffix == ".json" else out / f"{run.name}.json")
        file.write_text(json_text(trajectory, is_indented=True), encoding="utf-8")
    return bool(trajectory)


def _atif(each_run: _EachRun, out: Path, count: int) -> int:
    if out.suffix == ".json" and count > 1:
        raise WrongUsage(f"{count} runs cannot go into one ATIF file; give a folder as --out")
    return sum(run.result for run in each_run(partial(_write_atif, out)))


def _evidence(chosen: list[Summary], each_run: _EachRun, out: Path) -> int:
    sheet = out / "labels.csv"
    if sheet.exists():
        raise SeamtapError(f"{sheet} exists, and may hold a reviewer's work; export into another folder")
    cases, case_of = [], {run.name: run.case for run in chosen}
    for run in each_run(evidence_pack):
        if run.result:
            private_file(out / f"{case_of[run.name]}.md").write_text(run.result, encoding="utf-8")
            cases.append({"case": case_of[run.name], "failure": None, "note": None})
    if cases:
        private_file(sheet).write_text(render(cases, "csv"))
        private_file(out / "README.md").write_text(INSTRUCTIONS)
    return len(cases)
