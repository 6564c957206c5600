"""Whether one factor's effect depends on another."""

from collections.abc import Sequence
from itertools import combinations

from seamtap.analyze.statistics.levels import DRAWS


def interaction_test(rates: Sequence[Sequence[Sequence[float]]], seed: int = 0) -> tuple[float, float]:
    """Whether the rows' effect depends on the column, from rates[task][row][column]. Returns the statistic and p.

    The statistic is Wald's for the tasks' differences in differences, with their covariance taken under the null
    so that it stays finite when all tasks agree. A wild bootstrap, flipping each task's sign, calibrates it.
    """
    import numpy as np

    table = np.array(rates, dtype=float)
    contrasts = (table[:, 1:, 1:] - table[:, :1, 1:] - table[:, 1:, :1] + table[:, :1, :1]).reshape(len(table), -1)
    directions, strengths, _ = np.linalg.svd(contrasts, full_matrices=False)
    basis = directions[:, strengths > 1e-9]
    observed = float(np.sum(basis.sum(axis=0) ** 2))
    random, as_large = np.random.RandomState(seed), 0  # numpy keeps this generator's stream fixed across releases
    for _ in range(DRAWS // 500):
        signs = 2.0 * random.randint(2, size=(500, len(table))) - 1
        as_large += int(np.sum(np.sum((signs @ basis) ** 2, axis=1) >= observed - 1e-9))
    return round(observed, 9), (1 + as_large) / (1 + DRAWS)


def reversals(one: dict[str, float], other: dict[str, float]) -> list[tuple[str, str]]:
    """The pairs that the two rank in opposite orders."""
    shared = sorted(one.keys() & other.keys())
    return [(a, b) for a, b in combinations(shared, 2) if (one[a] - one[b]) * (other[a] - other[b]) < -1e-12]
