"""claims.json: the figures of a recording set, and the digest of every file they rest on."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from seamtap import __version__
from seamtap.analyze.ablation import ablate
from seamtap.analyze.overview import overview
from seamtap.analyze.summary import Summary
from seamtap.recordings import names
from seamtap.recordings.documents import read_document, write_document
from seamtap.recordings.errors import SeamtapError
from seamtap.recordings.reader import RecordingSet
from seamtap.recordings.rows import Row

CLAIMS_FORMAT = 1

_RUN_KEYS: tuple[str, ...] = ("run", "labels", "calls", "prompt_tokens", "completion_tokens", "cached_tokens", "tokens")
_RUN_KEYS += ("unmetered_calls", "refused_calls", "lower_bound", "resolved", "evidence", "totals_from")
_RULE_BASED = ("stalled_runs", "failures", "stalls", "tool_errors", "typical_path", "typical_path_runs", "reading")


def _runs(runs: Sequence[Summary]) -> list[Row]:
    return [{key: run.row[key] for key in _RUN_KEYS} for run in runs]


def _analyze(runs: Sequence[Summary], by: Sequence[str]) -> list[Row]:
    return [{key: value for key, value in row.items() if key not in _RULE_BASED} for row in overview(runs, by)]


def _ablate(runs: Sequence[Summary], by: Sequence[str]) -> list[Row]:
    return [{key: value for key, value in row.items() if key not in _RULE_BASED} for row in ablate(runs, by)]


# A changed definition gets a new version here, and the old one stays, so that old claims keep checking.
METRICS: dict[tuple[str, int], Callable[..., list[Row]]] = {
    ("runs", 1): _runs,
    ("analyze", 1): _analyze,
    ("ablate", 1): _ablate,
}


class Figure(msgspec.Struct):
    metric: str
    version: int
    parameters: dict[str, Any]
    rows: list[Row]


class Claims(msgspec.Struct):
    format: int
    seamtap: str
    files: dict[str, str]
    figures: list[Figure]


def figure(metric: str, runs: Sequence[Summary], **parameters: Any) -> Figure:
    version = max(version for name, version in METRICS if name == metric)
    return Figure(metric, version, parameters, METRICS[metric, version](runs, **parameters))


def file_digests(recordings: RecordingSet) -> dict[str, str]:
    """The plan, and every file in a run's folder except hidden ones such as .DS_Store."""
    root = recordings.root
    paths = [root / names.PLAN, *(path for folder in recordings.folders for path in sorted(folder.rglob("*")))]
    digests = {}
    for path in paths:
        if path.is_file() and not path.name.startswith(".") and path != root / names.CLAIMS:
            with path.open("rb") as file:
                digests[path.relative_to(root).as_posix()] = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
    return digests


def write_claims(root: Path, files: dict[str, str], figures: list[Figure]) -> None:
    write_document(root / names.CLAIMS, Claims(CLAIMS_FORMAT, __version__, files, figures))


def read_claims(root: Path) -> Claims:
    path = root / names.CLAIMS
    if not path.is_file():
        raise SeamtapError(f"{root} has no {names.CLAIMS}, so there is nothing to check; `seamtap publish` writes it")
    return read_document(path, Claims, CLAIMS_FORMAT)
