"""Unmodified agents against a scripted server. Run with `make test-agents`."""

import pytest

from seamtap.harness.standin import stand_in, tool_call
from seamtap.recordings import read_run
from tests.real.agents import mini, opencode, record
from tests.support import spawn

FIX = ["cat calc.py", "sed -i 's/a - b/a + b/' calc.py", "cat calc.py", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]
VERIFY = ("--verify", "grep -q 'a + b' calc.py")


def turn(request):
    return sum(message["role"] == "assistant" for message in request["messages"])


def endless(request):
    if not request.get("tools"):
        return {"role": "assistant", "content": "A title"}
    return tool_call(request, "bash", command=f"echo {turn(request)}", description="count")


def plant_bug(folder):
    (folder / "work").mkdir(exist_ok=True)
    (folder / "work/calc.py").write_text("def add(a, b):\n    return a - b\n")


@pytest.mark.parametrize("agent", [mini("m", "Count for ever."), opencode("Count for ever.")], ids=["mini", "opencode"])
def test_an_agent_stops_at_its_first_refusal(tmp_path, agent):
    with stand_in(endless) as upstream:
        result = record(upstream, tmp_path, "run", agent, "--max-calls", "4")
    run = read_run(tmp_path / "runs/run")
    assert [call.outcome for call in run.calls] == ["complete"] * 4 + ["refused"], result.stdout + result.stderr
    assert "budget is spent" in " ".join((result.stdout + result.stderr).split())
    print(f"\nit exited {result.ended - run.call(5).request.time.timestamp():.1f} s after the refusal")


def test_mini_swe_agent_replays_to_the_same_end_with_the_server_off(tmp_path):
    agent = mini("m", "Fix add().")
    plant_bug(tmp_path)
    with stand_in(lambda request: tool_call(request, "bash", command=FIX[turn(request)])) as upstream:
        record(upstream, tmp_path, "first", agent, *VERIFY)
    plant_bug(tmp_path)
    with spawn("replay", tmp_path / "runs/first") as replay:
        result = record(replay.url, tmp_path, "again", agent, *VERIFY)
    first, again = (read_run(tmp_path / "runs" / name) for name in ("first", "again"))
    assert (first.resolved, again.resolved, result.returncode, len(again.calls)) == (True, True, 0, len(FIX))
    assert [(call.request_body(), call.response_body()) for call in again.calls] == [
        (call.request_body(), call.response_body()) for call in first.calls
    ]
