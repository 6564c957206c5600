"""Why an unresolved run failed: a suggestion by rule, with its evidence, unless reviewers have settled it."""

import re
from typing import NamedTuple, get_args

from seamtap.analyze.behaviour.steps import Step
from seamtap.analyze.behaviour.trace import Trace
from seamtap.recordings.diffs import patched_files
from seamtap.recordings.reader import Run
from seamtap.recordings.records import Failure

FAILURES: tuple[Failure, ...] = get_args(Failure)
# Files that an agent writes to try its fix, and that are no part of it.
_SCRATCH = re.compile(r"^/tmp/[^/]*$|(^|/)(tests?/|test_|repro|debug|verify|check_|scratch)|_test\.|\.(test|spec)\.")


class Verdict(NamedTuple):
    failure: Failure | None
    evidence: str | None


def same_file(one: str, other: str) -> bool:
    """Agents give paths from any folder, so one path may be the other's end."""
    one, other = (f"/{path.removeprefix('./').lstrip('/')}" for path in (one, other))
    return one.endswith(other) or other.endswith(one)


def reference_files(run: Run) -> list[str]:
    return next((grade.reference_files for grade in reversed(run.grades) if grade.reference_files), [])


def _touches(files: list[str] | tuple[str, ...], wanted: list[str]) -> bool:
    return any(same_file(one, other) for one in files for other in wanted)


def _is_fix(step: Step, reference: list[str]) -> bool:
    is_scratch = bool(step.files) and all(_SCRATCH.search(name) for name in step.files)
    return step.is_edit and (not is_scratch or _touches(step.files, reference))


def by_rule(run: Run, trace: Trace) -> Verdict:
    """The first that applies. An ungraded run gets one of the first two, or none."""
    if run.resolved:
        return Verdict(None, None)
    if trace.ended == "breakdown":
        return Verdict("exchange_breakdown", trace.why)
    main = {thread.number for thread in trace.threads if thread.role == "main"}
    for stall in reversed(trace.stalls):
        if not stall.recovered and stall.steps[0].thread in main:
            where = f"{stall.kind.replace('_', ' ')} in calls {stall.first_call} to {stall.last_call}"
            return Verdict("loop_or_budget", f"{where}, with no progress after it")
    if trace.ended in ("budget", "context_overflow", "output_limit"):
        return Verdict("loop_or_budget", trace.why)
    if run.resolved is None:
        return Verdict(None, None)

    reference = reference_files(run)
    fixes = [step for step in trace.steps if _is_fix(step, reference)]
    changed = list(
        patched_files(run.patch) if run.patch else dict.fromkeys(name for step in fixes for name in step.files)
    )
    knows_changes = bool(run.patch) or all(step.files for step in fixes)
    if reference and knows_changes and not _touches(changed, reference):
        wanted = f"the reference patch changes {', '.join(reference[:5])}"
        if changed:
            return Verdict("mislocalization", f"it changed {', '.join(changed[:5])}; {wanted}")
        if trace.steps and not any(_touches(step.files, reference) for step in trace.steps):
            return Verdict("mislocalization", f"it changed nothing; {wanted}, which it never opened")
    if not fixes or run.patch == "":
        return Verdict("undetermined", "no edit was seen" if trace.steps else trace.why)
    since = trace.steps[trace.steps.index(fixes[-1]) :]
    checks = [step for step in since if step.action.effect.runs_code and not step.rejected]
    if not checks:
        return Verdict("insufficient_validation", f"nothing was run after the last edit, in call {fixes[-1].call}")
    outcome = {True: "failed", False: "passed", None: "has no recorded result"}[checks[-1].failed]
    return Verdict(
        "wrong_fix", f"the last edit was in call {fixes[-1].call}; the check in call {checks[-1].call} {outcome}"
    )


def reviews_of(run: Run) -> dict[str, Failure]:
    """Each reviewer's latest label."""
    return {
        grade.review.reviewer: grade.review.failure for grade in run.grades if grade.review and not grade.review.settled
    }


def settled(run: Run) -> Verdict | None:
    """A label marked as settled, or else one that two or more reviewers all gave."""
    for grade in reversed(run.grades):
        if grade.review and grade.review.settled:
            return Verdict(grade.review.failure, f"settled by {grade.review.reviewer}. {grade.review.note}".strip())
    reviews = reviews_of(run)
    if len(reviews) > 1 and len(set(reviews.values())) == 1:
        return Verdict(next(iter(reviews.values())), f"agreed by {', '.join(sorted(reviews))}")
    return None
