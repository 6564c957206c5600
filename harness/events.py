"""Events that a harness in any language reports, by appending JSON lines to the file that SEAMTAP_EVENTS names."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from seamtap.recordings.jsonvalues import Json, as_text, parse
from seamtap.recordings.redact import REDACTED, is_secret_name, safe_text

VARIABLE = "SEAMTAP_EVENTS"
UNREADABLE = "unreadable"
MAX_BYTES = 16 << 20
_MAX_NESTING = 50


def report(name: str, data: Json) -> None:
    """Does nothing outside `seamtap record`."""
    if path := os.environ.get(VARIABLE):
        with open(path, "a", encoding="utf-8") as file:
            file.write(json.dumps({"event": name, **data}) + "\n")


def read_events(path: Path, secrets: Sequence[str]) -> Iterator[tuple[str, Json]]:
    """Each line's name and data. A line that is no event is kept as text, under the name `unreadable`."""
    if not path.is_file():
        return
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text, is_cut = file.read(MAX_BYTES), bool(file.read(1))
    for line in filter(str.strip, text.split("\n")):
        data = parse(line)
        name = isinstance(data, dict) and (as_text(data.pop("event", None)) or ("seam" in data and "seam"))
        if name and _depth_is_within(data, _MAX_NESTING) and (name != "seam" or as_text(data.get("seam"))):
            yield safe_text(name, secrets), _safe(data, secrets)
        else:
            yield UNREADABLE, {"line": safe_text(line[:1000], secrets)}
    if is_cut:
        yield UNREADABLE, {"line": f"(the file goes on past {MAX_BYTES >> 20} MB)"}


def _depth_is_within(value: object, depth: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth >= 0 and all(_depth_is_within(each, depth - 1) for each in inner)


def _safe(data: Json, secrets: Sequence[str]) -> Json:
    def clean(value: object) -> object:
        if isinstance(value, dict):
            return _safe(value, secrets)
        return (
            list(map(clean, value))
            if isinstance(value, list)
            else safe_text(value, secrets)
            if isinstance(value, str)
            else value
        )

    return {
        safe_text(key, secrets): REDACTED if is_secret_name(key) and isinstance(value, str) else clean(value)
        for key, value in data.items()
    }
