"""The first stage of grading: the card's checks, in a fresh tree with the patch and the hidden tests."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from seamtap.harness.study import junit
from seamtap.harness.study.placeholders import fill
from seamtap.harness.study.processes import InfrastructureFailure, clean_environment, read_ends, run_limited
from seamtap.harness.study.study import Task, digests, secrets_of, without_secrets
from seamtap.harness.study.tree import Tree, place_files
from seamtap.harness.study.workspace import Workspace, workspace
from seamtap.recordings.globs import matches_any
from seamtap.recordings.plan import Check, Grading, digest_of
from seamtap.recordings.redact import safe_text, secrets_in

KEPT_OUTPUT = 16_000
ANSWER_VARIABLE = "SEAMTAP_ANSWER"


def _run(task: Task, space: Workspace, kind: Literal["setup", "must_pass", "regression"], command: str) -> Check:
    card, tree = task.card, space.trial / "repo"
    # Not the agent's HOME, which must be empty when it starts.
    environment = clean_environment(space.trial / "checks", card.pass_env)
    environment |= {name: fill(value, space.places) for name, value in card.env.items()}
    environment |= {ANSWER_VARIABLE: str(space.trial / "answer.txt")}
    wrap = [fill(word, space.places) for word in card.check_wrap]
    reports = {} if kind == "setup" else junit.xml_files(tree)
    with tempfile.NamedTemporaryFile(dir=space.private) as file:
        log = Path(file.name)
        finished = run_limited([*wrap, "sh", "-c", command], tree, environment, card.check_seconds, log, log)
        output = safe_text(read_ends(log, KEPT_OUTPUT), secrets_of(card))
    return Check(
        kind=kind,
        command=safe_text(command, secrets_in(card.env)),
        exit_code=finished.exit_code,
        seconds=finished.seconds,
        output=output,
        tests={} if kind == "setup" else junit.results_since(tree, reports),
    )


def outcome(check: Check) -> str:
    how = "ran out of time" if check.exit_code is None else f"exited with {check.exit_code}"
    last = check.output.strip().rpartition("\n")[2][:300]
    return f"`{check.command}` {how}{f': {last}' if last else ''}"


def prepare(task: Task, space: Workspace, ignore: Sequence[str] = ()) -> Tree:
    """A fresh tree, with the card's setup done."""
    tree = space.plant(task, [*task.card.ignore, *ignore])
    for command in task.card.setup:
        if (check := _run(task, space, "setup", command)).exit_code != 0:
            raise InfrastructureFailure(f"the setup step {outcome(check)}")
    return tree


def run_checks(
    task: Task, study: Path, diff: bytes, files: Sequence[str] = (), answer: str = "", out: Path | None = None
) -> tuple[list[Check], list[str]]:
    """Also returns the protected files whose changes were left out."""
    card, hidden = task.card, task.hidden_files()
    if digests(hidden) != card.hidden_tests:
        raise InfrastructureFailure(f"the hidden tests in {task.hidden_tests} have changed since the study began")

    def is_protected(path: str, is_new: bool) -> bool:
        # A new conftest.py can pass any test. But a new file that a check names is one that the task asked for.
        return matches_any(path, card.protected) and not (is_new and any(path in each for each in card.must_pass))

    with workspace(study, task, out) as space:
        tree = prepare(task, space)
        restored = tree.apply(diff, files, is_protected)
        place_files(tree.folder, hidden)
        (space.trial / "answer.txt").write_text(answer, encoding="utf-8")
        checks = [_run(task, space, "must_pass", command) for command in card.must_pass]
        return checks + [_run(task, space, "regression", command) for command in card.regression], restored


def grade(
    task: Task, study: Path, diff: bytes, files: Sequence[str], answer: str, out: Path | None = None
) -> tuple[bool | None, Grading]:
    card, is_diagnosis = task.card, task.card.type == "diagnosis"
    grading = Grading(
        card=digest_of(without_secrets(card)),
        patch=digest_of(diff),
        answer=digest_of(answer.encode()) if is_diagnosis else None,
    )
    if not (answer.strip() if is_diagnosis else files):
        grading.why = "there is no answer" if is_diagnosis else "the patch is empty"
        return False, grading
    if not card.must_pass:
        grading.why = "it is left to the official grader"
        return None, grading
    grading.checks, grading.restored = run_checks(task, study, diff, files, answer if is_diagnosis else "", out)
    return all(check.exit_code == 0 for check in grading.checks), grading
