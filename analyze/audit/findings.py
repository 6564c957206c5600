"""What an audit can find."""

import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from seamtap.recordings.rows import Row

FindingKind = Literal["evidence_changed", "evidence_incomplete", "number_differs"]


class Finding(NamedTuple):
    kind: FindingKind
    message: str


class Detailed(Finding):
    """Also has the parts of its message apart, for a program to read."""

    details: Row


def finding(
    kind: FindingKind, what: str, file: Path | str | None = None, line: int | None = None, **values: Any
) -> Finding:
    """`what` follows the file's name, or its name and line."""
    found = Detailed(kind, what if file is None else f"{file}, line {line}: {what}" if line else f"{file} {what}")
    found.details = {"file": file and str(file), "line": line, **values}
    return found


def from_damage(error: Exception) -> Finding:
    place = re.fullmatch(r"(.+?\.jsonl), line (\d+): (.*)", str(error), re.S)
    if place:
        return finding("evidence_changed", place[3], place[1], int(place[2]))
    return finding("evidence_changed", str(error))


def as_row(found: Finding) -> Row:
    empty = dict.fromkeys(("file", "line", "claimed", "recomputed"))
    return {"kind": found.kind, "message": found.message, **empty, **getattr(found, "details", {})}
