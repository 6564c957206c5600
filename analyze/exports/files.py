"""Writing an export to disk."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from seamtap.analyze.audit.claims import excluded_runs
from seamtap.analyze.calls import calls_of, steps_of
from seamtap.analyze.exports import FORMATS, private_file, warn_of_others
from seamtap.analyze.exports.atif import to_atif
from seamtap.analyze.exports.evidence import INSTRUCTIONS, evidence_pack
from seamtap.analyze.exports.messages import examples
from seamtap.analyze.exports.predictions import predictions
from seamtap.analyze.selection import conditions_of, doubt_about_choice, might_meet, select
from seamtap.analyze.sets import summarize_set
from seamtap.analyze.sets.mapping import Mapped, OnDamage, map_runs
from seamtap.analyze.sets.workers import WorkerPool, in_turn
from seamtap.analyze.summary import Summary
from seamtap.analyze.text.tables import json_text, render
from seamtap.recordings import names
from seamtap.recordings.documents import replacing
from seamtap.recordings.errors import SeamtapError, WrongUsage
from seamtap.recordings.logfile import make_private_folder
from seamtap.recordings.reader import RecordingSet, Run, folder_name, read_run
from seamtap.recordings.terminal import counted

_EachRun = Callable[[Callable[[Run], Any]], Iterator[Mapped[Any]]]
_IN_ONE_FILE = {"messages": "train.jsonl", "sqlite": "runs.db", "otlp": "spans.pb", "swebench": "preds.jsonl"}
_SUFFIX_OF_ONE = {"atif": ".json", "parquet": ".parquet"}  # with which these write one file, and no folder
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
    text: bool = False,
) -> int:
    """Returns the number of runs that were written."""
    if kind not in FORMATS or (exclude and kind != "swebench") or (table and kind != "parquet"):
        raise WrongUsage(f"the formats are {', '.join(FORMATS)}; --exclude is for swebench, and --table for parquet")
    if (patterns or counts_only) and kind != "redacted":
        raise WrongUsage("--pattern and --counts-only are for redacted")
    if text and kind != "otlp":
        raise WrongUsage("--text is for otlp; the other formats say in the manual whether they have text")
    recordings, out = RecordingSet(folder), Path(out)
    recordings.require_outside(out)
    if out.is_file() and kind not in _IN_ONE_FILE and out.suffix != _SUFFIX_OF_ONE.get(kind):
        raise WrongUsage(f"{kind} is written into a folder, and {out} is a file")
    if kind == "plots":
        from seamtap.analyze.report.writing import write_plots

        return write_plots(recordings, out, where or {}, pool, on_damage, warn)
    if kind in _IN_ONE_FILE and out.is_dir():
        raise WrongUsage(f"{kind} is one file, such as {_IN_ONE_FILE[kind]}, and {out} is a folder")
    folders = {folder_name(each): each for each in recordings.folders}
    chosen = select(runs := summarize_set(folder, pool=pool, on_damage=on_damage), where or {})
    if kind == "evidence":
        chosen = sorted(
            (run for run in chosen if run.resolved is False or run.row["failure"]), key=lambda run: run.case
        )
    if not chosen:
        raise SeamtapError(f"no {'unresolved ' if kind == 'evidence' else ''}run was chosen, so nothing was exported")
    for message in (message for run in chosen for message in run.warnings):
        warn(message)
    for message in doubt_about_choice(len(might_meet(runs, conditions_of(where or {})))):
        warn(message)
    if excluded := excluded_runs(recordings.root) & {run.name for run in chosen}:
        warn(f"this export has {counted(len(excluded), 'run')} that the published figures exclude; `check` lists them")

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
    if kind == "sqlite":
        from seamtap.analyze.exports.database import rows_with_text, write_database

        make_private_folder(out.parent)
        write_database(out, chosen, (run.result for run in each_run(rows_with_text)))
        return len(chosen)
    writers = {
        "atif": lambda: _atif(recordings, chosen, each_run, out, warn),
        "evidence": lambda: _evidence(chosen, each_run, out),
        "messages": lambda: _in_one_file(out, (render(run.result, "jsonl").encode() for run in each_run(examples))),
        "otlp": lambda: _otlp(each_run, out, text),
    }
    written, lack = writers[kind](), "call with a time" if kind == "otlp" else "recorded conversation"
    if not written:
        raise SeamtapError(f"none of the runs has a {lack}, so nothing was exported")
    if written < len(chosen):
        warn(f"{len(chosen) - written} of the runs have no {lack}, and were left out")
    return written


def _in_one_file(out: Path, pieces: Iterable[bytes], frame: tuple[bytes, bytes, bytes] = (b"", b"", b"")) -> int:
    """A piece for each run, with what goes before, between and after them. Returns how many were not empty."""
    pieces = filter(None, pieces)
    if (first := next(pieces, None)) is None:
        return 0
    make_private_folder(out.parent)
    with replacing(out) as draft, draft.open("wb") as file:
        file.write(frame[0] + first)
        written = 1 + sum(file.write(frame[1] + piece) > 0 for piece in pieces)
        file.write(frame[2])
    return written


def _otlp(each_run: _EachRun, out: Path, with_text: bool) -> int:
    from seamtap.analyze.exports.otlp import to_trace

    form = out.suffix.lower()
    traces = filter(
        None,
        (run.result for run in each_run(partial(to_trace, with_text=with_text, as_json=form in (".json", ".jsonl")))),
    )
    if form == ".json":
        pieces = (json_text(each["resourceSpans"][0]).encode() for each in traces)
        return _in_one_file(out, pieces, (b'{"resourceSpans":[', b",\n", b"]}\n"))
    # Protobuf messages that follow each other are read as one.
    return _in_one_file(out, (f"{json_text(each)}\n".encode() for each in traces) if form == ".jsonl" else traces)


def _parquet(chosen: list[Summary], each_run: _EachRun, out: Path, table: str | None) -> None:
    from seamtap.analyze.exports.parquet import TABLES, write_parquet

    is_file = out.suffix == ".parquet"
    for name in [table] if table else [out.stem if out.stem in _ROWS_OF else "runs"] if is_file else _ROWS_OF:
        rows_of = _ROWS_OF[name]
        rows = [row for run in each_run(rows_of) for row in run.result] if rows_of else [run.row for run in chosen]
        write_parquet(rows, private_file(out if is_file else out / f"{name}.parquet"), TABLES[name])


def _atif_text(run: Run) -> str | None:
    return json_text(trajectory, is_indented=True) if (trajectory := to_atif(run)) else None


def _atif(
    recordings: RecordingSet, chosen: list[Summary], each_run: _EachRun, out: Path, warn: Callable[[str], None]
) -> int:
    if out.suffix == ".json" and len(chosen) > 1:
        raise WrongUsage(f"{len(chosen)} runs cannot go into one ATIF file; give a folder as --out")
    files = {run.name: out if out.suffix == ".json" else out / f"{run.name}.json" for run in chosen}
    for file in files.values():
        if file.name.lower().startswith(names.OF_THE_SET):
            recordings.require_outside(file)
    written = set()
    for run in each_run(_atif_text):
        if run.result:
            private_file(files[run.name]).write_text(run.result, encoding="utf-8")
            written.add(run.name)
    warn_of_others(out, ".json", written, warn)
    return len(written)


def _evidence(chosen: list[Summary], each_run: _EachRun, out: Path) -> int:
    sheet = out / "labels.csv"
    if sheet.exists():
        raise SeamtapError(f"{sheet} exists, and may hold a reviewer's work; export into another folder")
    if (readme := out / "README.md").exists() and readme.read_bytes() != INSTRUCTIONS.encode():
        raise SeamtapError(f"{readme} exists, and the reviewer's instructions would replace it; choose another folder")
    cases, case_of = [], {run.name: run.case for run in chosen}
    for run in each_run(evidence_pack):
        if run.result:
            private_file(out / f"{case_of[run.name]}.md").write_text(run.result, encoding="utf-8")
            cases.append({"case": case_of[run.name], "failure": None, "note": None})
    if cases:
        private_file(sheet).write_text(render(cases, "csv"))
        private_file(readme).write_text(INSTRUCTIONS)
    return len(cases)
