"""Whether a card's checks can tell a fix from no fix."""

from pathlib import Path
from typing import Annotated, Literal, TypedDict

from seamtap.harness.study.git import GitFailed
from seamtap.harness.study.grading import outcome, run_checks
from seamtap.harness.study.processes import InfrastructureFailure
from seamtap.harness.study.study import Task
from seamtap.recordings.columns import Basis, Column, Unit
from seamtap.recordings.globs import matches_any
from seamtap.recordings.plan import Check, TaskType

PassOrFail = Literal["pass", "fail"]


class ValidationRow(TypedDict):
    task: Annotated[str, Column(Unit.TEXT, Basis.NAME, "The card's id.")]
    type: Annotated[TaskType, Column(Unit.TEXT, Basis.NAME, "The card's type.")]
    must_pass_frozen: Annotated[
        PassOrFail | None, Column(Unit.TEXT, Basis.GRADES, "The must-pass checks at the frozen commit.")
    ]
    must_pass_reference: Annotated[
        PassOrFail | None, Column(Unit.TEXT, Basis.GRADES, "The same with the reference patch.")
    ]
    regression_frozen: Annotated[
        PassOrFail | None, Column(Unit.TEXT, Basis.GRADES, "The regression checks at the frozen commit.")
    ]
    regression_reference: Annotated[
        PassOrFail | None, Column(Unit.TEXT, Basis.GRADES, "The same with the reference patch.")
    ]
    valid: Annotated[
        bool | None, Column(Unit.FLAG, Basis.GRADES, "Whether the card is sound; null if it has no checks.")
    ]
    already_failing: Annotated[
        list[str], Column(Unit.TEXT, Basis.GRADES, "Regression tests that fail at the frozen commit.")
    ]
    problems: Annotated[list[str], Column(Unit.TEXT, Basis.GRADES, "What is wrong with the card.")]


def _summary(checks: list[Check], kind: str) -> PassOrFail | None:
    passed = [check.exit_code == 0 for check in checks if check.kind == kind]
    return None if not passed else "pass" if all(passed) else "fail"


def validate(task: Task, study: Path, out: Path | None = None) -> ValidationRow:
    card = task.card
    frozen: list[Check] = []
    patched: list[Check] = []
    problems = []
    try:
        # A diagnosis must not pass on an answer that only repeats the question.
        echo = card.prompt if card.type == "diagnosis" else ""
        frozen = run_checks(task, study, b"", answer=echo, out=out)[0] if card.must_pass else []
        if frozen and task.reference and card.type != "diagnosis":
            try:
                patched = run_checks(task, study, task.reference, out=out)[0]
            except GitFailed as error:
                problems.append(f"the reference patch does not apply: {' '.join(str(error).split())}")
    except InfrastructureFailure as error:
        problems.append(str(error))
    if _summary(frozen, "must_pass") == "pass" and card.type != "refactor":
        when = "on an answer that repeats the prompt" if card.type == "diagnosis" else "at the frozen commit"
        problems.append(f"the must-pass checks already pass {when}")
    for check in frozen:
        if check.kind == "regression" and check.exit_code != 0:
            problems.append(f"at the frozen commit, the regression check {outcome(check)}")
        elif check.exit_code in (126, 127) and _summary(patched, "must_pass") != "pass":
            problems.append(f"a must-pass check could not be run: {outcome(check)}")
    problems += [f"with the reference patch, {outcome(check)}" for check in patched if check.exit_code != 0]
    for path in card.reference_files:
        if matches_any(path, card.forbidden) or (card.scope is not None and not matches_any(path, card.scope)):
            problems.append(f"the reference patch changes {path}, which the card does not allow")
    return {
        "task": card.id,
        "type": card.type,
        "must_pass_frozen": _summary(frozen, "must_pass"),
        "must_pass_reference": _summary(patched, "must_pass"),
        "regression_frozen": _summary(frozen, "regression"),
        "regression_reference": _summary(patched, "regression"),
        "valid": False if problems else True if card.must_pass else None,
        "already_failing": [name for check in frozen if check.kind == "regression" for name in check.failing],
        "problems": problems,
    }
