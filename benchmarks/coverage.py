"""How often the 95% intervals hold the true value, in a seeded simulation.

python -m benchmarks.coverage
"""

import random
from collections.abc import Callable

from seamtap.analyze import statistics as stats
from seamtap.analyze.text.tables import render
from seamtap.recordings.rows import Row

SIZES = (5, 20, 80)
# Each task's own chance of being resolved is drawn from a beta distribution with these parameters.
POPULATIONS = {"easy or hard, mean 50%": (0.3, 0.3), "mostly hard, mean 25%": (0.25, 0.75), "similar, mean 70%": (7, 3)}


def _resolved(chance: float, repetitions: int, dice: random.Random) -> int:
    return sum(dice.random() < chance for _ in range(repetitions))


def rate_is_covered(a: float, b: float, tasks: int, repetitions: int, dice: random.Random) -> bool:
    low, high = stats.rate_interval(
        [[(_resolved(dice.betavariate(a, b), repetitions, dice), repetitions)] for _ in range(tasks)]
    )
    return low <= a / (a + b) <= high


def difference_is_covered(a: float, b: float, tasks: int, repetitions: int, dice: random.Random) -> bool:
    """The other arm resolves 30% of what the baseline would not."""
    chances = [dice.betavariate(a, b) for _ in range(tasks)]
    gains = [_resolved(p + 0.3 * (1 - p), repetitions, dice) - _resolved(p, repetitions, dice) for p in chances]
    (low, high), _ = stats.paired_interval([gain / repetitions for gain in gains])
    return low <= 0.3 * b / (a + b) <= high


def coverage(is_covered: Callable[..., bool], draws: int, repetitions: tuple[int, ...] = (1, 3)) -> list[Row]:
    dice = random.Random(0)
    return [
        {"tasks are": name, "runs a task": runs}
        | {
            f"{tasks} tasks": round(100 * sum(is_covered(a, b, tasks, runs, dice) for _ in range(draws)) / draws, 1)
            for tasks in SIZES
        }
        for name, (a, b) in POPULATIONS.items()
        for runs in repetitions
    ]


if __name__ == "__main__":
    for title, check in (("rate_interval", rate_is_covered), ("compare's interval", difference_is_covered)):
        print(f"Coverage of {title}, in percent of 10,000 draws\n\n{render(coverage(check, 10_000), 'markdown')}")
