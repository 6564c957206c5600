"""How far reviewers agree on why runs failed, with each other and with the rules."""

from collections.abc import Sequence
from itertools import combinations

from seamtap.analyze.statistics import cohens_kappa
from seamtap.analyze.summary import Summary
from seamtap.recordings.rows import Row

RULES = "(rules)"


def agreement(runs: Sequence[Summary]) -> list[Row]:
    """A row for each two reviewers, over the runs that both labelled."""
    labels = [run.reviews | ({RULES: run.row["rule_failure"]} if run.row["rule_failure"] else {}) for run in runs]
    rows = []
    for one, other in combinations([*sorted({name for run in runs for name in run.reviews}), RULES], 2):
        if both := [(given[one], given[other]) for given in labels if one in given and other in given]:
            agreed, kappa = sum(a == b for a, b in both), cohens_kappa([a for a, _ in both], [b for _, b in both])
            rows.append({"reviewer": one, "other": other, "runs": len(both), "agreed": agreed, "kappa": kappa})
    return rows


def disagreements(runs: Sequence[Summary]) -> list[Row]:
    """The runs still to be settled, by case, so that whoever settles them can stay blind."""
    return [
        {"case": run.case, "reviews": run.reviews}
        for run in sorted(runs, key=lambda run: run.case)
        if len(set(run.reviews.values())) > 1 and run.row["failure_from"] != "review"
    ]
