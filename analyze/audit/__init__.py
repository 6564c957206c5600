"""Publishing a set's figures, and checking them against its JSONL alone."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from seamtap.analyze.audit import asking, completeness, prose, recomputing, reconciling
from seamtap.analyze.audit.claims import (
    CLAIMS_FORMAT,
    Claims,
    CountedRuns,
    Exclusion,
    read_claims,
    unpublished,
    write_claims,
)
from seamtap.analyze.audit.examining import Examined, RunToExamine, examine
from seamtap.analyze.audit.files import SetFiles, evidence_names, write_archive
from seamtap.analyze.audit.findings import Finding, as_row, finding, from_damage
from seamtap.analyze.behaviour.stalls import Thresholds
from seamtap.analyze.facts.own_columns import Metrics
from seamtap.analyze.sets.workers import WorkerPool, in_turn
from seamtap.analyze.summary import Summary
from seamtap.recordings import names
from seamtap.recordings.documents import parse_document, replace_file
from seamtap.recordings.errors import DamagedRecording, SeamtapError, WrongUsage
from seamtap.recordings.imports.sources import read_text
from seamtap.recordings.plan import PLAN_FORMAT, Plan, consistent, digest_of
from seamtap.recordings.reader import load_run
from seamtap.recordings.rows import Row
from seamtap.recordings.terminal import counted

__all__ = ["Audit", "Finding", "as_json", "check", "publish"]

_DESKTOP_LITTER = ("Thumbs.db", "desktop.ini")
PathLike = str | os.PathLike[str]


@dataclass
class Audit:
    findings: list[Finding] = field(default_factory=list)
    runs: list[Summary] = field(default_factory=list)  # those that count
    files: int = 0
    figures: int = 0
    digest: str | None = None  # of claims.json
    warnings: list[str] = field(default_factory=list)
    exclusions: list[Row] = field(default_factory=list)
    basis: list[Row] = field(default_factory=list)  # what each published table rests on
    tested: list[Row] = field(default_factory=list)  # the figures of documents and of --claim
    unchecked: list[str] = field(default_factory=list)
    servers: list[Row] = field(default_factory=list)
    plan: Plan | None = None


def as_json(audit: Audit) -> Row:
    parts = ("digest", "files", "figures", "warnings", "exclusions", "basis", "tested", "unchecked", "servers")
    verdict = {"ok": not audit.findings, "findings": list(map(as_row, audit.findings))}
    return verdict | {part: getattr(audit, part) for part in parts}


class _Reading:
    """A set, read whole and held against itself and its plan."""

    def __init__(
        self,
        set_files: SetFiles,
        thresholds: Thresholds,
        metrics: Metrics | None,
        pool: WorkerPool,
        *,
        finds_secrets: bool = False,
    ) -> None:
        self.set_files, self.audit = set_files, Audit()
        requests = [
            RunToExamine(folder, files, thresholds, metrics, finds_secrets) for folder, files in set_files.runs()
        ]
        found = (in_turn if metrics else pool)(examine, requests)  # a user's functions cannot be sent
        self.examined: list[Examined] = sorted(found, key=lambda run: run.folder)
        self.digests = {name: digest for run in self.examined for name, digest in run.digests.items()}
        self.digests |= {name: set_files.digest(name) for name in evidence_names(set_files) if name not in self.digests}
        self.digests = dict(sorted(self.digests.items()))
        findings = self.audit.findings
        findings += [each for run in self.examined for each in run.findings]
        findings += completeness.copies(set_files.root, self.examined)
        self._proxy_logs = []
        try:
            with set_files.reading():
                self._proxy_logs = [
                    load_run(set_files.root, [log], set_files.opener).snapshots for log in set_files.server_logs()
                ]
            if (data := set_files.document(names.PLAN)) is not None:
                path = set_files.root / names.PLAN
                self.audit.plan = consistent(parse_document(data, path, Plan, PLAN_FORMAT), path)
        except DamagedRecording as error:
            findings.append(from_damage(error))
        self.is_sound = not findings

    def evidence(self, exclusions: Sequence[Exclusion]) -> CountedRuns:
        audit, reasons = self.audit, {each.run: each.reason for each in exclusions}
        audit.runs = [run.summary for run in self._counted(reasons) if run.summary]
        present = {run.folder: run.summary for run in self.examined}
        for name, reason in reasons.items():
            run = present.get(name)
            audit.exclusions.append({"run": name, "reason": reason, "resolved": run and run.resolved})
        audit.warnings += [message for run in audit.runs for message in run.warnings]
        audit.warnings += [
            f"{self.set_files.root / run.folder}: a later grade overrules the study's own"
            for run in self._counted(reasons)
            if run.is_regraded
        ]
        return CountedRuns(audit.runs, audit.plan)

    def _counted(self, excluded: Mapping[str, str]) -> list[Examined]:
        return [run for run in self.examined if run.folder not in excluded and not completeness.is_attempt(run)]

    def import_gaps(self, exclusions: Sequence[Exclusion]) -> list[Finding]:
        runs = self._counted({each.run: each.reason for each in exclusions})
        return list(completeness.against_sources(self.set_files.root, runs))

    def gaps(self, plan: Plan | None, exclusions: Sequence[Exclusion], exclusive: bool) -> list[Finding]:
        """What is absent or extra, against the plan and against the server."""
        root, excluded = self.set_files.root, {each.run: each.reason for each in exclusions}
        found = list(completeness.against_plan(root, plan, self.examined, excluded)) if plan else []
        if plan is None and any(run.terms for run in self.examined if run.folder):
            found.append(
                finding("evidence_incomplete", "is missing, though these runs are a study's", root / names.PLAN)
            )
        if self.is_sound:
            traffic = [run.traffic for run in self.examined if run.traffic]
            self.audit.servers = reconciling.reconcile(traffic, self._proxy_logs)
        for server in self.audit.servers:
            said = reconciling.describe(server)
            if server["status"] == "differs" and (exclusive or server["exclusive"]):
                is_absent = server["unrecorded_prompt_tokens"] or server["unrecorded_completion_tokens"]
                found.append(finding("evidence_incomplete" if is_absent else "number_differs", said))
            elif server["status"] == "differs":
                self.audit.warnings.append(
                    f"{said}. Either calls went around the proxy, or the server is shared or has several replicas."
                )
        return found


def publish(
    path: PathLike,
    by: Sequence[str] = (),
    *,
    exclude: Mapping[str, str] | None = None,
    compare: Mapping[str, str] | None = None,
    seed: int = 0,
    thresholds: Thresholds | None = None,
    metrics: Metrics | None = None,
    docs: Sequence[PathLike] = (),
    archive: PathLike | None = None,
    pool: WorkerPool = in_turn,
) -> Audit:
    """Write claims.json, with every analysis that the runs allow. Its findings are gaps that `check` will report."""
    set_files, thresholds = SetFiles.of(path), thresholds or Thresholds()
    if set_files.archive or not set_files.runs():
        raise SeamtapError(f"no recordings in {path}: it is not a folder of runs")
    if archive and Path(archive).suffix.lower() != ".zip":
        raise WrongUsage(f"the archive is a zip file, so its name must end in .zip, unlike {archive}")
    reading = _Reading(set_files, thresholds, metrics, pool, finds_secrets=True)
    audit, exclusions = reading.audit, _exclusions(reading, exclude or {})
    evidence = reading.evidence(exclusions)
    audit.findings += (
        reading.gaps(audit.plan, exclusions, False) + reading.import_gaps(exclusions) if reading.is_sound else []
    )
    if damage := [each for each in audit.findings if each.kind == "evidence_changed" or not reading.is_sound]:
        raise DamagedRecording(f"nothing was published, because {damage[0].message}")
    now = SetFiles.of(path)
    if {name: now.sizes[name] for name in evidence_names(now)} != {
        name: set_files.sizes[name] for name in reading.digests
    }:
        raise SeamtapError(f"nothing was published, because {set_files.root} is still being recorded")
    if not evidence.runs:
        raise WrongUsage("every run is excluded, so there is nothing to publish")
    figures = recomputing.usual_figures(evidence, by, seed, dict(compare or {}))
    filled = {Path(doc): _fill(Path(doc), evidence, set_files.name, audit) for doc in docs}
    own = list(metrics or ())
    audit.warnings += _since_last_publication(set_files.root, reading.digests, exclusions)
    write_claims(
        set_files.root,
        reading.digests,
        figures,
        plan=audit.plan,
        exclusions=exclusions,
        stall=asdict(thresholds),
        own=own,
    )
    for doc, text in filled.items():
        replace_file(doc.resolve(), text.encode(), doc.stat().st_mode & 0o777)
    if archive:
        write_archive(set_files, [names.CLAIMS, *reading.digests], Path(archive))
    audit.warnings += [message for run in reading.examined for message in run.secrets]
    audit.files, audit.figures = len(reading.digests), recomputing.count(figures)
    audit.digest = set_files.digest(names.CLAIMS)
    return audit


def _since_last_publication(root: Path, digests: dict[str, str], exclusions: list[Exclusion]) -> Iterator[str]:
    with contextlib.suppress(SeamtapError):  # there were no claims, or none that can be read
        before = read_claims(root)
        if lost := [name for name, digest in before.files.items() if digests.get(name) != digest]:
            yield f"{counted(len(lost), 'file')} changed or went since the last publication, such as {lost[0]}"
        if dropped := sorted({each.run for each in before.exclusions} - {each.run for each in exclusions}):
            yield f"no longer excluded, since --exclude was not given again: {', '.join(dropped)}"


def _exclusions(reading: _Reading, given: Mapping[str, str]) -> list[Exclusion]:
    plan = reading.audit.plan
    known = {run.folder for run in reading.examined} | {trial.run for trial in (plan.trials if plan else ())}
    for name, reason in given.items():
        if name not in known or not reason.strip():
            raise WrongUsage(f"an exclusion needs a run's name and a reason; {name!r} is no run, or has none")
    retried = {
        run.folder: f"a retried attempt: {(run.summary and run.summary.trial.why) or 'the study was interrupted'}"
        for run in reading.examined
        if completeness.is_attempt(run)
    }
    return [Exclusion(name, reason) for name, reason in (retried | dict(given)).items()]


def _fill(doc: Path, evidence: CountedRuns, set_name: str, audit: Audit) -> str:
    read_text(doc)  # for its errors; the bytes keep their line ends and mark
    reviewed = prose.review(doc.read_bytes().decode(), str(doc), evidence, set_name, [])
    if not reviewed.checked:
        raise SeamtapError(f"{doc} marks no figure of this set; docs/auditing.md shows the markers")
    audit.tested += reviewed.checked
    return reviewed.text


def check(
    path: PathLike,
    *,
    expect: str | None = None,
    docs: Sequence[PathLike] = (),
    claims: Mapping[str, str] | None = None,
    where: Mapping[str, str] | None = None,
    metrics: Metrics | None = None,
    exclusive_server: bool = False,
    pool: WorkerPool = in_turn,
) -> Audit:
    """Verify every file and recompute every figure. Writes nothing, and never opens the index or the cache."""
    pinned = _pinned(expect)
    set_files = SetFiles.of(path)
    data = set_files.document(names.CLAIMS)
    published = None if data is None else parse_document(data, set_files.root / names.CLAIMS, Claims, CLAIMS_FORMAT)
    if published and published.plan:
        consistent(published.plan, set_files.root / names.CLAIMS)
    if published is None and not set_files.runs():
        raise SeamtapError(f"no recordings in {path}: no folder in it has a {names.WIRE}")
    if published is None and (pinned or not (docs or claims)):
        raise unpublished(set_files.root)
    texts = {str(doc): read_text(Path(doc)) for doc in docs}
    reading = _Reading(set_files, published.thresholds if published else Thresholds(), metrics, pool)
    audit, exclusions = reading.audit, published.exclusions if published else []
    audit.files, audit.digest = len(reading.digests), None if data is None else digest_of(data)
    if audit.plan and pinned == audit.plan.digest:
        audit.warnings.append("that digest is the protocol's: it pins the plan, but not the runs or the figures")
    elif pinned and audit.digest != pinned:
        what = f"is not the one that was cited: its digest is {audit.digest}"
        audit.findings.insert(0, finding("evidence_changed", what, set_files.root / names.CLAIMS))
    evidence = reading.evidence(exclusions)
    gaps = reading.gaps(audit.plan or (published.plan if published else None), exclusions, exclusive_server)
    if published is None:
        audit.warnings.append(f"{set_files.root} has no {names.CLAIMS}, so nothing shows that its files are unchanged")
    else:
        _against_claims(reading, published, evidence)
    audit.findings += gaps
    # Claims of format 1 promised nothing of an import's own totals. Without claims, only what was asked is judged.
    if published and published.format > 1:
        audit.findings += reading.import_gaps(exclusions)
    else:
        audit.warnings += [each.message for each in reading.import_gaps(exclusions)]
    if reading.is_sound:  # figures from part of a set would only be noise
        _test_figures(
            audit, evidence, texts, claims or {}, where or {}, set_files.name, published.own if published else []
        )
    return audit


def _pinned(expect: str | None) -> str | None:
    if expect is None:
        return None
    if not (digits := re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", expect.strip().lower())):
        raise WrongUsage("--expect takes the whole digest that `publish` printed: sha256: and 64 digits")
    return f"sha256:{digits[1]}"


def _against_claims(reading: _Reading, published: Claims, evidence: CountedRuns) -> None:
    audit, root, present = reading.audit, reading.set_files.root, reading.digests
    earlier = len(audit.findings)
    for name in sorted(published.files.keys() | {name for name in present if Path(name).name not in _DESKTOP_LITTER}):
        if {"", ".."} & set(name.split("/")):
            raise SeamtapError(f"{root / names.CLAIMS} names {name[:200]!r}, a path that leads outside the set")
        if name not in present:
            audit.findings.append(finding("evidence_incomplete", "is missing", root / name))
        elif published.files.get(name) != present[name]:
            what = "has changed" if name in published.files else "was added"
            audit.findings.append(finding("evidence_changed", f"{what} since publication", root / name))
    # Figures from other files than the published ones would differ, and only bury the cause.
    is_comparable = reading.is_sound and len(audit.findings) == earlier
    audit.findings[:] = dict.fromkeys(audit.findings)
    if published.format > 1 and audit.plan and published.plan != audit.plan:
        audit.findings.append(
            finding("evidence_changed", f"is not the plan that {names.CLAIMS} has", root / names.PLAN)
        )
    if not recomputing.count(published.figures):
        audit.findings.append(finding("evidence_incomplete", "states no figure", root / names.CLAIMS))
    skipped: list[str] = []
    for claimed in published.figures if is_comparable and evidence.runs else ():
        audit.findings += recomputing.differences(claimed, evidence, published.own, skipped)
        audit.basis.append(recomputing.basis(claimed, evidence, published.own))
    if reading.is_sound and not evidence.runs:
        audit.findings.append(finding("evidence_incomplete", "has no run that counts", root))
    audit.figures = recomputing.count(published.figures) - len(skipped)
    if skipped:
        what = (
            f"{counted(len(skipped), 'figure')} in the experimenter's own columns ({', '.join(sorted(set(skipped)))})"
        )
        audit.unchecked.append(f"{what}; if you trust the code that defines them, pass it with --metrics")


def _test_figures(
    audit: Audit,
    evidence: CountedRuns,
    texts: Mapping[str, str],
    claims: Mapping[str, str],
    where: Mapping[str, str],
    set_name: str,
    own: list[str],
) -> None:
    for file, text in texts.items():
        reviewed = prose.review(text, file, evidence, set_name, own)
        audit.findings += reviewed.findings
        audit.tested += reviewed.checked
        audit.unchecked += reviewed.unchecked
        if not reviewed.checked:
            others = "; its markers are for a folder of another name" * bool(reviewed.unchecked)
            audit.findings.append(
                finding("evidence_incomplete", f"marks no figure of the set {set_name}{others}", file)
            )
    for name, text in claims.items():
        tested, found = asking.check_claim(name, text, where, evidence)
        audit.tested.append(tested)
        audit.findings += [found] if found else []
