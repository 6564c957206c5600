"""Rows as Parquet."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow
import pyarrow.parquet

from seamtap.analyze.calls import CALL_COLUMNS, STEP_COLUMNS
from seamtap.analyze.summary import RUN_COLUMNS
from seamtap.analyze.text.tables import json_text
from seamtap.recordings.columns import NO_COLUMNS, AnyRow, Columns

TABLES = {"runs": RUN_COLUMNS, "calls": CALL_COLUMNS, "steps": STEP_COLUMNS}
_TYPES = {float: pyarrow.float64(), int: pyarrow.int64(), bool: pyarrow.bool_(), str: pyarrow.string()}


def write_parquet(rows: Sequence[AnyRow], path: Path, declared: Columns = NO_COLUMNS) -> None:
    """Labels become a map. Other nested values become JSON text, so that files of different sets have one schema."""
    arrays = {}
    for key in rows[0] if rows else declared:
        values = [row[key] for row in rows]
        if key == "labels":
            arrays[key] = pyarrow.array([list(each.items()) for each in values], pyarrow.map_(_TYPES[str], _TYPES[str]))
            continue
        # Without a declaration, pyarrow goes by the values.
        fitting = (
            [kind for plain, kind in _TYPES.items() if plain in declared[key].types | {str}] if declared else [None]
        )
        arrays[key] = pyarrow.array(
            [json_text(each) if isinstance(each, dict | list) else each for each in values], fitting[0]
        )
    pyarrow.parquet.write_table(pyarrow.table(arrays), path)
