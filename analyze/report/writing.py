"""A report as one file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from seamtap.analyze import audit
from seamtap.analyze.audit.claims import read_claims
from seamtap.analyze.report.layout import Layout
from seamtap.analyze.report.page import UNPUBLISHED, AuditState, overview_html, page_html, run_list, timelines
from seamtap.analyze.selection import select
from seamtap.analyze.sets import summarize_set
from seamtap.analyze.sets.mapping import OnDamage
from seamtap.analyze.sets.workers import WorkerPool, in_turn
from seamtap.recordings import names
from seamtap.recordings.documents import replace_file
from seamtap.recordings.errors import SeamtapError, WrongUsage
from seamtap.recordings.plan import read_plan
from seamtap.recordings.reader import RecordingSet, folder_name


class Written(NamedTuple):
    runs: int
    timelines: int
    audit: str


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
) -> Written:
    """A published set is audited, and its figures then come from that reading, under its exclusions and thresholds."""
    recordings, out = RecordingSet(folder), Path(out)
    if out.suffix.lower() not in (".html", ".htm"):
        raise WrongUsage(f"the report is an HTML file, so its name must end in .html, unlike {out}")
    recordings.require_outside(out)
    root, state, thresholds = recordings.root, UNPUBLISHED, None
    if (root / names.CLAIMS).exists():
        checked = audit.check(root, pool=pool)
        state, runs, plan = AuditState.of(audit.as_json(checked)), checked.runs, checked.plan
        thresholds = read_claims(root).thresholds
    else:
        damaged: dict[Path, Exception] = {}
        runs, plan = summarize_set(root, pool=pool, on_damage=on_damage and damaged.__setitem__), read_plan(root)
        state = state.lacking(damaged)
        for each in damaged.items():
            assert on_damage
            on_damage(*each)
    if not (runs := select(runs, where or {})) and where:
        raise SeamtapError("no run was chosen, so no report was written")
    # A scorecard of some of a study's runs could clear a candidate that the others disqualify.
    layout = Layout(runs, plan, rows, columns, has_scorecard=not where, is_partial=bool(where))
    folders = {folder_name(each): each for each in recordings.folders}
    embedded = dict(timelines(runs, folders, max_mb << 20, thresholds, pool))
    title = " ".join([root.resolve().name, *(f"{key}={value}" for key, value in (where or {}).items())])
    out.parent.mkdir(parents=True, exist_ok=True)
    replace_file(out, page_html(title, overview_html(layout, state), run_list(runs), embedded).encode())
    return Written(len(runs), len(embedded), state.verdict)
