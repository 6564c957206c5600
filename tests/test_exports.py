import json
import os
import subprocess

import duckdb
import pytest

from seamtap.recordings.records import Patch
from tests.builders import Agent, make_run, play
from tests.support import rows, seamtap


def script(agent):
    Agent(agent.writer, agent.api, system="Write a title.", tools=()).say("A title")
    agent.do_all([("read", {"path": "a.py"}, "code"), ("grep", {"pattern": "x"}, "")])
    agent.send({"error": {"message": "busy"}}, status=503)
    for _ in range(3):
        agent.run("pytest", "1 failed", 1)
    agent.say("Done.")


@pytest.fixture
def exported(out, tmp_path):
    for api in Agent.PATHS:
        play(out, script, api, False, {"harness": "ours", "task": api}, api=api)
    play(out, lambda agent: (agent.say("```bash\nls\n```", "a.py"), agent.say("Done.")), "text", tools=())
    play(out, lambda agent: (agent.do("bash", b'{"comm', "Error"), agent.say("Done.")), "malformed")
    make_run(out, "silent", [])
    assert (
        "1 of the runs have no recorded conversation"
        in seamtap("export", "atif", out, "--out", tmp_path / "atif").stderr
    )
    return tmp_path / "atif"


def test_atif_imports_again_with_the_same_figures(exported, out, tmp_path):
    seamtap("import", "atif", exported, "--out", tmp_path / "again")

    def figures(folder):
        keys = ("labels", "calls", "prompt_tokens", "completion_tokens", "resolved", "disagreements")
        return [
            (*(row[key] for key in keys), [s["kind"] for s in row["stalls"]])
            for row in rows("runs", folder)
            if row["calls"]
        ]

    assert figures(tmp_path / "again") == figures(out)
    steps = json.loads((exported / "text.json").read_text())["steps"]
    assert [(step["source"], step.get("observation")) for step in steps[1:]] == [
        ("user", None),
        ("agent", {"results": [{"content": "a.py"}]}),
        ("agent", None),
    ]


@pytest.mark.skipif(not os.environ.get("HARBOR_PYTHON"), reason="HARBOR_PYTHON names no Python that has harbor")
def test_harbors_own_models_accept_the_atif(exported):
    check = "import sys; from harbor.models.trajectories import Trajectory as T\n"
    check += "print({T.model_validate_json(open(path).read()).schema_version for path in sys.argv[1:]})"
    result = subprocess.run(
        [os.environ["HARBOR_PYTHON"], "-c", check, *exported.iterdir()], capture_output=True, text=True
    )
    assert result.stdout == "{'ATIF-v1.8'}\n", result.stderr


def section(path):
    return f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n--- a/tests/x\n+++ b/tests/x\n"


def test_predictions_leave_out_the_excluded_paths(out, tmp_path):
    patch = "".join(map(section, ["src/contests.py", "pkg/tests/a.py", "test_b.py", "lib/c.py"]))
    play(out, lambda agent: agent.writer.note(Patch(patch)), "a", labels={"task": "t1", "model": "big"})
    make_run(out, "b", task="t2", model="big")
    make_run(out, "c", task="t1", model="small")
    export = [
        "export",
        "swebench",
        out,
        "--out",
        tmp_path / "preds.jsonl",
        "--exclude",
        "tests/**",
        "--exclude",
        "test_*.py",
    ]
    assert "choose with --where" in seamtap(*export, status=1).stderr
    assert "no stored patch" in seamtap(*export, "--where", "model=big").stderr
    assert [json.loads(line) for line in (tmp_path / "preds.jsonl").read_text().splitlines()] == [
        {
            "instance_id": "t1",
            "model_name_or_path": "big",
            "model_patch": section("src/contests.py") + section("lib/c.py"),
        },
        {"instance_id": "t2", "model_name_or_path": "big", "model_patch": None},
    ]


def test_parquet_has_the_rows_and_keeps_unknown_null(exported, out, tmp_path):
    seamtap("export", "parquet", out, "--out", tmp_path / "tables")
    for table in ("runs", "calls", "steps"):
        assert duckdb.sql(f"SELECT count(*) FROM '{tmp_path}/tables/{table}.parquet'").fetchall() == [
            (len(rows(table, out)),)
        ]
    found = duckdb.sql(
        f"SELECT labels['task'], prompt_tokens, cached_tokens, resolved FROM '{tmp_path}/tables/runs.parquet'"
    )
    assert found.fetchall()[0] == ("chat", 600, None, False)
    assert "evidence only" in seamtap("export", "parquet", out, "--out", out / "chat/wire.jsonl", status=2).stderr
