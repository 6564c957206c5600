"""Figures in a Markdown document, between <!-- seamtap ... --> and <!-- /seamtap -->. No file is opened here."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from seamtap.analyze.audit import asking
from seamtap.analyze.audit.claims import CountedRuns, rests_on
from seamtap.analyze.audit.findings import Finding, finding
from seamtap.analyze.text import printed
from seamtap.analyze.text.tables import markdown_text, render, shown
from seamtap.recordings.errors import SeamtapError, TooLarge, WrongUsage
from seamtap.recordings.rows import Row

MAX_MARKERS = 2000
_CODE_OR_MARKER = re.compile(
    r"^ {0,3}(?P<fence>`{3,}|~{3,})[^`\n]*\n(?s:.*?)(?:^ {0,3}(?P=fence)|\Z)"
    r"|`[^`\n]*`"
    r"|<!--\s*(?P<close>/)?\s*(?i:seamtap)\b:?(?P<words>[^<>]{0,2000}?)-->",
    re.M,
)
_NAMING = ("run", "level")  # keys that name a row, as its labels do
_USUAL_COLUMNS = {
    "analyze": "runs,resolved,rate,rate_interval,tokens,tokens_per_resolved",
    "compare": "tasks,gained,lost,difference,interval,p_holm",
    "ablate": "runs,rate,mean_tokens,triggers,verdict",
    "scorecard": "cleared,runs,resolved,rate",
    "residual": "tasks,pairs,gap,interval",
}


class Marker(NamedTuple):
    line: int
    start: int  # of the text between its two comments
    end: int
    name: str  # a figure's, or for a table a metric's
    is_table: bool
    words: dict[str, str]

    @property
    def title(self) -> str:
        """With all that it chooses by, which a reader of the rendered page cannot see."""
        return " ".join([self.name, *(f"{key}={value}" for key, value in self.words.items() if key != "columns")])


@dataclass
class Reviewed:
    text: str  # with each figure that did not hold written anew
    findings: list[Finding] = field(default_factory=list)
    checked: list[Row] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


def markers(text: str, file: str) -> Iterator[Marker]:
    opened: tuple[int, re.Match[str]] | None = None
    line, position, count = 1, 0, 0
    for found in _CODE_OR_MARKER.finditer(text):
        if found["words"] is None:
            continue
        line, position = line + text.count("\n", position, found.start()), found.start()
        if bool(found["close"]) != bool(opened):
            raise SeamtapError(_unpaired(file, opened[0] if opened else line))
        if (count := count + 1) > 2 * MAX_MARKERS:
            raise TooLarge(f"{file} marks over {MAX_MARKERS:,} figures")
        if opened:
            yield _marker(file, opened[0], opened[1], found.start())
        opened = None if opened else (line, found)
    if opened:
        raise SeamtapError(_unpaired(file, opened[0]))


def _unpaired(file: str, line: int) -> str:
    return f"{file}, line {line}: each <!-- seamtap ... --> needs one <!-- /seamtap --> after it"


def _marker(file: str, line: int, opening: re.Match[str], end: int) -> Marker:
    try:
        words = shlex.split(" ".join(opening["words"].split()))
    except ValueError:
        words = []
    bare = [word for word in words if "=" not in word]
    is_table = bare[:1] == ["table"]
    if len(bare) not in ((1, 2) if is_table else (1,)):
        raise SeamtapError(f"{file}, line {line}: a marker is `FIGURE KEY=VALUE...` or `table METRIC KEY=VALUE...`")
    pairs = {key: value for key, _, value in (word.partition("=") for word in words if "=" in word)}
    return Marker(line, opening.end(), end, [*bare, "analyze"][1] if is_table else bare[0], is_table, pairs)


def review(text: str, file: str, evidence: CountedRuns, set_name: str, own: list[str]) -> Reviewed:
    """`own` are an experimenter's columns that cannot be computed here."""
    result, pieces, position = Reviewed(text), [], 0
    for marker in markers(text, file):
        words, written = dict(marker.words), text[marker.start : marker.end]
        if (other := words.pop("set", set_name)) != set_name:
            result.unchecked.append(f"{file}, line {marker.line}: it is about the set {other}")
            continue
        try:
            check = _table if marker.is_table else _inline
            fresh = check(written, marker._replace(words=words), file, evidence, own, result)
        except WrongUsage as error:
            raise SeamtapError(f"{file}, line {marker.line}: {error}") from None
        pieces += [
            text[position : marker.start],
            fresh.replace("\n", "\r\n") if fresh != written and "\r\n" in text else fresh,
        ]
        position = marker.end
    result.text = "".join([*pieces, text[position:]])
    return result


