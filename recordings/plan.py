"""plan.json: a study's protocol and the runs that it intends. docs/format.md describes each field."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from seamtap.recordings import names
from seamtap.recordings.documents import read_document, write_document
from seamtap.recordings.errors import DamagedRecording
from seamtap.recordings.reader import Run
from seamtap.recordings.records import Count, Grade, Time

PLAN_FORMAT = 1
GRADER = "study"
INFRASTRUCTURE = "infrastructure"  # the end of an attempt that failed for no fault of the agent's
NO_RESULT = (INFRASTRUCTURE, "interrupted")  # the only ends after which a trial may be tried again
TIMEOUT = "timeout"

Disqualifier = Literal["out_of_scope", "forbidden_change", "regression", "permission", "over_budget"]
DISQUALIFIERS: tuple[Disqualifier, ...] = get_args(Disqualifier)
TaskType = Literal["bug", "feature", "refactor", "diagnosis", "maintenance"]
Amount = Annotated[float, Meta(ge=0, le=1e9)]
Seconds = Annotated[float, Meta(gt=0, le=1e7)]


class Part(Struct, omit_defaults=True, kw_only=True):
    """Defaults are left out, so that a field added later changes no older digest."""


class Limits(Part, forbid_unknown_fields=True):
    completion_tokens: Count | None = None
    tokens: Count | None = None
    calls: Count | None = None
    seconds: Seconds | None = None
    cost: Amount | None = None


class Prices(Part, forbid_unknown_fields=True):
    """For a million tokens."""

    prompt: Amount
    completion: Amount
    cached: Amount | None = None

    @property
    def rates(self) -> tuple[float, float, float]:
        return self.prompt, self.completion, self.prompt if self.cached is None else self.cached


class Model(Part):
    name: str
    id: str  # what the server calls it
    version: str | None = None
    price: Prices | None = None


class Policy(Part):
    tools: list[str] | None = None  # None if they were not declared
    forbidden_commands: list[str] = []
    network: Literal["allowed", "none"] = "allowed"
    permissions: str = ""


class Harness(Part):
    name: str
    command: list[str]
    policy: Policy
    recipe: str | None = None
    version: str | None = None
    settings: dict[str, str] = {}
    env: dict[str, str] = {}
    pass_env: list[str] = []
    files: dict[str, str] = {}  # here and in `context`, digests by name
    context: dict[str, str] = {}
    seams: list[str] = []
    wrap: list[str] = []
    ignore: list[str] = []
    answer: Literal["reply", "stdout"] = "reply"
    refusal_status: int = 401


class Card(Part):
    id: str
    source: str
    type: TaskType
    prompt: str
    commit: str
    budget: Limits
    check_seconds: Seconds
    setup: list[str] = []
    scope: list[str] | None = None  # None if any file may change
    forbidden: list[str] = []
    protected: list[str] = []
    ignore: list[str] = []
    hidden_tests: dict[str, str] = {}
    must_pass: list[str] = []
    regression: list[str] = []
    check_wrap: list[str] = []
    env: dict[str, str] = {}
    pass_env: list[str] = []
    reference_patch: str | None = None  # its digest
    reference_files: list[str] = []
    labels: dict[str, str] = {}


class Protocol(Part):
    question: str
    disqualifiers: list[Disqualifier]
    repetitions: int
    seed: int
    budget: Limits
    harnesses: list[Harness]
    models: list[Model]
    tasks: list[Card]


class Source(Part):
    """The failed run whose tree a residual start inherits."""

    run: str
    id: str
    patch: str  # its digest
    files: list[str]
    failing: list[str]
    regressed: list[str] = []


class Trial(Part):
    run: str
    harness: str
    model: str
    task: str
    repetition: int
    start: Literal["clean", "residual"] = "clean"
    source: str | None = None  # on a residual start, and on the clean start that it is matched with


class Terms(Part):
    """What the plan says of one trial. Its run stores this, and so can be judged alone."""

    protocol: str
    trial: str
    card: str
    commit: str
    budget: Limits
    policy: Policy
    scope: list[str] | None = None
    forbidden: list[str] = []
    price: Prices | None = None
    inherited: Source | None = None
    already_failing: list[str] = []


class Plan(Struct, kw_only=True, dict=True):
    format: int
    seamtap: str
    time: Time
    protocol: Protocol
    versions: dict[str, str | None] = {}  # of each harness, when the study began
    validation: dict[str, list[str]] | None = None  # each task's problems; None if they were not looked for
    already_failing: dict[str, list[str]] = {}  # each task's regression tests that fail at its frozen commit
    notes: list[str] = []
    sources: list[Source] = []
    trials: list[Trial]

    @cached_property
    def digest(self) -> str:
        return digest_of(self.protocol)

    @cached_property
    def cards(self) -> dict[str, Card]:
        return {card.id: card for card in self.protocol.tasks}

    def labels(self, trial: Trial) -> dict[str, str]:
        own = {"harness": trial.harness, "model": trial.model, "task": trial.task, "repetition": str(trial.repetition)}
        source = {"source": trial.source} if trial.source else {}
        return own | {"start": trial.start} | source | self.cards[trial.task].labels

    def terms(self, trial: Trial) -> Terms:
        card = self.cards[trial.task]
        return Terms(
            protocol=self.digest,
            trial=trial.run,
            card=digest_of(card),
            commit=card.commit,
            budget=card.budget,
            policy=next(each.policy for each in self.protocol.harnesses if each.name == trial.harness),
            scope=card.scope,
            forbidden=card.forbidden,
            already_failing=self.already_failing.get(trial.task, []),
            price=next(each.price for each in self.protocol.models if each.name == trial.model),
            inherited=next((each for each in self.sources if each.run == trial.source), None)
            if trial.start == "residual"
            else None,
        )


class Check(Part):
    kind: Literal["setup", "must_pass", "regression"]
    command: str
    exit_code: int | None  # None if it ran out of time
    seconds: float
    output: str
    tests: dict[str, Literal["passed", "failed", "skipped"]] = {}

    @property
    def failing(self) -> list[str]:
        """Its failed tests; or, without per-test results, itself."""
        failed = [name for name, result in self.tests.items() if result == "failed"]
        return [] if self.exit_code == 0 else failed or [self.command]


class Grading(Part):
    """The details of a study's grade."""

    card: str
    patch: str  # digests of what was graded
    answer: str | None = None
    why: str = ""  # where the checks did not decide
    restored: list[str] = []
    checks: list[Check] = []

    @property
    def failing(self) -> list[str]:
        return sorted({name for check in self.checks for name in check.failing})

    @property
    def regressed(self) -> list[str]:
        return sorted({name for check in self.checks if check.kind == "regression" for name in check.failing})


