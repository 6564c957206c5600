"""claims.json: the figures of a recording set, and the digest of every file they rest on."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from seamtap import __version__
from seamtap.analyze.ablation import ablate
from seamtap.analyze.behaviour.stalls import Thresholds
from seamtap.analyze.budgets import budgets
from seamtap.analyze.compare import compare
from seamtap.analyze.overview import overview, total
from seamtap.analyze.pairings import pairings
from seamtap.analyze.residual import residual_gaps
from seamtap.analyze.scorecard import scorecard
from seamtap.analyze.selection import groups
from seamtap.analyze.summary import Summary
from seamtap.recordings import names
from seamtap.recordings.documents import read_document, write_document
from seamtap.recordings.errors import NewerFormat, SeamtapError, WrongUsage
from seamtap.recordings.plan import Plan
from seamtap.recordings.rows import Row

CLAIMS_FORMAT = 2

_RUN_KEYS: tuple[str, ...] = ("run", "labels", "calls", "prompt_tokens", "completion_tokens", "cached_tokens", "tokens")
_RUN_KEYS += ("unmetered_calls", "refused_calls", "lower_bound", "resolved", "evidence", "totals_from")
_RULE_BASED = ("stalled_runs", "failures", "stalls", "tool_errors", "typical_path", "typical_path_runs", "reading")
Summaries = Sequence[Summary]


def _without(rows: list[Row], *keys: str) -> list[Row]:
    return [{key: value for key, value in row.items() if key not in keys} for row in rows]


def _runs(runs: Summaries) -> list[Row]:
    return [{key: run.row[key] for key in _RUN_KEYS} for run in runs]


def _stalls(runs: Summaries, by: Sequence[str]) -> list[Row]:
    rows = []
    for labels, members in groups(runs, by):
        seen = [run.row["stalls"] for run in members if run.row["steps"] is not None]
        stalls = [stall for each in seen for stall in each]
        counts = {"runs": len(seen), "stalled_runs": sum(map(bool, seen)), "stalls": len(stalls)}
        counts |= {"recovered": sum(stall["recovered"] for stall in stalls)}
        kinds = dict(sorted(Counter(stall["kind"] for stall in stalls).items()))
        tokens = total(stall["tokens"] for stall in stalls) if stalls else 0
        rows += [{"labels": labels, **counts, "kinds": kinds, "stall_tokens": tokens}] if seen else []
    return rows


def _failures(runs: Summaries) -> list[Row]:
    keys = ("run", "labels", "ended", "failure", "failure_from")
    return [{key: run.row[key] for key in keys} for run in runs if run.row["failure"]]


def _scorecard(runs: Summaries, plan: Plan | None) -> list[Row]:
    if plan is None:
        raise WrongUsage("a scorecard needs a study's plan")
    card = scorecard(plan, runs)
    dimensions = {tuple(row["labels"].values()): row for row in card.dimensions}
    absent = dict.fromkeys(card.dimensions[0]) if card.dimensions else dict.fromkeys(("runs", "resolved", "rate"))
    return _without(
        [absent | gate | dimensions.get(tuple(gate["labels"].values()), {}) for gate in card.gates], "evidence"
    )


# A changed definition gets a new version here, and the old one stays, so that old claims keep checking.
METRICS: dict[tuple[str, int], Callable[..., list[Row]]] = {
    ("runs", 1): _runs,
    ("analyze", 1): lambda runs, by: _without(overview(runs, by), *_RULE_BASED),
    ("analyze", 2): overview,
    ("ablate", 1): lambda runs, by: _without(ablate(runs, by), *_RULE_BASED),
    ("ablate", 2): lambda runs, **options: _without(ablate(runs, **options), "reading"),
    ("stalls", 1): _stalls,
    ("failures", 1): _failures,
    ("budgets", 1): budgets,
    ("compare", 1): lambda runs, **options: _without(compare(runs, **options), "reading"),
    ("pairings", 1): lambda runs, **options: _without(pairings(runs, **options), "reading"),
    ("scorecard", 1): _scorecard,
    ("residual", 1): residual_gaps,
    ("own", 1): lambda runs: [{"run": run.name, "labels": run.row["labels"], **run.own} for run in runs],
}
OPTIONS: dict[str, tuple[str, ...]] = {
    "analyze": ("by", "cluster"),
    "stalls": ("by",),
    "failures": (),
    "budgets": ("by", "keep"),
    "compare": ("factor", "baseline", "by", "seed"),
    "pairings": ("seed",),
    "ablate": ("by", "baseline", "margin", "seed"),
    "scorecard": (),
    "residual": ("by", "seed"),
    "runs": (),
    "own": (),
}


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    by: list[str] = []
    cluster: str = ""
    factor: str = ""
    baseline: str = ""
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    keep: Annotated[float, Meta(gt=0, le=1)] = 1
    margin: Annotated[float, Meta(gt=0, le=1)] | None = None


class CountedRuns(NamedTuple):
    """What figures are computed from."""

    runs: list[Summary]
    plan: Plan | None = None


class Figure(msgspec.Struct, omit_defaults=True):
    metric: str
    version: int
    parameters: dict[str, Any]
    rows: list[Row]
    seed: int | None = None


class Exclusion(msgspec.Struct):
    run: str
    reason: str


class Claims(msgspec.Struct, omit_defaults=True):
    format: int
    seamtap: str
    files: dict[str, str]
    figures: Annotated[list[Figure], Meta(max_length=200)]
    plan: Plan | None = None
    exclusions: list[Exclusion] = []
    stall: dict[str, int] = {}
    own: list[str] = []  # the experimenter's own columns

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds.parse({name: str(value) for name, value in self.stall.items()})


def latest(metric: str) -> int:
    return max(version for name, version in METRICS if name == metric)


def rows_of(metric: str, version: int, options: dict[str, Any], evidence: CountedRuns) -> list[Row]:
    if (metric, version) not in METRICS:
        raise NewerFormat(f"this seamtap has no metric {metric!r} of version {version}. Upgrade seamtap.")
    try:
        msgspec.convert(options, _Options)
    except msgspec.ValidationError as error:
        raise WrongUsage(f"{metric} cannot take these options: {error}") from None
    needed = {"factor", "baseline"} if metric == "compare" else {"by"} if metric == "stalls" else set()
    if missing := sorted(needed - options.keys()):
        raise WrongUsage(
            f"{metric} needs {' and '.join(f'{name}=...' for name in missing)}, in its marker or with --where"
        )
    if not options.keys() <= set(OPTIONS[metric]):
        raise WrongUsage(f"{metric} takes the options: {', '.join(OPTIONS[metric]) or 'none'}")
    plan = {"plan": evidence.plan} if metric in ("scorecard", "residual") else {}
    return METRICS[metric, version](evidence.runs, **options, **plan)


def figure(metric: str, runs: Summaries, plan: Plan | None = None, **parameters: Any) -> Figure:
    rows = rows_of(metric, latest(metric), parameters, CountedRuns(list(runs), plan))
    return Figure(metric, latest(metric), parameters, rows, parameters.pop("seed", None))


_GRADED = re.compile(
    r"(baseline_|residual_|clean_|best_|worst_)?(resolved|rate|rate_interval)|pass_.*|(un)?graded|gained|lost|gap"
    r"|difference|interval|p_value|p_holm|detectable|test|statistic|spread|best|worst|ranks|reversed|union|core"
    r"|exclusive.*|regression|same_fail.*|clean_passes|always.*|.*_minutes|accepted|reviewed|interventions|.*_needed"
)
_CLAIMED = re.compile(r"claimed_.*|.*seconds|.*files_changed|out_of_scope|forbidden_change|untouched_files")
_MIXED = re.compile(r".*_per_resolved.*|failures?|max_.*|stall_stop_loses|on_frontier|cost_ratio|verdict|cleared")


def rests_on(key: str, runs: Summaries) -> list[str]:
    """The classes of evidence behind a figure of these runs. The labels that group them are always claimed."""
    key = key.partition(".")[0]
    traffic = {run.row["evidence"] for run in runs}
    grades = {run.trial.graded_by for run in runs if run.trial.graded_by}
    harness = {"imported" if each == "imported" else "claimed" for each in traffic}
    if key.endswith("triggers"):
        return sorted(harness if any(run.seams.claimed_triggers for run in runs) else traffic)
    if _MIXED.fullmatch(key):
        return sorted(traffic | grades | (harness if key in ("cleared", "verdict") else set()))
    return sorted(grades if _GRADED.fullmatch(key) else harness if _CLAIMED.fullmatch(key) else traffic)


def write_claims(root: Path, files: dict[str, str], figures: list[Figure], **more: Any) -> None:
    write_document(root / names.CLAIMS, Claims(CLAIMS_FORMAT, __version__, files, figures, **more))


def read_claims(root: Path) -> Claims:
    if not (root / names.CLAIMS).is_file():
        raise unpublished(root)
    return read_document(root / names.CLAIMS, Claims, CLAIMS_FORMAT)


class _Excluding(msgspec.Struct):
    exclusions: list[Exclusion] = []


def excluded_runs(root: Path) -> set[str]:
    """Those that the claims leave out, if there are any claims to read."""
    try:
        return {
            each.run for each in msgspec.json.decode((root / names.CLAIMS).read_bytes(), type=_Excluding).exclusions
        }
    except (OSError, ValueError, RecursionError):
        return set()


def unpublished(root: Path) -> SeamtapError:
    return SeamtapError(
        f"{root} has no {names.CLAIMS}, so there is nothing to check. "
        "`seamtap publish` writes it; --claim and --doc test figures without it."
    )