def _differs(text: str, row: Row, key: str, name: str, file: str, line: int) -> Finding | None:
    asking.narrowed(row, key)  # a figure that does not exist is the marker's mistake
    try:
        return asking.disagreement(text, row, key, name, file, line)
    except WrongUsage as error:
        return finding("number_differs", str(error), file, line, claimed=text)


def _inline(written: str, marker: Marker, file: str, evidence: CountedRuns, own: list[str], result: Reviewed) -> str:
    metric, key = asking.split_name(marker.name)
    answer = asking.ask(metric, marker.words, evidence)
    row = asking.only_row(answer, marker.name)
    if key in own and key not in row:
        result.unchecked.append(f"{file}, line {marker.line}: {key} is the experimenter's own column")
        return written
    found = _differs(written, row, key, marker.title, file, marker.line)
    result.findings += [found] if found else []
    checked = {"figure": f"{file}, line {marker.line}: {marker.title}", "claimed": written.strip(), "holds": not found}
    result.checked.append(checked | {"evidence": rests_on(key, answer.runs)})
    return markdown_text(printed.like(written, *asking.narrowed(row, key))) if found else written


def _cells(line: str) -> list[str]:
    inner = re.sub(r"^\||(?<!\\)\|$", "", line.strip())
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", inner)]


def _heading(text: str) -> str:
    return re.sub(r"[\W_]+", " ", printed.plain(text).lower()).strip()


def _table(written: str, marker: Marker, file: str, evidence: CountedRuns, own: list[str], result: Reviewed) -> str:
    words = dict(marker.words)
    columns = [each for each in words.pop("columns", _USUAL_COLUMNS.get(marker.name, "")).split(",") if each]
    answer = asking.ask(marker.name, words, evidence)
    if not answer.rows or not columns:
        raise WrongUsage("no row matches this table" if columns else f"a table of {marker.name} needs columns=A,B")
    labels = list(dict.fromkeys(label for row in answer.rows for label in row.get("labels", {})))
    naming = [key for key in _NAMING if key in answer.rows[0]]
    labels = [] if "run" in naming else labels
    skipped = [key for key in columns if key in own and key not in answer.rows[0]]
    result.unchecked += [f"{file}, line {marker.line}: {key} is the experimenter's own column" for key in skipped]
    rows = {
        tuple(
            markdown_text(shown({"": value}, "")) for value in [*map(row["labels"].get, labels), *map(row.get, naming)]
        ): row
        for row in answer.rows
    }
    heads = [*labels, *naming, *columns]
    found = list(_table_findings(written, marker, file, heads, rows, skipped))
    result.findings += found
    classes = sorted({each for key in columns if key not in skipped for each in rests_on(key, answer.runs)})
    checked = {"figure": f"{file}, line {marker.line}: a table of {marker.title}", "claimed": None, "holds": not found}
    result.checked.append(checked | {"evidence": classes})
    if not found:
        return written
    cells = [
        {label: row["labels"].get(label) for label in labels}
        | {key: row[key] for key in naming}
        | {key: None if key in skipped else shown(*asking.narrowed(row, key)) for key in columns}
        for row in answer.rows
    ]
    return f"\n\n{render(cells, 'markdown')}\n"


def _table_findings(
    written: str, marker: Marker, file: str, heads: list[str], rows: dict[tuple[str, ...], Row], skipped: list[str]
) -> Iterator[Finding]:
    lines = [(marker.line + n, _cells(line)) for n, line in enumerate(written.split("\n")) if line.strip()]
    if len(lines) < 2 or list(map(_heading, lines[0][1])) != list(map(_heading, heads)):
        yield finding("number_differs", f"this table must have the columns {', '.join(heads)}", file, marker.line)
        return
    left = {tuple(map(printed.plain, name)): row for name, row in rows.items()}
    width = len(next(iter(rows)))
    has_rule = all(re.fullmatch(r":?-+:?", cell) for cell in lines[1][1])
    for line, cells in lines[1 + has_rule :]:
        name = tuple(map(printed.plain, cells[:width]))
        if len(cells) != len(heads) or (row := left.pop(name, None)) is None:
            yield finding("number_differs", "the recordings give no such row, or it is here twice", file, line)
            continue
        for key, text in zip(heads[width:], cells[width:], strict=True):
            if key not in skipped and (found := _differs(text, row, key, " ".join([*name, key]), file, line)):
                yield found
    for name in left:
        yield finding("number_differs", f"this table leaves out the row {' '.join(name)}", file, marker.line)
