import contextlib
import shutil
import sqlite3
import subprocess
import sys

import pytest

from seamtap.recordings import index
from seamtap.recordings.writer import RunWriter
from tests.builders import add_call, make_run
from tests.support import ask, completion, rows, seamtap


def query(out, sql):
    with contextlib.closing(sqlite3.connect(out / "index.db")) as db, db:
        db.row_factory = sqlite3.Row
        return [dict(row) for row in db.execute(sql)]


def grow(out):
    with RunWriter(out, "a") as writer:
        add_call(writer, ask(), completion(prompt=7))
        writer.grade("test", False, {})


def replace(out):
    shutil.rmtree(out / "a")
    make_run(out, "a", [(1, 1)] * 5)


def scribble(out):
    data = bytearray((out / "index.db").read_bytes())
    data[4096:] = b"\xa5" * (len(data) - 4096)
    (out / "index.db").write_bytes(data)


@pytest.mark.parametrize(
    "change",
    [
        grow,
        replace,
        scribble,
        lambda out: make_run(out, "c"),
        lambda out: shutil.rmtree(out / "a"),
        lambda out: (out / "index.db").unlink(),
        lambda out: (out / "index.db").write_bytes(b"not a database" * 100),
        lambda out: (out / "index.db").write_bytes((out / "index.db").read_bytes()[:5000]),
        lambda out: query(out, "DELETE FROM calls WHERE call = 1"),
        lambda out: query(out, "DELETE FROM runs"),
        lambda out: query(out, "DROP TABLE calls"),
        lambda out: query(out, "UPDATE progress SET state = 'x'"),
        lambda out: query(out, "PRAGMA user_version = 99"),
    ],
)
def test_a_missing_stale_or_damaged_index_is_mended_by_the_next_command(out, change):
    make_run(out, "a", [(10, 2), None, (20, 3)], resolved=True, task="x'); DROP TABLE runs; --")
    make_run(out, "b")
    index.refresh(out)
    change(out)
    for table, keys in (
        ("runs", "run, calls, prompt_tokens, unmetered_calls, resolved"),
        ("calls", "run, call, outcome, prompt_tokens"),
    ):
        expected = [{key: row[key] for key in keys.split(", ")} for row in rows(table, out)]
        assert query(out, f"SELECT {keys} FROM {table} ORDER BY 1, 2") == expected


def test_a_call_in_flight_is_answered_in_place(out):
    wire = make_run(out, "a") / "wire.jsonl"
    whole = wire.read_bytes()
    wire.write_bytes(whole[:-100])
    index.refresh(out)
    assert query(out, "SELECT outcome FROM calls") == [{"outcome": "lost"}]
    wire.write_bytes(whole)
    index.refresh(out, ["a"])
    assert query(out, "SELECT outcome, unmetered_calls FROM calls, runs") == [
        {"outcome": "complete", "unmetered_calls": 0}
    ]


def test_no_figure_comes_from_the_index(out):
    make_run(out, "a")
    seamtap("index", out)
    query(out, "UPDATE runs SET prompt_tokens = 999")
    assert rows("analyze", out)[0]["prompt_tokens"] == 10
    seamtap("index", out)
    assert query(out, "SELECT prompt_tokens FROM runs") == [{"prompt_tokens": 10}]


def test_a_damaged_run_is_left_out_and_named(out):
    (make_run(out, "a") / "wire.jsonl").write_text("{}\n")
    make_run(out, "b")
    assert "a/wire.jsonl, line 1" in seamtap("index", out, status=1).stderr
    assert query(out, "SELECT run FROM runs") == [{"run": "b"}]


def test_the_proxy_does_not_load_pandas_and_leaves_it_importable():
    script = "import sys, seamtap.cli, seamtap.proxy.server as server; server.index.load_sqlite_utils(); "
    script += "print('pandas' in sys.modules); import pandas"
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "False\n"
    )
