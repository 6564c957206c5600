"""Reading on from a bookmark gives what reading the run whole gives."""

import itertools
import os
import subprocess
import sys

import pytest

from benchmarks.paper_set import opening, turns, write_call
from seamtap.analyze.sets import bookmarks, summarize_set
from seamtap.analyze.summary import summarize
from seamtap.recordings import DamagedRecording, read_run
from seamtap.recordings.logfile import LogFile
from seamtap.recordings.records import Grade, Response, now
from seamtap.recordings.writer import RunWriter
from tests.builders import add_call
from tests.golden import unpack_golden
from tests.support import ask, completion, rows, seamtap

EAGER = {"LONG_BYTES": 0, "EVERY_CALLS": 2, "RECENT_CALLS": 1}


@pytest.fixture(autouse=True)
def whole_reads(monkeypatch):
    """Bookmarks at every turn. Gives the calls that each reading had from its bookmark."""
    for name, value in EAGER.items():
        monkeypatch.setattr(bookmarks, name, value)
    monkeypatch.setattr(bookmarks.gc, "collect", lambda: 0)  # it would search all of pytest, hundreds of times
    starts, go_on = [], bookmarks._go_on
    monkeypatch.setattr(bookmarks, "_go_on", lambda each, *more: starts.append(each.followed) or go_on(each, *more))
    return starts


def assert_same(folder):
    assert summarize_set(folder) == [summarize(read_run(folder))]


def conversations(api, count, length):
    for task in range(count):
        history = opening(api, "You fix bugs.", f"task {task}")
        yield from ((history, turn) for turn in turns(api, str(task), length, 3 if task % 2 else length, history))


@pytest.mark.parametrize(("api", "count", "length"), [("chat", 70, 3), ("responses", 3, 20), ("messages", 1, 60)])
def test_a_growing_run_is_read_whole_only_once(out, whole_reads, api, count, length):
    with RunWriter(out, "a") as writer:
        writer.start({}, {})
        for number, (history, turn) in enumerate(conversations(api, count, length), 1):
            write_call(writer, api, history, turn, False)
            if number % 7 == 0:
                assert_same(out / "a")
        writer.grade("test", False)
    assert_same(out / "a")
    assert whole_reads.count(0) == 1 and whole_reads[-1] > 50


def test_each_line_of_each_golden_run(tmp_path, out, whole_reads):
    (folder := out / "a").mkdir(parents=True)
    golden = unpack_golden(tmp_path / "golden")
    for name in ("published-2-rules", "published-2-apis"):
        for source in golden[name].glob("*/wire.jsonl"):
            (folder / "run.jsonl").write_bytes(b"")
            for grown in itertools.accumulate(source.read_bytes().splitlines(keepends=True)):
                (folder / "wire.jsonl").write_bytes(grown)
                assert_same(folder)
    assert sum(start > 0 for start in whole_reads) > 100


def test_a_slow_answer_a_torn_line_and_an_old_message_that_returns(out):
    with RunWriter(out, "a") as writer:
        writer.start({}, {})
        add_call(writer, ask("slow"), None)
        for number in range(80):
            add_call(writer, ask(f"question {number}"), completion())
        assert_same(out / "a")
        writer.response(Response(1, 200, "complete", "finished", "final", 900, 9, None, 1.0))
        assert_same(out / "a")
        add_call(writer, ask("question 0"), completion())
        assert_same(out / "a")
    with (out / "a/wire.jsonl").open("a") as file:
        file.write('{"type":"requ')
    assert_same(out / "a")
    with RunWriter(out, "a") as writer:
        add_call(writer, ask("after the crash"), completion())
    assert_same(out / "a")


def test_a_bookmark_hides_no_damage_and_goes_with_its_run(out):
    for name in "ab":
        with RunWriter(out, name) as writer:
            writer.start({}, {})
            for number in range(9):
                add_call(writer, ask(f"question {number}"), completion())
    summarize_set(out)
    kept = [bookmarks._place(out / name) for name in "ab"]
    assert all(path.exists() for path in kept)
    bookmarks._place(out / "b").write_bytes(b"not a pickle")
    assert_same(out / "b")
    wire = out / "a/wire.jsonl"
    wire.write_bytes(wire.read_bytes().replace(b"question 1", b"question 7"))
    with pytest.raises(DamagedRecording, match="the hash chain breaks"):
        summarize_set(out)
    wire.unlink()
    (out / "a/run.jsonl").unlink()
    seamtap("compress", out)
    assert len(rows("runs", out)) == 1 and not any(path.exists() for path in kept)


def test_a_stall_that_spans_two_processes_is_found(out):
    script = f"import sys; from seamtap.analyze import sets; vars(sets.bookmarks).update({EAGER}); "
    with RunWriter(out, "a") as writer:
        writer.start({}, {})
        history = opening("chat", "You fix bugs.", "task")
        for number, turn in enumerate(turns("chat", "0", 9, 3, history), 1):
            write_call(writer, "chat", history, turn, False)
            if number == 7:
                command = [sys.executable, "-c", script + "sets.summarize_set(sys.argv[1])", out]
                subprocess.run(command, check=True, env=os.environ | {"PYTHONHASHSEED": "1"})
    (summary,) = summarize_set(out)
    assert summary == summarize(read_run(out / "a")) and summary.row["stalls"][0]["first_call"] == 4


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_grade_of_long_ago_says_whether_the_run_was_cut(out, is_cut):
    with RunWriter(out, "a") as writer:
        writer.start({}, {})
        for number in range(30):
            add_call(writer, ask(f"question {number}"), completion())
            if number == 3:
                seal = read_run(out / "a").seals["wire.jsonl"]
        assert_same(out / "a")
    with LogFile(out / "a/grade-0001.jsonl", "grade", writer.run_id, "graded") as log:
        log.append(Grade(now(), "late", True, wire="0" * 64 if is_cut else seal))
    assert_same(out / "a")
    assert summarize_set(out / "a")[0].row["lower_bound"] == is_cut
