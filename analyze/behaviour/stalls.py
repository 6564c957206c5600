"""The stall rules. docs/metrics.md states each, with its measured precision and recall."""

from collections import deque
from dataclasses import dataclass, field, fields
from typing import Literal, Self

from msgspec import Struct

from seamtap.analyze.behaviour.actions import MESSAGE
from seamtap.analyze.behaviour.distinct_results import DistinctResults, fingerprint
from seamtap.analyze.behaviour.letting_go import GONE
from seamtap.analyze.behaviour.steps import Step
from seamtap.recordings.errors import WrongUsage

StallKind = Literal["repeat", "cycle", "error_streak", "no_progress"]
NUDGE = "You are repeating yourself without making progress. Do something different, or give your final answer now."


@dataclass(frozen=True)
class Thresholds:
    repeats: int = 3  # of the same action and result, or of a cycle of them
    window: int = 20  # steps within which repeats that are not adjacent count
    max_period: int = 8
    errors: int = 3  # rejected calls in a row
    no_progress: int = 10  # steps without a new result or edit
    blind_repeats: int = 5  # of the same action in a row, where results cannot be seen

    @classmethod
    def parse(cls, given: dict[str, str]) -> Self:
        names = [each.name for each in fields(cls)]
        for name, value in given.items():
            if name not in names:
                raise WrongUsage(f"there is no stall threshold {name!r}; there are: {', '.join(names)}")
            least = 2 if "repeats" in name else 1
            if not (value.isascii() and value.isdecimal() and len(value) < 4 and int(value) >= least):
                raise WrongUsage(f"the stall threshold {name} takes a whole number from {least} to 999, not {value!r}")
        return cls(**{name: int(value) for name, value in given.items()})


@dataclass(eq=False)
class Stall:
    kind: StallKind
    steps: list[Step]  # those that make it up
    wasted: list[Step]  # those of them that were not a first attempt
    stop_at: int | None  # the first call that a live rule could have refused; None if no call followed
    period: int | None = None
    recovered: bool = False  # the thread later did something new, other than to finish

    @property
    def first_call(self) -> int:
        return self.steps[0].call

    @property
    def last_call(self) -> int:
        return self.steps[-1].call

    @property
    def tokens(self) -> int:
        return sum(step.tokens for step in self.wasted)


class _Seen(Struct):
    step: Step
    action: int
    pair: int  # the action and its result


