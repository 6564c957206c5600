"""How far two raters agree."""

from collections.abc import Sequence
from statistics import fmean


def cohens_kappa(one: Sequence[str], other: Sequence[str]) -> float | None:
    """None when both gave a single label throughout, so that chance agreement is certain."""
    agreed = fmean(a == b for a, b in zip(one, other, strict=True))
    chance = sum(one.count(label) * other.count(label) for label in set(one)) / len(one) ** 2
    return None if chance == 1 else (agreed - chance) / (1 - chance)
