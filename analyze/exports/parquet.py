"""Rows as Parquet."""

import json
from collections.abc import Sequence
from pathlib import Path

import pyarrow
import pyarrow.parquet

from seamtap.recordings.rows import Row

TABLES = ("runs", "calls", "steps")


def write_parquet(rows: Sequence[Row], path: Path) -> None:
    """Labels become a map. Other nested values become JSON text, so that files of different sets have one schema."""
    columns = {}
    for key in rows[0] if rows else ["run"]:
        values = [row[key] for row in rows]
        if key == "labels":
            columns[key] = pyarrow.array(
                [list(each.items()) for each in values], pyarrow.map_(pyarrow.string(), pyarrow.string())
            )
        else:
            columns[key] = pyarrow.array(
                [json.dumps(each) if isinstance(each, dict | list) else each for each in values], _type_of(key)
            )
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


def _type_of(key: str) -> "pyarrow.DataType":
    if key in ("stream", "lower_bound", "resolved", "failed", "rejected", "polling", "accepted"):
        return pyarrow.bool_()
    if key.endswith(("_ms", "_growth", "_minutes", "seconds", "cost")):
        return pyarrow.float64()
    counts = ("tokens", "call", "calls", "step", "steps", "status", "thread", "code", "polls", "retries", "subagents")
    more = ("compactions", "context", "files_changed", "tool_failures", "attempt", "interventions")
    return pyarrow.int64() if key.endswith((*counts, *more)) else pyarrow.string()
