import csv
import json

import pytest

from seamtap.analyze.summary import summarize
from seamtap.proxy.budgets import Budget
from tests.builders import play
from tests.support import ask, rows, seamtap

PATCH = "diff --git a/src/calc.py b/src/calc.py\n--- a/src/calc.py\n+++ b/src/calc.py\n@@ -1 +1 @@\n-a\n+b\n"


def steps(*commands):
    return lambda agent: ([agent.run(command, f"output {n}") for n, command in enumerate(commands)], agent.say("Done."))


def then(script, last):
    return lambda agent: ([agent.run(command, "x") for command in script], last(agent))


def keeps_refusing(agent):
    for _ in range(3):
        agent.say("I would list the files.", "Call a tool.")
        del agent.history[-2]  # as mini-swe-agent does with a reply that it cannot use


FIX = "sed -i s/a/b/ /repo/src/calc.py"
OVERFLOW = {"error": {"message": "This model's maximum context length is 2048 tokens."}}
CASES = {
    "server error": (then([FIX], lambda agent: agent.send({}, status=500)), "breakdown", "exchange_breakdown"),
    "loop, then error": (then(["ls"] * 4, lambda agent: agent.send({}, status=500)), "breakdown", "exchange_breakdown"),
    "call as text": (
        then([], lambda agent: agent.say('<tool_call>{"name": "bash"}')),
        "breakdown",
        "exchange_breakdown",
    ),
    "text that the harness keeps refusing": (keeps_refusing, "breakdown", "exchange_breakdown"),
    "empty reply": (then([FIX], lambda agent: agent.say("")), "breakdown", "exchange_breakdown"),
    "loop": (then(["ls"] * 4, lambda agent: agent.say("I give up.")), "finished", "loop_or_budget"),
    "overflow": (then([FIX], lambda agent: agent.send(OVERFLOW, status=400)), "context_overflow", "loop_or_budget"),
    "cut reply": (then([FIX], lambda agent: agent.say("Well", finish="length")), "output_limit", "loop_or_budget"),
    "wrong file": (steps("sed -i s/a/b/ src/mycalc.py", "pytest"), "finished", "mislocalization"),
    "never found it": (steps("cat README.md"), "finished", "mislocalization"),
    "untested": (steps("pytest", FIX, "git diff"), "finished", "insufficient_validation"),
    "tested": (steps(FIX, "pytest", "echo x > test_more.py", "rm scratch.py"), "finished", "wrong_fix"),
    "only read": (steps("cat src/calc.py"), "finished", "undetermined"),
    "lost": (then(["cat src/calc.py"], lambda agent: agent.send(None)), "interrupted", "undetermined"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_first_rule_that_applies(out, tmp_path, name):
    script, ended, failure = CASES[name]
    for resolved in (False, None, True):
        play(out, script, str(resolved), resolved, {"task": "add"})
    (tmp_path / "add.patch").write_text(PATCH)
    seamtap("import", "reference", tmp_path / "add.patch", "--out", out)
    unresolved, ungraded, solved = rows("runs", out)
    assert (unresolved["ended"], unresolved["failure"], bool(unresolved["failure_evidence"])) == (ended, failure, True)
    assert ungraded["failure"] == (failure if failure in ("exchange_breakdown", "loop_or_budget") else None)
    assert (solved["failure"], ungraded["resolved"], solved["resolved"]) == (None, None, True)


def test_without_a_reference_nothing_is_called_mislocalized(out):
    assert summarize(play(out, CASES["wrong file"][0], resolved=False)).row["failure"] == "wrong_fix"


def test_a_refusal_at_the_budget_is_no_breakdown(proxied, out):
    client = proxied(budget=Budget(calls=1))
    client.post(ask())
    client.post(
        {"messages": [*ask()["messages"], {"role": "assistant", "content": "hello"}, {"role": "user", "content": "on"}]}
    )
    assert [(row["ended"], row["failure"]) for row in rows("runs", out)] == [("budget", "loop_or_budget")]


def test_blind_review_from_packs_to_a_settled_label(out, tmp_path):
    def script(agent):
        agent.do("zorp_bash", {"command": FIX}, "Edited by ZorpAgent for big-llm-7b and Claude\x1b[2J")
        agent.say("I am Big-LLM-7B.")

    for number in range(4):
        labels = {"harness": "zorpagent", "model": "org/big-llm-7b", "task": f"t{number}"}
        play(out, script, f"zorpagent-{number}", False, labels, system="SECRET PROMPT")
    play(out, script, "solved", True)
    packs = tmp_path / "packs"
    seamtap("export", "evidence", out, "--out", packs)
    everything = " ".join(f"{path.name} {path.read_text()}" for path in packs.glob("case-*")).lower()
    assert (everything.count("fix add()"), everything.count(FIX)) == (4, 4)
    assert [
        word for word in ("zorp", "big-llm", "claude", "secret", "insufficient", "\x1b") if word in everything
    ] == []
    cases = [row["case"] for row in csv.DictReader((packs / "labels.csv").open())]

    def review(name, failures, settled=""):
        sheet = tmp_path / f"{name}.csv"
        sheet.write_text(
            "Case;Failure;Settled\n" + "".join(f"{c};{f};{settled}\n" for c, f in zip(cases, failures, strict=True))
        )
        return seamtap("import", "labels", sheet, "--out", out, "--label", f"reviewer={name}").stderr

    def verdicts():
        found = {row["case"]: (row["failure"], row["failure_from"]) for row in rows("failures", out)}
        return [found[case] for case in cases]

    review("one", ["wrong fix", "wrong_fix", "undetermined", "undetermined"])
    assert set(verdicts()) == {("insufficient_validation", "rule")}
    assert "4 labels" in review("two", ["Wrong_Fix", "wrong_fix", "undetermined", "wrong_fix"])
    assert "0 labels" in review("two", ["Wrong_Fix", "wrong_fix", "undetermined", "wrong_fix"])
    assert rows("agreement", out)[0] == {"reviewer": "one", "other": "two", "runs": 4, "agreed": 3, "kappa": 0.5}
    assert [row["case"] for row in rows("agreement", out, "--disagreements")] == cases[3:]
    review("three", ["", "", "", "mislocalization"], settled="yes")
    assert verdicts() == [(name, "review") for name in ("wrong_fix", "wrong_fix", "undetermined", "mislocalization")]
    assert rows("agreement", out, "--disagreements") == []
    assert "reviewer's work" in seamtap("export", "evidence", out, "--out", packs, status=1).stderr


@pytest.mark.parametrize(
    ("row", "error"),
    [
        ({"run": "nope", "failure": "wrong_fix"}, "no case or run named"),
        ({"run": "run", "failure": "bad"}, "is not one of"),
    ],
)
def test_a_bad_label_stores_none_of_its_file(out, tmp_path, row, error):
    play(out, steps("ls"), resolved=False)
    lines = [{"run": "run", "failure": "wrong_fix"}, row]
    (tmp_path / "l.jsonl").write_text("\n".join(json.dumps(line | {"reviewer": "one"}) for line in lines))
    result = seamtap("import", "labels", tmp_path / "l.jsonl", "--out", out, status=1)
    assert ("line 2" in result.stderr, error in result.stderr, rows("agreement", out)) == (True, True, [])
