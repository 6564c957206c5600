"""Each recipe that can be installed here fixes a bug against a scripted server. Run with `make test-recipes`."""

import os
import re

import pytest

from seamtap.harness.standin import stand_in
from seamtap.proxy.embedded import serving
from seamtap.recordings import read_run
from tests.real.scripted import chat_policy, handle_other_apis
from tests.studies import sandboxes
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
# These are installed by hand from their source. A variable names the clone, which has its environment in .venv.
CLONES = {"swe-agent": "SWE_AGENT", "autocoderover": "AUTOCODEROVER", "agentless": "AGENTLESS"}
PROMPT = '-- add() in calc.py gives "a - b".\nFix it.'


def installed(recipe, sandbox):
    if recipe in PROGRAMS:
        return {"program": str(ROOT / PROGRAMS[recipe])}
    if not (clone := os.environ.get(CLONES[recipe])):
        pytest.skip(f"{CLONES[recipe]} names no clone")
    if recipe != "swe-agent":
        return {
            "program": os.path.abspath(f"{clone}/.venv/bin/python"),
            "settings": {"checkout": os.path.abspath(clone)},
        }
    if not sandbox:
        pytest.skip("outside the sandbox it needs Docker, and an image from the network")
    return {"program": os.path.abspath(f"{clone}/.venv/bin/sweagent")}


@sandboxes
@pytest.mark.parametrize("recipe", [*PROGRAMS, *CLONES])
def test_it_fixes_a_bug_through_its_recipe(lab, recipe, sandbox):
    harness = {"recipe": recipe, "network": "none", **installed(recipe, sandbox)}
    with serving(handle_other_apis) if recipe in ("codex", "claude-code") else stand_in(chat_policy) as url:
        tasks, budget = [lab.task(prompt=PROMPT, scope=["calc.py"])], {"seconds": 240, "calls": 12}
        row = lab.study({"a": harness}, tasks, {"upstream": url}, budget=budget, sandbox=sandbox).results()["a"]
    run = read_run(lab.out / "add.a.m.1")
    print(f"\n{recipe} {run.config['agent_version']}: {row['calls']} calls, ended {row['ended']}")
    assert (row["resolved"], row["violations"], row["exit_code"]) == (True, [], 0), lab.log("a", "stderr.log")
    assert any(rb"calc.py gives \"a - b\".\nFix it." in call.request_body() for call in run.calls)
    assert re.match(r"v?\d|[0-9a-f]{7}", run.config["agent_version"]) and row["unmetered_calls"] == 0
