"""Publishing a set's figures, and checking them against its JSONL alone."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from seamtap.analyze.claims import METRICS, Figure, figure, file_digests, read_claims, write_claims
from seamtap.analyze.rederive import contradictions
from seamtap.analyze.summary import Summary, summarize
from seamtap.recordings import names
from seamtap.recordings.errors import DamagedRecording, NewerFormat, SeamtapError
from seamtap.recordings.reader import RecordingSet, read_run

_USUAL_FACTORS = ("harness", "model", "cell")


class Finding(NamedTuple):
    kind: Literal["evidence_changed", "evidence_incomplete", "number_differs"]
    message: str


@dataclass
class Audit:
    findings: list[Finding] = field(default_factory=list)
    runs: list[Summary] = field(default_factory=list)
    files: int = 0
    figures: int = 0


def _read_evidence(recordings: RecordingSet) -> Audit:
    audit = Audit()
    seen: dict[str | None, str] = {}
    for folder in recordings.folders:
        try:
            run = read_run(folder)
        except DamagedRecording as error:
            audit.findings.append(Finding("evidence_changed", str(error)))
            continue
        problems = [f"{folder / names.WIRE}, line {line}: {problem}" for line, problem in contradictions(run)]
        problems += [
            f"{folder / name} belongs to another run" for name, head in run.headers.items() if head.id != run.id
        ]
        if run.id and seen.setdefault(run.id, run.name) != run.name:
            problems.append(f"{folder} is a copy of the run {seen[run.id]}")
        audit.findings += [Finding("evidence_changed", problem) for problem in problems]
        if not problems:
            audit.runs.append(summarize(run))
    return audit


def publish(path: str | os.PathLike[str], by: Sequence[str] = ()) -> Audit:
    """Write claims.json, with figures for each run, for the whole set, and for each group of `by`."""
    recordings = RecordingSet(path)
    files = file_digests(recordings)
    audit = _read_evidence(recordings)
    if audit.findings:
        raise DamagedRecording(f"nothing was published, because {audit.findings[0].message}")
    if file_digests(RecordingSet(path)) != files:
        raise SeamtapError(f"nothing was published, because {recordings.root} is still being recorded")
    by = list(by) or [label for label in _USUAL_FACTORS if any(label in run.row["labels"] for run in audit.runs)]
    figures = [figure("analyze", audit.runs, by=[])]
    figures += [figure("analyze", audit.runs, by=by)] if by else []
    if any("cell" in run.row["labels"] for run in audit.runs):
        figures.append(figure("ablate", audit.runs, by=[label for label in by if label != "cell"]))
    figures.append(figure("runs", audit.runs))
    write_claims(recordings.root, files, figures)
    audit.files, audit.figures = len(files), _count(figures)
    return audit


def check(path: str | os.PathLike[str]) -> Audit:
    """Verify every file and recompute every figure. Writes nothing, and never opens the index."""
    recordings = RecordingSet(path)
    claims = read_claims(recordings.root)
    audit = _read_evidence(recordings)
    is_readable = not audit.findings
    present = file_digests(recordings)
    for name in sorted(claims.files.keys() | present.keys()):
        if name not in present:
            audit.findings.append(Finding("evidence_incomplete", f"{recordings.root / name} is missing"))
        elif claims.files.get(name) != present[name]:
            what = "has changed" if name in claims.files else "was added"
            audit.findings.append(Finding("evidence_changed", f"{recordings.root / name} {what} since publication"))
    if not _count(claims.figures):
        audit.findings.append(Finding("evidence_incomplete", f"{names.CLAIMS} states no figure"))
    for claimed in claims.figures if is_readable else ():  # figures from part of a set would only be noise
        audit.findings += [Finding("number_differs", message) for message in _differences(claimed, audit.runs)]
    audit.files, audit.figures = len(present), _count(claims.figures)
    return audit


def _count(figures: list[Figure]) -> int:
    return sum(key not in ("run", "labels") for each in figures for row in each.rows for key in row)


def _row_name(row: dict[str, Any]) -> str:
    names = [str(row[key]) for key in ("run", "level") if key in row]
    return " ".join(names if "run" in row else [json.dumps(row.get("labels") or "the whole set"), *names])


def _differences(claimed: Figure, runs: Sequence[Summary]) -> Iterator[str]:
    compute = METRICS.get((claimed.metric, claimed.version))
    if compute is None:
        raise NewerFormat(
            f"this seamtap has no metric {claimed.metric!r} of version {claimed.version}. Upgrade seamtap."
        )
    try:
        rows = {_row_name(row): row for row in compute(runs, **claimed.parameters)}
    except (TypeError, SeamtapError) as error:
        yield f"{claimed.metric} cannot be computed with {json.dumps(claimed.parameters)}: {error}"
        return
    for row in claimed.rows:
        name = _row_name(row)
        if (actual := rows.pop(name, None)) is None:
            yield f"{claimed.metric}, {name}: claimed, but the recordings give no such row"
            continue
        # Keys that later releases add to a row were never claimed, so only the claimed ones are compared.
        for key, value in row.items():
            if key not in actual or not _same(value, actual[key]):
                both = f"claimed as {json.dumps(value)}, recomputed as {json.dumps(actual.get(key))}"
                yield f"{claimed.metric}, {name}: {key} is {both}"
    for name in rows:
        yield f"{claimed.metric}, {name}: the recordings give this row, but it is not claimed"


def _same(claimed: Any, actual: Any) -> bool:
    if isinstance(claimed, dict) and isinstance(actual, dict):
        return claimed.keys() == actual.keys() and all(_same(claimed[key], actual[key]) for key in claimed)
    if isinstance(claimed, list) and isinstance(actual, list):
        return len(claimed) == len(actual) and all(map(_same, claimed, actual))
    if isinstance(actual, float) and type(claimed) in (int, float):
        return abs(claimed) < 1e300 and math.isclose(claimed, actual, rel_tol=1e-12)  # platforms round differently
    return bool(claimed == actual) and isinstance(claimed, bool) == isinstance(actual, bool)
