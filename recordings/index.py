"""index.db: a row for each run and call. It is derived from the JSONL, and no figure is computed from it."""

import importlib
import os
import sqlite3
import sys
from collections.abc import Iterable
from contextlib import closing
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from seamtap.recordings import names
from seamtap.recordings.chain import SEAL, SEAL_SIZE, ChainReader, Position
from seamtap.recordings.errors import SeamtapError
from seamtap.recordings.logfile import read_records
from seamtap.recordings.reader import evidence_files, read_run, run_folders
from seamtap.recordings.records import Request, Response
from seamtap.recordings.rows import Row, request_columns, response_columns, run_columns
from seamtap.recordings.tally import Tally

SCHEMA_VERSION = 1
_TOKENS = dict.fromkeys(("prompt_tokens", "completion_tokens", "cached_tokens"), int)
_RUNS = {
    "run": str,
    "labels": str,
    "calls": int,
    **_TOKENS,
    **dict.fromkeys(("unmetered_calls", "refused_calls", "lower_bound", "resolved", "exit_code"), int),
}
_CALLS = {
    "run": str,
    "call": int,
    "time": str,
    "method": str,
    "path": str,
    "api": str,
    "model": str,
    "stream": int,
    "edits": str,
    "status": int,
    "outcome": str,
    "usage": str,
    **_TOKENS,
    "reasoning_tokens": int,
    "latency_ms": float,
    "ttft_ms": float,
    "finish_reason": str,
    "error": str,
}
_TABLES: dict[str, tuple[dict[str, type], tuple[str, ...]]] = {
    "runs": (_RUNS, ("run",)),
    "calls": (_CALLS, ("run", "call")),
    "progress": ({"run": str, "state": str}, ("run",)),
}
_UNANSWERED = response_columns(None)
_ANSWER = f"UPDATE calls SET {', '.join(f'{name} = ?' for name in _UNANSWERED)} WHERE run = ? AND call = ?"
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class _Progress(msgspec.Struct):
    """How far a run has been indexed."""

    files: dict[str, tuple[int, int]] = {}  # each file's size and modification time
    position: Position = msgspec.field(default_factory=Position)
    tally: Tally = msgspec.field(default_factory=Tally)
    last_call: int = 0


@cache
def load_sqlite_utils() -> Any:
    """It is slow to import, and only a new index needs it. A proxy loads it first, so that no call waits for it."""
    # It imports pandas wherever that is installed, which alone would double a proxy's memory.
    hides_pandas = "pandas" not in sys.modules
    if hides_pandas:
        sys.modules["pandas"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("sqlite_utils")
    finally:
        if hides_pandas:
            sys.modules.pop("pandas", None)


def refresh(root: Path, runs: Iterable[str] | None = None, *, rebuild: bool = False) -> list[str]:
    """Bring the index up to date, for all runs or only the named ones. Returns why any run was left out."""
    path = root / names.INDEX
    try:
        try:
            if not rebuild:
                return _refresh(root, runs)
        except (sqlite3.DatabaseError, msgspec.DecodeError, UnicodeError) as error:
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF not in _DAMAGED:
                raise
        for suffix in ("", "-journal", "-wal", "-shm"):
            Path(f"{path}{suffix}").unlink(missing_ok=True)
        return _refresh(root, None)
    except (sqlite3.Error, OSError) as error:
        raise SeamtapError(f"{path} was not updated: {error}") from None


def _refresh(root: Path, runs: Iterable[str] | None) -> list[str]:
    path = root / names.INDEX
    if not path.exists():
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW, 0o600))
    with closing(sqlite3.connect(path, timeout=1, isolation_level=None)) as db:
        db.execute("PRAGMA page_size = 1024")  # rows are short, and a set of one run stays small
        db.execute("PRAGMA synchronous = OFF")  # it can always be rebuilt
        db.execute("BEGIN IMMEDIATE")
        if _create_if_new(db) or runs is None:
            folders = run_folders(root)
            _verify(db, {folder.name for folder in folders})
        else:
            folders = [root / name for name in runs]
        problems = []
        for folder in folders:
            try:
                _index_run(db, folder)
            except (SeamtapError, OSError) as error:
                _forget(db, folder.name)
                problems.append(str(error))
        db.execute("COMMIT")
        return problems


