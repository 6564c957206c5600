"""The rows of `seamtap calls`."""

from collections.abc import Iterable, Iterator, Mapping

from seamtap.analyze.selection import equals, require_known
from seamtap.recordings.reader import Run
from seamtap.recordings.rows import Row, request_columns, response_columns


def call_rows(runs: Iterable[Run], where: Mapping[str, str] | None = None) -> Iterator[Row]:
    """A row for each call, of any kind. `where` names labels of its run or keys of the row."""
    where = where or {}
    known: set[str] = set()
    for run in runs:
        labels = run.labels
        known |= labels.keys()
        for call in run.calls:
            row = request_columns(run.name, call.request) | response_columns(call.response)
            known |= row.keys()
            if all(equals(labels.get(key, row.get(key)), wanted) for key, wanted in where.items()):
                yield row
    if known:
        require_known(where, known, "label or column")