@dataclass
class StallDetector:
    """Follows one thread."""

    thresholds: Thresholds = field(default_factory=Thresholds)
    stalls: list[Stall] = field(default_factory=list)

    def __post_init__(self) -> None:
        rules = self.thresholds
        self._recent: deque[_Seen] = deque(maxlen=max(rules.max_period * rules.repeats, rules.blind_repeats))
        self._unchanged: deque[_Seen] = deque(maxlen=rules.window)  # since the workspace may last have changed
        self._rejected: list[Step] = []
        self._idle: list[Step] = []
        self._actions: set[int] = set()
        self._results: set[int] = set()
        self._lines: set[str] = set()
        self._outcomes = DistinctResults()
        self._has_waited = False
        self.ongoing: Stall | None = None
        self._unrecovered: list[Stall] = []

    def add(self, step: Step) -> Stall | None:
        """Take the next step, once its result has come or never will. Returns a stall that this step starts."""
        follows_wait, self._has_waited = self._has_waited, step.polling
        if step.polling:  # what is asked again after a wait may well have a new answer
            self._recent.clear()
            self._unchanged.clear()
            return None
        if step.kind == "finish" and step.result is None:
            return None
        action = fingerprint(
            f"{len(step.action.tool)} {step.action.tool}{step.action.text}".encode(errors="surrogatepass")
        )
        outcome = self._outcomes.number(step)
        seen = _Seen(step, action, hash((action, outcome)))
        is_new_action, is_progress = action not in self._actions, self._is_progress(step, action, outcome)
        self._actions.add(action)
        if follows_wait and not is_new_action and not is_progress and step.kind != "edit" and not step.rejected:
            step.polling = True  # the look that the wait was for
            return None
        self._recent.append(seen)
        if (
            is_new_action
            and not step.rejected
            and (step.is_edit or (step.kind == "command" and step.action.role != "note"))
        ):
            self._unchanged.clear()
        elif step.is_edit:  # an old edit made again changes what reads and tests give, but is itself a repeat
            edits = [earlier for earlier in self._unchanged if earlier.step.kind == "edit"]
            self._unchanged.clear()
            self._unchanged.extend(edits)
        self._unchanged.append(seen)
        if step.rejected:
            self._rejected.append(step)
        elif step.result is not None:
            self._rejected = []
        if is_progress:
            self._idle, self.ongoing = [], None
            if step.kind != "finish" and step.result is not None:
                for stall in self._unrecovered:
                    stall.recovered = True
                self._unrecovered = []
            return None
        self._idle.append(step)
        if self.ongoing is None:
            return self._start(seen)
        self._extend(step)
        return None

    def let_go(self, may_go_on: bool) -> set[Step]:
        """Returns the steps whose text it may still need."""
        kept = {*self._rejected, *self._idle, *(each.step for each in (*self._recent, *self._unchanged))}
        if may_go_on:
            kept.update(self._outcomes.firsts())
        else:
            self._lines = GONE
        return kept | {stall.steps[0] for stall in self.stalls}

    def _is_progress(self, step: Step, action: int, result: int) -> bool:
        is_new_action = action not in self._actions
        if step.rejected:
            return False
        if step.result is None:
            return is_new_action
        is_new_result = result not in self._results
        self._results.add(result)
        if step.kind == "read" and is_new_result:
            # Paging shows new lines. Reading what was already read, a little shifted, shows only a new heading.
            lines, known = step.result.split("\n"), len(self._lines)
            self._lines.update(lines)
            new = len(self._lines) - known
            return new > 2 or new > 0.2 * len(set(lines))
        # A new command that says nothing, or a new use of an unknown tool, may well have changed something.
        may_have_acted = step.kind == "command" and not step.failed and not (step.result and step.action.role)
        return is_new_result or (is_new_action and (step.is_edit or (may_have_acted and step.action.tool != MESSAGE)))

    def _start(self, seen: _Seen) -> Stall | None:
        step, rules = seen.step, self.thresholds
        if period := self._period():
            steps = [each.step for each in self._recent][-period * rules.repeats :]
            stall = Stall("repeat" if period == 1 else "cycle", steps, steps[period:], step.result_call, period)
        elif steps := self._repeats(seen):
            stall = Stall("repeat", steps, steps[1:], step.result_call)
        elif step.rejected and len({each.call for each in self._rejected}) >= rules.errors:
            stall = Stall("error_streak", self._rejected.copy(), self._rejected.copy(), step.result_call)
        elif len({each.call for each in self._idle}) >= rules.no_progress:
            stall = Stall("no_progress", self._idle.copy(), self._idle.copy(), step.result_call)
        else:
            return None
        if self.stalls and stall.first_call <= self.stalls[-1].last_call:
            return self._resume(stall)
        self.stalls.append(stall)
        self._unrecovered.append(stall)
        self.ongoing = stall
        return stall

    def _resume(self, found: Stall) -> Stall:
        """The last stall goes on after an interlude. It is one stall, so that no token counts twice."""
        stall = self.ongoing = self.stalls[-1]
        later = [step for step in found.steps if step.call > stall.last_call or step is found.steps[-1]]
        stall.steps += later
        stall.wasted += [step for step in later if step in found.wasted]
        stall.recovered = False
        self._unrecovered.append(stall)
        return stall

    def _extend(self, step: Step) -> None:
        stall = self.ongoing
        assert stall
        stall.steps.append(step)
        stall.wasted.append(step)
        # Other rules can fire before a cycle has come round often enough to be known for one.
        if stall.kind != "error_streak" and stall.period is None and (period := self._period()) > 1:
            cycle = [each.step for each in self._recent][-period * self.thresholds.repeats :]
            stall.kind, stall.period = "cycle", period
            stall.wasted += [each for each in cycle[period:] if each not in stall.wasted]
            stall.steps = sorted({*stall.steps, *cycle}, key=lambda each: each.call)

    def _period(self) -> int:
        """The length of the shortest block of steps that has just been repeated enough times, or 0."""
        recent, repeats = self._recent, self.thresholds.repeats
        if recent[-1].step.result is None:
            return 0
        for period in range(1, min(self.thresholds.max_period, len(recent) // repeats) + 1):
            if all(recent[-back].pair == recent[-back - period].pair for back in range(1, period * (repeats - 1) + 1)):
                return period
        return 0

    def _repeats(self, seen: _Seen) -> list[Step]:
        rules = self.thresholds
        if seen.step.result is not None:
            same = [each.step for each in self._unchanged if each.pair == seen.pair]
            return same if len(same) >= rules.repeats else []
        # Its result never came, but it had failed in the same way each time before.
        earlier = [each for each in self._unchanged if each.action == seen.action][-rules.repeats : -1]
        if len(earlier) == rules.repeats - 1 and all(e.step.failed and e.pair == earlier[0].pair for e in earlier):
            return [*(each.step for each in earlier), seen.step]
        last = list(self._recent)[-rules.blind_repeats :]
        is_blind = len(last) == rules.blind_repeats and all(each.pair == seen.pair for each in last)
        return [each.step for each in last] if is_blind else []
