"""Signs of what went wrong in a graded run. Resolved runs show them too, which is how to tell what each is worth."""

from typing import Literal

from seamtap.analyze.behaviour.steps import Step
from seamtap.analyze.behaviour.work import Work, is_among, is_test
from seamtap.recordings.jsonvalues import as_object, as_text
from seamtap.recordings.plan import grading_of
from seamtap.recordings.reader import Run

Signal = Literal["submitted_failing", "partial_change", "broke_tests", "never_ran_tests", "edited_tests"]
MEANINGS: dict[Signal, str] = {
    "submitted_failing": "the last check after its last edit failed",
    "partial_change": "it changed only some of the files that the reference patch changes",
    "broke_tests": "the grader says that tests which passed before now fail",
    "never_ran_tests": "it never ran the project's tests",
    "edited_tests": "it edited a test file that was there before",
}


def _broke_tests(run: Run) -> bool | None:
    if (grading := grading_of(run)) and any(check.kind == "regression" for check in grading.checks):
        return bool(grading.regressed)
    reports = (as_object(grade.details.get("tests_status")) for grade in reversed(run.grades))
    kept = next((as_object(report["PASS_TO_PASS"]) for report in reports if "PASS_TO_PASS" in report), None)
    return None if kept is None else bool(kept.get("failure"))


def _ran_tests(run: Run, work: Work) -> bool:
    """A test that the agent wrote is not the project's. The command that graded the run is."""
    grading = grading_of(run)
    commands = [as_text(grade.details.get("command")) for grade in run.grades]
    commands = [each for each in commands + [check.command for check in (grading.checks if grading else ())] if each]

    def is_projects(step: Step) -> bool:
        effect = step.action.effect
        theirs = [path for path in effect.scripts if not work.is_own(path)]
        if effect.runs_tests:
            return bool(theirs or not effect.scripts)
        return any(map(is_test, theirs)) or any(each in step.action.text for each in commands)

    return any(is_projects(step) for step in work.steps if step.is_check)


def signals_of(run: Run, work: Work) -> dict[Signal, bool]:
    """Those that can be judged."""
    last = work.last_check.failed if work.last_check else None if work.checks else False
    found = [is_among(path, work.changed or ()) for path in work.needed]
    signals: dict[Signal, bool | None] = {
        "submitted_failing": last if work.steps else None,
        "partial_change": any(found) and not all(found)
        if found and work.changed is not None and (work.steps or work.patch)
        else None,
        "broke_tests": _broke_tests(run),
        "never_ran_tests": not _ran_tests(run, work) if work.steps else None,
        "edited_tests": bool(work.edited_tests) if work.steps or work.patch else None,
    }
    return {name: is_shown for name, is_shown in signals.items() if is_shown is not None}
