"""Estimates, intervals and tests. The task is the unit, because runs of one task are not independent."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from itertools import combinations
from statistics import NormalDist, fmean, variance

Interval = list[float]
TaskScore = tuple[int, int]  # of one task: its resolved runs, and all its graded runs

ALPHA = 0.05
Z = NormalDist().inv_cdf(1 - ALPHA / 2)
DETECTABLE = Z + NormalDist().inv_cdf(0.8)  # 2.80 standard errors, for 80% power
MIN_DIFFERING_TASKS = 6  # with fewer, no sign test can reach p < 0.05
DRAWS = 20_000
_MAX_EXACT_WORK = 2 * 10**8


def wilson(rate: float, size: float) -> Interval:
    centre = (rate + Z * Z / (2 * size)) / (1 + Z * Z / size)
    half = Z * math.sqrt(rate * (1 - rate) / size + Z * Z / (4 * size * size)) / (1 + Z * Z / size)
    return [0.0 if rate == 0 else centre - half, 1.0 if rate == 1 else centre + half]


def mean_rate(tasks: Sequence[TaskScore]) -> float:
    return fmean(resolved / runs for resolved, runs in tasks)


def rate_interval(clusters: Sequence[Sequence[TaskScore]]) -> Interval:
    """Wilson's interval at the effective sample size. A cluster is usually one task, and may be a repository."""
    tasks = [task for cluster in clusters for task in cluster]
    rate, runs, count = mean_rate(tasks), sum(runs for _, runs in tasks), len(clusters)
    if len(tasks) == 1:
        return wilson(rate, runs)
    residuals = [math.fsum(resolved / runs - rate for resolved, runs in cluster) for cluster in clusters]
    squared_error = math.fsum(each * each for each in residuals) * count / max(1, count - 1) / len(tasks) ** 2
    effective = rate * (1 - rate) / squared_error if squared_error > 1e-18 else count
    return wilson(rate, min(max(effective, count), runs))


def pass_at_k(tasks: Sequence[TaskScore], k: int) -> float:
    """The chance that at least one of k runs of a task resolves it."""
    return fmean(1 - math.comb(runs - resolved, k) / math.comb(runs, k) for resolved, runs in tasks)


def pass_hat_k(tasks: Sequence[TaskScore], k: int) -> float:
    """The chance that all of k runs do."""
    return fmean(math.comb(resolved, k) / math.comb(runs, k) for resolved, runs in tasks)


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


def ratio_interval(tops: Sequence[float], bottoms: Sequence[float]) -> list[float | None] | None:
    """Fieller's interval for sum(tops) / sum(bottoms). It has no upper end if the bottom may be zero."""
    count = len(tops)
    if count < 2 or not any(bottoms):
        return None
    top, bottom, scale = fmean(tops), fmean(bottoms), t_quantile(count - 1) ** 2 / count / (count - 1)
    a = bottom**2 - scale * math.fsum((y - bottom) ** 2 for y in bottoms)
    b = top * bottom - scale * math.fsum((x - top) * (y - bottom) for x, y in zip(tops, bottoms, strict=True))
    c = top**2 - scale * math.fsum((x - top) ** 2 for x in tops)
    root = math.sqrt(max(0.0, b * b - a * c))
    low = c / (b + root) if c > 0 and b + root > 0 else 0.0
    return [low, (b + root) / a if a > 0 else None]


def paired_interval(differences: Sequence[float]) -> tuple[Interval, float]:
    """The interval of a mean difference between -1 and 1, and its standard error.

    One task that was gained and one that was lost are added, so that a few tasks that agree cannot give an interval
    of no width. With one run a task, this is the interval of Bonett and Price.
    """
    padded = [*differences, 1.0, -1.0]
    centre, observed = fmean(padded), fmean(differences)
    error = math.sqrt((fmean(each * each for each in padded) - centre**2) / len(padded))
    return [max(-1.0, min(observed, centre - Z * error)), min(1.0, max(observed, centre + Z * error))], error


def smallest_detectable(differences: Sequence[float]) -> float:
    error = math.sqrt(variance(differences) / len(differences)) or paired_interval(differences)[1]
    return DETECTABLE * error


def sign_flip_p(differences: Sequence[Fraction], seed: int = 0) -> float:
    """Two-sided, and exact unless that is too much work. With one run a task, it is McNemar's exact test."""
    import numpy as np

    unit = math.lcm(*(each.denominator for each in differences))
    weights = [abs(int(each * unit)) for each in differences if each]
    total, observed = sum(weights), abs(sum(differences, Fraction())) * unit
    if total * len(weights) > _MAX_EXACT_WORK:
        sizes, random = (
            np.array([abs(each.numerator) / each.denominator for each in differences if each]),
            np.random.RandomState(seed),
        )
        sums = [abs(sizes @ (2 * random.randint(2, size=len(sizes)) - 1)) for _ in range(DRAWS)]
        return (1 + int(np.sum(np.array(sums) >= float(abs(sum(differences))) - 1e-9))) / (1 + DRAWS)
    chances = np.zeros(total + 1)  # of each sum of the weights that come out positive
    chances[0] = 1
    for weight in weights:
        chances[weight:] += chances[:-weight].copy()
        chances /= 2
    return min(1.0, math.fsum(chances[np.abs(2 * np.arange(total + 1) - total) >= int(observed)]))


def fisher_p(one: TaskScore, other: TaskScore) -> float:
    """Fisher's exact test, two-sided."""
    resolved = one[0] + other[0]
    ways = [math.comb(one[1], n) * math.comb(other[1], resolved - n) for n in range(min(one[1], resolved) + 1)]
    return sum(each for each in ways if each <= ways[one[0]]) / sum(ways)


def unpaired_interval(one: TaskScore, baseline: TaskScore) -> Interval:
    """Newcombe's interval for the difference of two rates."""
    p, q = one[0] / one[1], baseline[0] / baseline[1]
    (p_low, p_high), (q_low, q_high) = wilson(p, one[1]), wilson(q, baseline[1])
    return [p - q - math.hypot(p - p_low, q_high - q), p - q + math.hypot(p_high - p, q - q_low)]


def holm(p_values: Sequence[float]) -> list[float]:
    adjusted, highest = [0.0] * len(p_values), 0.0
    for rank, place in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = adjusted[place] = max(highest, min(1.0, (len(p_values) - rank) * p_values[place]))
    return adjusted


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


def cohens_kappa(one: Sequence[str], other: Sequence[str]) -> float | None:
    """None when both gave a single label throughout, so that chance agreement is certain."""
    agreed = fmean(a == b for a, b in zip(one, other, strict=True))
    chance = sum(one.count(label) * other.count(label) for label in set(one)) / len(one) ** 2
    return None if chance == 1 else (agreed - chance) / (1 - chance)


def reversals(one: dict[str, float], other: dict[str, float]) -> list[tuple[str, str]]:
    """The pairs that the two rank in opposite orders."""
    shared = sorted(one.keys() & other.keys())
    return [(a, b) for a, b in combinations(shared, 2) if (one[a] - one[b]) * (other[a] - other[b]) < -1e-12]
