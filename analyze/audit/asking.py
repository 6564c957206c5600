"""Figures that are asked for in words, by `--claim` or by a marker in a document."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from seamtap.analyze.audit.claims import OPTIONS, CountedRuns, latest, rests_on, rows_of
from seamtap.analyze.audit.findings import Finding, finding
from seamtap.analyze.selection import equals, select
from seamtap.analyze.summary import Summary
from seamtap.analyze.text import printed
from seamtap.analyze.text.tables import shown
from seamtap.recordings.errors import WrongUsage
from seamtap.recordings.rows import Row

_NUMERIC = {"seed": int, "margin": float, "keep": float}
# Labels by which a metric makes its rows. Choosing runs by one would take away the baseline.
_CHOOSES_ROWS = {"ablate": {"cell"}, "compare": {"level"}, "pairings": {"section", "harness", "model"}}


class Answer(NamedTuple):
    rows: list[Row]
    runs: list[Summary]


def split_name(name: str) -> tuple[str, str]:
    """`rate` is of analyze; `compare.p_value` and `pass_at_k.2` have a metric or a part too."""
    metric, dot, key = name.partition(".")
    return (metric, key) if dot and metric in OPTIONS else ("analyze", name)


def ask(metric: str, words: Mapping[str, str], evidence: CountedRuns) -> Answer:
    """Each word is one of the metric's options, or else a label or column to choose by."""
    if metric not in OPTIONS:
        raise WrongUsage(f"there is no metric {metric!r}; there are: {', '.join(OPTIONS)}")
    options: dict[str, Any] = {"by": []} if "by" in OPTIONS[metric] else {}
    of_runs, of_rows = {}, {}
    for key, value in words.items():
        if key in OPTIONS[metric]:
            try:
                options[key] = _NUMERIC[key](value) if key in _NUMERIC else value.split(",") if key == "by" else value
            except ValueError:
                raise WrongUsage(f"{key} takes a number, not {value!r}") from None
        elif metric == "scorecard" or key in _CHOOSES_ROWS.get(metric, ()):
            of_rows[key] = value
        else:
            of_runs[key.removeprefix("where.")] = value
    runs = select(evidence.runs, of_runs)
    rows = rows_of(metric, latest(metric), options, evidence._replace(runs=runs)) if runs else []
    chosen = [row for row in rows if all(equals(_cell(row, key), value) for key, value in of_rows.items())]
    return Answer(chosen, runs)


def _cell(row: Row, key: str) -> Any:
    return row.get("labels", {}).get(key, row.get(key))


def narrowed(row: Row, key: str) -> tuple[Row, str]:
    """A row that has `key` itself, where that names a part such as rate_interval.0."""
    whole, dot, part = key.partition(".")
    if whole not in row:
        known = ", ".join(name for name in row if name != "labels")
        raise WrongUsage(f"there is no figure {whole!r}; there are: {known}")
    value = row[whole]
    if not dot:
        return row, key
    if isinstance(value, list) and part in ("0", "1") and len(value) == 2:
        return row | {whole: value[int(part)]}, whole
    if isinstance(value, dict):  # counts leave out what never happened
        return row | {whole: value.get(part, 0 if whole in ("failures", "ended", "kinds") else None)}, whole
    return row | {whole: None}, whole


def only_row(answer: Answer, name: str) -> Row:
    if len(answer.rows) != 1:
        raise WrongUsage(f"{name} must name one figure, but {len(answer.rows):,} rows match; choose by their labels")
    return answer.rows[0]


def disagreement(
    text: str, row: Row, key: str, name: str, file: str | None = None, line: int | None = None
) -> Finding | None:
    row, key = narrowed(row, key)
    value = row[key]
    if printed.agrees(text, row, key):
        return None
    if not printed.is_readable(text, value):
        raise WrongUsage(f"{name}: {text!r} is not a number such as 74.2%, 0.742, 1,234 or 1.2M")
    exact = f" ({value:.6g})" if isinstance(value, float) else ""
    said = f"{name} is claimed as {text.strip()}, recomputed as {shown(row, key)}{exact}"
    if printed.agrees(f"{text}%", row, key):
        said += "; if that is a percentage, write the %"
    why = _why_it_may_hold(printed.number_in(text), row, key)
    kind = "evidence_incomplete" if why else "number_differs"
    return finding(kind, f"{said}{why}", file, line, claimed=text.strip(), recomputed=value)  # type: ignore[arg-type]


def _why_it_may_hold(number: printed.Printed | None, row: Row, key: str) -> str:
    """Where evidence is absent, a larger figure is unsupported and not refuted."""
    value = row[key]
    if value is None:
        return ": the recordings do not say"
    if number is None or type(value) not in (int, float):
        return ""
    if number.value > value and shown(row, key).startswith(">="):
        return ": some calls or their counts are absent, so that is a lower bound"
    if row.get("ungraded") and key in ("rate", "resolved") and "runs" in row:
        least, most = (
            count / (row["runs"] if key == "rate" else 1)
            for count in (row["resolved"], row["resolved"] + row["ungraded"])
        )
        if least <= number.value + number.half_step and number.value - number.half_step <= most:
            return f": {row['ungraded']:,} of the runs have no grade"
    return ""


def check_claim(name: str, text: str, where: Mapping[str, str], evidence: CountedRuns) -> tuple[Row, Finding | None]:
    """What was tested, and the finding if it does not hold."""
    metric, key = split_name(name)
    answer = ask(metric, where, evidence)
    title = " ".join([name, *(f"{label}={value}" for label, value in where.items())])
    if not answer.rows:
        absent = finding("evidence_incomplete", f"{title} is claimed as {text}, but no run matches {json.dumps(where)}")
        return {"figure": title, "claimed": text, "holds": False, "evidence": []}, absent
    found = disagreement(text, only_row(answer, title), key, title)
    return {"figure": title, "claimed": text, "holds": not found, "evidence": rests_on(key, answer.runs)}, found