def digest_of(value: Any) -> str:
    data = value if isinstance(value, bytes) else msgspec.json.encode(value, order="sorted")
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def terms_of(run: Run) -> Terms | None:
    return _typed(run.config["study"], Terms, run) if isinstance(run.config.get("study"), dict) else None


def study_grade(run: Run) -> Grade | None:
    return next((grade for grade in reversed(run.grades) if grade.grader == GRADER and "card" in grade.details), None)


def grading_of(run: Run) -> Grading | None:
    grade = study_grade(run)
    return _typed(grade.details, Grading, run) if grade else None


def _typed(value: Any, kind: Any, run: Run) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise DamagedRecording(f"{run.folder}: its study's {kind.__name__.lower()} cannot be read: {error}") from None


def read_plan(root: Path) -> Plan | None:
    """None if the set is not a study's."""
    path = root / names.PLAN
    return consistent(read_document(path, Plan, PLAN_FORMAT), path) if path.is_file() else None


def consistent(plan: Plan, path: Path) -> Plan:
    harnesses, models = ({each.name for each in part} for part in (plan.protocol.harnesses, plan.protocol.models))
    for trial in plan.trials:
        if trial.harness not in harnesses or trial.model not in models or trial.task not in plan.cards:
            raise DamagedRecording(f"{path}: the trial {trial.run} names a harness, model or task that it lacks")
        if not names.is_run_name(trial.run):
            raise DamagedRecording(f"{path}: {trial.run[:140]!r} is not a run's name")
    if len({trial.run for trial in plan.trials}) < len(plan.trials):
        raise DamagedRecording(f"{path} lists a trial twice")
    return plan


def write_plan(root: Path, plan: Plan) -> None:
    write_document(root / names.PLAN, plan)
