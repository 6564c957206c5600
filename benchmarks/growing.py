"""What one new call costs `analyze` in a run of 20,000, against reading it whole: python -m benchmarks.growing"""

import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import msgspec

from benchmarks.paper_set import opening, turns, write_call
from benchmarks.rig import Report
from benchmarks.scale import timed
from benchmarks.shapes import Turn
from benchmarks.workloads import code
from seamtap.recordings import index
from seamtap.recordings.writer import RunWriter

CALLS, ROUNDS, CALLS_A_TASK = 20_000, 10, 100
INDEXED, UNINDEXED = "once the proxy has indexed it", "before the proxy has indexed it"


def endless_calls() -> Iterator[tuple[list[msgspec.Raw], Turn]]:
    for task in itertools.count():
        history = opening("chat", code("system", 8000), code(f"task {task}", 2000))
        for turn in turns("chat", str(task), CALLS_A_TASK, 50 if task % 7 == 0 else CALLS_A_TASK, history):
            yield history, turn


def main() -> None:
    report, whole = Report(), []
    new: dict[str, list[float]] = {INDEXED: [], UNINDEXED: []}
    with tempfile.TemporaryDirectory() as scratch, RunWriter(root := Path(scratch, "runs"), "long") as writer:
        writer.start({}, {})
        analyze = ("-m", "seamtap", "analyze", root, "--format", "json")
        for number, (history, turn) in enumerate(itertools.islice(endless_calls(), CALLS + ROUNDS), 1):
            write_call(writer, "chat", history, turn, number % 2 == 0)
            when = UNINDEXED if number % 2 else INDEXED
            if number >= CALLS:
                if when == INDEXED:
                    index.refresh(root)
                kept = timed(*analyze, cache=f"{scratch}/kept")
            if number > CALLS:
                os.utime(root / "long/wire.jsonl", (0, 0))  # no time goes into a bookmark for a run this old
                fresh = timed(*analyze, cache="/dev/null")
                if fresh.output != kept.output:
                    raise SystemExit("analyze gave other rows from what it had kept")
                whole.append(fresh.seconds)
                new[when].append(kept.seconds)
    rows = [
        {
            "one new call": when,
            "s": median(seconds),
            "whole, s": median(whole),
            "ratio": median(seconds) / median(whole),
        }
        for when, seconds in new.items()
    ]
    report.table(f"analyze on a run of {CALLS:,} calls; the medians of {ROUNDS // 2} rounds", rows)
    for when, seconds in new.items():
        report.require(median(seconds) < 0.1 * median(whole), f"one new call costs under a tenth of the whole, {when}")
    report.finish()


if __name__ == "__main__":
    main()
