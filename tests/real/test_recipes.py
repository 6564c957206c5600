"""Each recipe that can be installed here fixes a bug against a scripted server. Run with `make test-recipes`."""

import pytest

from seamtap.harness.standin import stand_in
from seamtap.proxy.embedded import serving
from seamtap.recordings import read_run
from tests.real.scripted import chat_policy, handle_other_apis
from tests.support import ROOT

PROGRAMS = {
    "mini-swe-agent": ".venv-mini/bin/mini",
    "opencode": ".venv-opencode/node_modules/.bin/opencode",
    "openhands": ".venv-openhands/bin/python",
    "aider": ".venv-aider/bin/aider",
    "codex": ".venv-npm/node_modules/.bin/codex",
    "qwen-code": ".venv-npm/node_modules/.bin/qwen",
    "claude-code": ".venv-npm/node_modules/.bin/claude",
}
PROMPT = '-- add() in calc.py gives "a - b".\nFix it.'


@pytest.mark.parametrize("recipe", PROGRAMS)
def test_it_fixes_a_bug_through_its_recipe(lab, recipe):
    with serving(handle_other_apis) if recipe in ("codex", "claude-code") else stand_in(chat_policy) as url:
        harness = {"recipe": recipe, "program": str(ROOT / PROGRAMS[recipe])}
        tasks = [lab.task(prompt=PROMPT, scope=["calc.py"])]
        row = lab.study({"a": harness}, tasks, {"upstream": url}, budget={"seconds": 240, "calls": 12}).results()["a"]
    run = read_run(lab.out / "add.a.m.1")
    print(f"\n{recipe} {run.config['agent_version']}: {row['calls']} calls, ended {row['ended']}")
    assert (row["resolved"], row["violations"], row["exit_code"]) == (True, [], 0), lab.log("a", "stderr.log")
    assert any(rb"calc.py gives \"a - b\".\nFix it." in call.request_body() for call in run.calls)
    assert run.config["agent_version"][0].isdecimal() and row["unmetered_calls"] == 0