def _create_if_new(db: sqlite3.Connection) -> bool:
    if db.execute("PRAGMA user_version").fetchone() == (SCHEMA_VERSION,):
        return False
    with closing(load_sqlite_utils().Database(memory=True)) as schema:
        for table, (columns, key) in _TABLES.items():
            db.execute(f"DROP TABLE IF EXISTS {table}")
            db.execute(schema.create_table_sql(table, dict(columns), pk=key if len(key) > 1 else key[0]))
    db.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
    return True


def _verify(db: sqlite3.Connection, present: set[str]) -> None:
    """Forget the runs that are gone, and those whose rows are."""
    if db.execute("PRAGMA quick_check").fetchone() != ("ok",):
        raise sqlite3.DatabaseError("the index is damaged")
    counts = dict(db.execute("SELECT run, count(*) FROM calls GROUP BY run"))
    listed = {name for (name,) in db.execute("SELECT run FROM runs")}
    for name in counts.keys() | listed | {name for (name,) in db.execute("SELECT run FROM progress")}:
        if name not in present or name not in listed or counts.get(name, 0) != _progress(db, name).last_call:
            _forget(db, name)


def _progress(db: sqlite3.Connection, run: str) -> _Progress:
    row = db.execute("SELECT state FROM progress WHERE run = ?", [run]).fetchone()
    return msgspec.json.decode(str(row[0]), type=_Progress) if row else _Progress()


def _forget(db: sqlite3.Connection, run: str) -> None:
    for table in _TABLES:
        db.execute(f"DELETE FROM {table} WHERE run = ?", [run])


def _only_grew(wire: Path, progress: _Progress, files: dict[str, tuple[int, int]]) -> bool:
    before, after = progress.files.get(names.WIRE, (0, 0)), files.get(names.WIRE, (0, 0))
    if before == after or not progress.position.offset:
        return True
    with wire.open("rb") as file:
        file.seek(progress.position.offset - SEAL_SIZE)
        return after[0] > before[0] and file.read(SEAL_SIZE) == SEAL % progress.position.chain.encode()


def _index_run(db: sqlite3.Connection, folder: Path) -> None:
    name, wire = folder.name, folder / names.WIRE
    files = {path.name: ((stat := path.stat()).st_size, stat.st_mtime_ns) for path in evidence_files(folder)}
    progress = _progress(db, name)
    if files == progress.files:
        return
    if not _only_grew(wire, progress, files):
        _forget(db, name)
        progress = _Progress()
    records = read_records(wire, ChainReader(str(wire), progress.position))
    while batch := list(islice(records, 64)):
        rows: dict[int, Row] = {}
        for record in batch:
            progress.tally.add(record)
            if isinstance(record, Request):
                rows[record.call] = request_columns(name, record) | _UNANSWERED
                progress.last_call = record.call
            elif isinstance(record, Response) and record.call in rows:
                rows[record.call] |= response_columns(record)
            elif isinstance(record, Response):
                db.execute(_ANSWER, [*response_columns(record).values(), name, record.call])
        _insert(db, "calls", rows.values())
    progress.files = files
    _insert(db, "runs", [run_columns(read_run(folder, calls=False), progress.tally)])
    _insert(db, "progress", [{"run": name, "state": msgspec.json.encode(progress).decode()}])


def _insert(db: sqlite3.Connection, table: str, rows: Iterable[Row]) -> None:
    # Plain SQL, because Table.insert_all commits, and the rows must land together with their progress.
    columns = _TABLES[table][0]
    db.executemany(
        f"INSERT OR REPLACE INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})",
        (
            [msgspec.json.encode(row[key]).decode() if key in ("labels", "edits") else row[key] for key in columns]
            for row in rows
        ),
    )
