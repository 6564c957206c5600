"""The confidence level that every interval and test shares."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist

ALPHA = 0.05
Z = NormalDist().inv_cdf(1 - ALPHA / 2)
DRAWS = 20_000  # of a test that cannot be exact

Interval = list[float]


@cache
def t_quantile(freedom: int) -> float:
    """Student's two-sided 95% point, by bisection on the finite series for a whole number of degrees of freedom."""

    def within(t: float) -> float:
        angle = math.atan(t / math.sqrt(freedom))
        term = total = math.cos(angle) if freedom % 2 else 1.0
        for power in range(2 + freedom % 2, freedom - 1, 2):
            term *= math.cos(angle) ** 2 * (power - 1) / power
            total += term
        if freedom % 2:
            return 2 / math.pi * (angle + (math.sin(angle) * total if freedom > 1 else 0))
        return math.sin(angle) * total

    if freedom > 1000:
        return Z + (Z**3 + Z) / (4 * freedom) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * freedom**2)
    low, high = Z, 13.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if within(middle) < 1 - ALPHA else (low, middle)
    return high


def holm(p_values: Sequence[float]) -> list[float]:
    adjusted, highest = [0.0] * len(p_values), 0.0
    for rank, place in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = adjusted[place] = max(highest, min(1.0, (len(p_values) - rank) * p_values[place]))
    return adjusted
