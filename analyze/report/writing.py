"""A report as one file."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from seamtap.analyze import audit
from seamtap.analyze.audit.claims import read_claims
from seamtap.analyze.behaviour.stalls import Thresholds
from seamtap.analyze.budgets import Price
from seamtap.analyze.exports import private_file, warn_of_others
from seamtap.analyze.report.layout import Layout
from seamtap.analyze.report.page import UNPUBLISHED, AuditState, overview_html, page_html, run_list, timelines
from seamtap.analyze.report.prompt_facts import PromptReader
from seamtap.analyze.report.sections import sections
from seamtap.analyze.selection import conditions_of, might_meet, select
from seamtap.analyze.sets import summarize_set
from seamtap.analyze.sets.mapping import OnDamage
from seamtap.analyze.sets.workers import WorkerPool, in_turn
from seamtap.analyze.summary import Summary
from seamtap.analyze.text.tables import render
from seamtap.recordings import names
from seamtap.recordings.columns import AnyRow
from seamtap.recordings.documents import replace_file
from seamtap.recordings.errors import SeamtapError, WrongUsage
from seamtap.recordings.plan import read_plan
from seamtap.recordings.reader import RecordingSet, folder_name
from seamtap.recordings.rows import Row


class Written(NamedTuple):
    runs: int
    timelines: int
    audit: str


class _NoneChosen(SeamtapError):
    pass


def write_report(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    where: Mapping[str, str] | None = None,
    rows: str | None = None,
    columns: str | None = None,
    max_mb: int = 15,
    pool: WorkerPool = in_turn,
    on_damage: OnDamage = None,
    prices: Mapping[str, Price] | None = None,
    on_read: Callable[[Sequence[Summary]], None] = lambda runs: None,
) -> Written:
    """A published set is audited, and its figures then come from that reading, under its exclusions and thresholds."""
    out = Path(out)
    if out.suffix.lower() not in (".html", ".htm"):
        raise WrongUsage(f"the report is an HTML file, so its name must end in .html, unlike {out}")
    title = " ".join([Path(folder).resolve().name, *(f"{key}={value}" for key, value in (where or {}).items())])
    try:
        (recordings := RecordingSet(folder)).require_outside(out)
        layout, state, thresholds = _read(recordings, where or {}, pool, on_damage)
    except (SeamtapError, OSError) as error:
        # An earlier report must not go on saying that the audit passed.
        if Path(folder, names.CLAIMS).exists() and out.is_file() and not isinstance(error, WrongUsage | _NoneChosen):
            overview = overview_html(Layout([]), AuditState.unreadable(error))
            replace_file(out, page_html(title, overview, [], {}).encode())
        raise
    runs, layout.down, layout.across, layout.prices = layout.all_runs, rows, columns, prices or {}
    on_read(runs)
    folders = {folder_name(each): each for each in recordings.folders}
    embedded = dict(timelines(runs, folders, max_mb << 20, thresholds, pool))
    out.parent.mkdir(parents=True, exist_ok=True)
    replace_file(out, page_html(title, overview_html(layout, state), run_list(runs, prices), embedded).encode())
    return Written(len(runs), len(embedded), state.verdict)


def _read(
    recordings: RecordingSet, where: Mapping[str, str], pool: WorkerPool, on_damage: OnDamage
) -> tuple[Layout, AuditState, Thresholds | None]:
    root, state, thresholds = recordings.root, UNPUBLISHED, None
    damaged: dict[Path, Exception] = {}
    if (root / names.CLAIMS).exists():
        checked = audit.check(root, pool=pool)
        state, runs, plan = AuditState.of(audit.as_json(checked)), checked.runs, checked.plan
        thresholds = read_claims(root).thresholds if runs else None
    else:
        runs, plan = summarize_set(root, pool=pool, on_damage=on_damage and damaged.__setitem__), read_plan(root)
        state = state.lacking(damaged)
        for each in damaged.items():
            assert on_damage
            on_damage(*each)
    chosen = select(runs, where) if runs else []
    if where and not chosen and state.verdict != "failed":
        raise _NoneChosen("no run was chosen, so no report was written")
    layout = Layout(chosen, plan, is_partial=bool(where), whole=runs, chosen_model=where.get("model"))
    layout.lacks_runs = bool(damaged or might_meet(runs, conditions_of(where)))
    if layout.is_a_teams:
        layout.prompts = PromptReader().read({folder_name(each): each for each in recordings.folders}, chosen, pool)
    return layout, state, thresholds


def write_plots(
    recordings: RecordingSet,
    out: Path,
    where: Mapping[str, str],
    pool: WorkerPool,
    on_damage: OnDamage,
    warn: Callable[[str], None],
) -> int:
    """Each of the report's figures as PDF and SVG, with its numbers and its caption. Returns the number of runs."""
    layout, state, _ = _read(recordings, where, pool, on_damage)
    if state.verdict == "failed":
        raise SeamtapError(f"the audit of {recordings.root} fails, which a plot could not show; run `seamtap check`")
    by_stem = {re.sub(r"\W+", "-", section.title.lower()): section for section in sections(layout)}
    for stem, section in by_stem.items():
        numbers = [_with_ends(row) for row in section.drawn or section.table.numbers]
        private_file(out / f"{stem}.csv").write_text(render(numbers, "csv"), encoding="utf-8")
        private_file(out / f"{stem}.txt").write_text(f"{section.title}. {section.caption}\n", encoding="utf-8")
        for form in ("pdf", "svg"):
            (out / f"{stem}.{form}").unlink(missing_ok=True)  # an earlier one would not be of these numbers
            if section.plot:
                private_file(out / f"{stem}.{form}").write_bytes(section.plot.on_paper(form))
        if not section.plot:
            warn(f"{stem} has only its numbers, since there is nothing to draw or too much")
    warn_of_others(out, ".svg", by_stem, warn)
    return len(layout.all_runs)


def _with_ends(row: AnyRow) -> Row:
    """A column for each end of an interval, as plotting tools want it."""
    ends = {key: value or [None, None] for key, value in row.items() if key.endswith("interval")}
    split = {f"{key}_{end}": value[place] for key, value in ends.items() for place, end in enumerate(("low", "high"))}
    return {key: value for key, value in row.items() if key not in ends} | split
