"""The stall rules against people's labels of repeated steps.

python -m benchmarks.stall_rules FILE.jsonl

Each line is a run, whose `steps` have an `action`, its `result`, and a `label_to_next`.
"""

import ast
import itertools
import json
import sys
from pathlib import Path

from seamtap.analyze.behaviour.actions import tool_action
from seamtap.analyze.behaviour.stalls import Stall, StallDetector
from seamtap.analyze.behaviour.steps import Step
from seamtap.analyze.text.tables import render
from seamtap.recordings.rows import Row


def stalls_of(steps: list[dict[str, str]]) -> list[Stall]:
    detector = StallDetector()
    for number, given in enumerate(steps):
        try:
            call = ast.literal_eval(given["action"])
            action = tool_action(call["name"], call["args"])
        except (ValueError, SyntaxError, KeyError, TypeError, AttributeError):
            action = tool_action("unparsed", {"text": given["action"]})
        step = Step(1, number, action, action.effect.kind, result_call=number + 1)
        if given.get("result") is not None:
            # The published logs run each result on into the next action, which the agent never saw as a result.
            step.conclude(given["result"].partition("; Action at iteration")[0])
        detector.add(step)
    return detector.stalls


def evaluate(path: Path) -> list[Row]:
    runs = [json.loads(line)["steps"] for line in path.read_text(encoding="utf-8").splitlines()]
    labelled = {
        (run, n)
        for run, steps in enumerate(runs)
        for n, step in enumerate(steps)
        if step["label_to_next"] == "Repetition"
    }
    # An episode is a step taken at least three times running: two or more labels in a row.
    stretches = (
        {(run, n) for n in stretch}
        for run, steps in enumerate(runs)
        for is_repeated, stretch in itertools.groupby(range(len(steps)), lambda n, run=run: (run, n) in labelled)
        if is_repeated
    )
    episodes = [stretch for stretch in stretches if len(stretch) > 1]
    found = [(run, stall) for run, steps in enumerate(runs) for stall in stalls_of(steps)]
    rows = []
    for title, chosen in (
        ("adjacent repeats", [each for each in found if each[1].period == 1]),
        ("other repeats", [each for each in found if each[1].kind == "repeat" and each[1].period is None]),
        *(
            (kind, [each for each in found if each[1].kind == kind])
            for kind in ("cycle", "error_streak", "no_progress")
        ),
        ("all rules", found),
    ):
        pairs_by_stall = [
            {(run, a.call) for a, b in itertools.pairwise(stall.steps) if b.call == a.call + 1} for run, stall in chosen
        ]
        pairs = set().union(*pairs_by_stall)
        rows.append(
            {
                "rule": title,
                "stall precision": _share(sum(bool(each & labelled) for each in pairs_by_stall), len(chosen)),
                "episode recall": _share(sum(bool(episode & pairs) for episode in episodes), len(episodes)),
                "pair precision": _share(len(pairs & labelled), len(pairs)),
                "pair recall": _share(len(pairs & labelled), len(labelled)),
            }
        )
    return rows


def _share(part: int, whole: int) -> str:
    return f"{part}/{whole} ({part / whole:.0%})" if whole else "none found"


if __name__ == "__main__":
    print(render(evaluate(Path(sys.argv[1])), "markdown"))
