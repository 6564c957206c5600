"""The rows of `seamtap pairings`: harnesses by models. Each row names the section it belongs to."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple, Self

from seamtap.analyze import statistics as stats
from seamtap.analyze.overview import overview
from seamtap.analyze.selection import groups, outcomes
from seamtap.analyze.summary import Summary
from seamtap.recordings.errors import WrongUsage
from seamtap.recordings.rows import Row

SECTIONS = ("matrix", "spread", "ranks", "overlap", "frontier", "interaction")
_MATRIX_KEYS = (
    *("labels", "runs", "ungraded", "tasks", "missing_tasks", "resolved", "rate", "rate_interval", "median_calls"),
    *("tokens_per_resolved", "tokens_per_resolved_interval", "lower_bound", "failures"),
)
Cells = dict[tuple[str, str], dict[str, stats.TaskScore]]


class ReferencePoint(NamedTuple):
    """A figure from elsewhere, such as a leaderboard. It is shown beside the measured ones, and changes none."""

    name: str
    rate: float
    tokens_per_resolved: float | None

    @classmethod
    def parse(cls, name: str, text: str) -> Self:
        rate, _, tokens = text.partition("/")
        try:
            point = cls(
                name, float(rate.rstrip("%")) / (100 if rate.endswith("%") else 1), float(tokens) if tokens else None
            )
            if 0 <= point.rate <= 1 and 0 <= (point.tokens_per_resolved or 0) < 1e15:
                return point
        except ValueError:
            pass
        raise WrongUsage(f"a reference point is NAME=RATE[/TOKENS_PER_RESOLVED], such as paper=62%/1.5e6, not {text!r}")


def pairings(
    runs: Sequence[Summary],
    rows: str = "harness",
    columns: str = "model",
    points: Sequence[ReferencePoint] = (),
    seed: int = 0,
) -> list[Row]:
    if rows == columns:
        raise WrongUsage(f"the rows and the columns cannot both be {rows}")
    matrix = [{key: row[key] for key in _MATRIX_KEYS} for row in overview(runs, [rows, columns])]
    cells: Cells = {
        (labels[rows] or "", labels[columns] or ""): graded
        for labels, members in groups(runs, [rows, columns])
        if (graded := outcomes(members))
    }
    sections = {
        "matrix": matrix,
        "spread": _spread(matrix, rows, columns),
        "ranks": _ranks(matrix, rows, columns),
        "overlap": _overlap(cells, columns),
        "frontier": frontier(matrix, points),
        "interaction": [_interaction(cells, seed)] if runs else [],
    }
    return [{"section": name, **row} for name, found in sections.items() for row in found]


def _lines(matrix: list[Row], along: str, across: str, key: str) -> dict[str, dict[str, float]]:
    """For each value of `along`, the known values of `key` across it."""
    lines: dict[str, dict[str, float]] = {}
    for cell in matrix:
        if cell[key] is not None:
            lines.setdefault(cell["labels"][along] or "", {})[cell["labels"][across] or ""] = cell[key]
    return lines


def _spread(matrix: list[Row], rows: str, columns: str) -> list[Row]:
    costs = _lines([cell for cell in matrix if not cell["lower_bound"]], columns, rows, "tokens_per_resolved")
    found = []
    for column, rates in _lines(matrix, columns, rows, "rate").items():
        best, worst = max(rates, key=rates.__getitem__), min(rates, key=rates.__getitem__)
        spent = [each for each in costs.get(column, {}).values() if each]
        if len(rates) > 1:
            row: Row = {"labels": {columns: column}, "spread": rates[best] - rates[worst]}
            row |= {"best": best, "best_rate": rates[best], "worst": worst, "worst_rate": rates[worst]}
            found.append(row | {"cost_ratio": max(spent) / min(spent) if len(spent) > 1 else None})
    return found


def _ranks(matrix: list[Row], rows: str, columns: str) -> list[Row]:
    """The order of the columns under each row and of the rows under each column, and the pairs that swap."""
    found = []
    for along, across in ((rows, columns), (columns, rows)):
        lines = _lines(matrix, along, across, "rate")
        swaps: dict[str, set[tuple[str, str]]] = {name: set() for name in lines}
        for one, other in combinations(lines, 2):
            for name in (one, other):
                swaps[name].update(stats.reversals(lines[one], lines[other]))
        for name, rates in lines.items():
            ranks = {key: 1 + sum(other > rate + 1e-12 for other in rates.values()) for key, rate in rates.items()}
            if len(ranks) > 1:
                ordered = dict(sorted(ranks.items(), key=lambda item: item[1]))
                found.append(
                    {
                        "labels": {along: name},
                        "ranks": ordered,
                        "reversed": [" / ".join(pair) for pair in sorted(swaps[name])],
                    }
                )
    return found


def solved_tasks(lines: Sequence[dict[str, stats.TaskScore]]) -> tuple[set[str], list[set[str]], Counter[str]]:
    """The tasks that every line was graded on; those of them that any run of each line solved; and by how many."""
    shared = set.intersection(*map(set, lines))
    solved = [{task for task in shared if graded[task][0]} for graded in lines]
    return shared, solved, Counter(task for tasks in solved for task in tasks)


def _overlap(cells: Cells, columns: str) -> list[Row]:
    found = []
    for column in dict.fromkeys(column for _, column in cells):
        line = {row: graded for (row, other), graded in cells.items() if other == column}
        shared, solved, solvers = solved_tasks(list(line.values()))
        alone = {row: sorted(t for t in tasks if solvers[t] == 1) for row, tasks in zip(line, solved, strict=True)}
        if len(line) > 1:
            found.append(
                {
                    "labels": {columns: column},
                    "tasks": len(shared),
                    "left_out_tasks": len(set.union(*map(set, line.values())) - shared),
                    "union": len(solvers),
                    "core": sum(count == len(line) for count in solvers.values()),
                    "exclusive": {row: len(tasks) for row, tasks in alone.items()},
                    "exclusive_tasks": alone,
                }
            )
    return found


def frontier(matrix: list[Row], points: Sequence[ReferencePoint] = ()) -> list[Row]:
    """A cell is on the frontier if no other resolves as much for as few tokens, and is better at one of the two."""
    priced = [
        (cell["rate"], -cell["tokens_per_resolved"]) for cell in matrix if cell["tokens_per_resolved"] is not None
    ]
    found = []
    for cell in matrix:
        if cell["tokens_per_resolved"] is not None:
            own = (cell["rate"], -cell["tokens_per_resolved"])
            is_beaten = any(other != own and other[0] >= own[0] and other[1] >= own[1] for other in priced)
            kept = {key: cell[key] for key in ("labels", "rate", "tokens_per_resolved", "lower_bound")}
            found.append(kept | {"on_frontier": not is_beaten, "estimate": False})
    for name, rate, tokens in points:
        row: Row = {"labels": {"reference": name}, "rate": rate, "tokens_per_resolved": tokens, "lower_bound": False}
        found.append(row | {"on_frontier": None, "estimate": True})
    return sorted(found, key=lambda row: (row["tokens_per_resolved"] is None, row["tokens_per_resolved"] or 0))


def _interaction(cells: Cells, seed: int) -> Row:
    rows, columns = (list(dict.fromkeys(key[side] for key in cells)) for side in (0, 1))
    tasks = sorted(set.intersection(*map(set, cells.values()))) if cells else []
    result: Row = {"labels": {}, "tasks": len(tasks), "scale": "resolution rate", "statistic": None, "p_value": None}
    if len(rows) < 2 or len(columns) < 2 or len(cells) < len(rows) * len(columns):
        return result | {
            "reading": "Not tested: it needs at least two rows and two columns, and graded runs in every cell."
        }
    needed = max(stats.MIN_DIFFERING_TASKS, 2 * (len(rows) - 1) * (len(columns) - 1))
    if len(tasks) < needed:
        return result | {"reading": f"Too few runs to tell: it needs {needed} tasks that are graded in every cell."}
    rates = [[[stats.mean_rate([cells[row, column][task]]) for column in columns] for row in rows] for task in tasks]
    statistic, p_value = stats.interaction_test(rates, seed)
    reading = "The differences between rows depend on the column."
    if p_value >= stats.ALPHA:
        reading = "No interaction shown, so a change of ranks may be chance."
    return result | {"statistic": statistic, "p_value": p_value, "reading": reading}
