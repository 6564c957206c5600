"""Running a study: fix its plan, then bring every trial of it to a grade."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from seamtap import __version__
from seamtap.analyze.sets.workers import WorkerPool, in_turn
from seamtap.harness.study import planning
from seamtap.harness.study.attempt import Order
from seamtap.harness.study.sources import find_sources, inherited_diff
from seamtap.harness.study.study import Study
from seamtap.harness.study.trial import TrialReport, is_done, run_trial
from seamtap.harness.study.validation import validate
from seamtap.harness.study.workspace import remove_abandoned
from seamtap.recordings import index
from seamtap.recordings.errors import RunLocked, SeamtapError
from seamtap.recordings.logfile import release, require_writable_set
from seamtap.recordings.plan import PLAN_FORMAT, Plan, Trial, read_plan, write_plan
from seamtap.recordings.reader import run_folders
from seamtap.recordings.records import now
from seamtap.recordings.terminal import counted

Progress = Callable[[Iterator[TrialReport], int], Iterator[TrialReport]]


@dataclass
class Result:
    plan: Plan
    unfinished: list[TrialReport]  # running the study again retries them


@contextlib.contextmanager
def _locked(out: Path) -> Iterator[None]:
    require_writable_set(out)
    descriptor = os.open(out, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RunLocked(f"another study is running in {out}") from None
        yield
    finally:
        release(descriptor)


def run_study(
    study: Study,
    out: str | os.PathLike[str],
    *,
    residual_from: str | os.PathLike[str] | None = None,
    validation: bool = True,
    pool: WorkerPool = in_turn,
    progress: Progress = lambda outcomes, total: outcomes,
    tell: Callable[[str], None] = lambda message: None,
) -> Result:
    """Start or resume a study. If `residual_from` is `out` itself, the residual starts follow its own trials."""
    root, origin = Path(out).resolve(), Path(residual_from).resolve() if residual_from else None
    with _locked(root):
        remove_abandoned(root)
        plan = _continued(study, Path(out)) or _fresh(study, root, validation, tell)
        plan.notes = list(dict.fromkeys([*plan.notes, *study.notes]))
        for name, version in study.versions.items():
            if version != plan.versions.get(name):
                tell(f"warning: {name} was {plan.versions.get(name)} when this study began, and is now {version}")
        unfinished: list[TrialReport] = []
        if origin in (None, root):
            if not plan.trials:
                plan.trials = planning.fair_order(plan.protocol, [(task, None) for task in study.tasks], set())
            own = [trial for trial in plan.trials if not trial.source or not origin]
            unfinished = _run(study, plan, own, root, root, pool, progress)
        if origin and not unfinished:
            _add_residual_starts(study, plan, origin, tell)
            unfinished = _run(study, plan, [each for each in plan.trials if each.source], root, origin, pool, progress)
        with contextlib.suppress(SeamtapError):  # the next command to read the set catches up
            index.refresh(root)
    return Result(plan, unfinished)


def _continued(study: Study, out: Path) -> Plan | None:
    plan = read_plan(out)
    if plan is None and run_folders(out):
        raise SeamtapError(f"{out} has runs that belong to no study; give the study a folder of its own with --out")
    if plan and (changes := list(planning.differences(plan.protocol, study.protocol))):
        raise SeamtapError(
            f"the protocol has changed since {out} was planned ({'; '.join(changes[:10])}). "
            "A changed protocol cannot continue those recordings: undo the change, or give another --out."
        )
    return plan


def _fresh(study: Study, root: Path, validation: bool, tell: Callable[[str], None]) -> Plan:
    plan = Plan(format=PLAN_FORMAT, seamtap=__version__, time=now(), protocol=study.protocol, trials=[])
    plan.versions = study.versions
    if validation:
        tell(f"Validating {counted(len(study.tasks), 'task card')}")
        found = {name: validate(task, study.folder, root) for name, task in study.tasks.items()}
        plan.validation = {name: row["problems"] for name, row in found.items()}
        plan.already_failing = {name: row["already_failing"] for name, row in found.items() if row["already_failing"]}
        for name, problems in plan.validation.items():
            for problem in problems:
                tell(f"warning: task {name}: {problem}")
    return plan


def _add_residual_starts(study: Study, plan: Plan, origin: Path, tell: Callable[[str], None]) -> None:
    if plan.sources:
        return
    found, passed_over = find_sources(origin, study)
    for why, count in passed_over.items():
        tell(f"note: passed over {counted(count, 'failed run')}: {why}")
    if not found:
        message = f"no run in {origin} ended as finished and failed its checks, so there is no residual start"
        if not plan.trials:
            raise SeamtapError(message)
        tell(f"note: {message}")
    plan.sources = [source for _, source in found]
    starts = [(task, source.run) for task, source in found]
    plan.trials += planning.fair_order(plan.protocol, starts, {trial.run for trial in plan.trials})


def _run(
    study: Study, plan: Plan, trials: list[Trial], root: Path, origin: Path, pool: WorkerPool, progress: Progress
) -> list[TrialReport]:
    orders, diffs = [], dict[str, bytes]()
    for trial in trials:
        if not is_done(root / trial.run):
            terms = plan.terms(trial)
            if terms.inherited and terms.inherited.run not in diffs:
                diffs[terms.inherited.run] = inherited_diff(terms.inherited, origin)
            parts = study.tasks[trial.task], study.agents[trial.harness], study.endpoints[trial.model]
            inherited = diffs[terms.inherited.run] if terms.inherited else None
            orders.append(Order(terms, plan.labels(trial), *parts, study.folder, root, study.retries, inherited))
    if plan != read_plan(root):
        write_plan(root, plan)
    outcomes = progress(pool(run_trial, orders), len(orders)) if orders else ()
    return [outcome for outcome in outcomes if not outcome.is_done]
