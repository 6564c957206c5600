"""Polling that never ends."""

import re
from dataclasses import dataclass, field

from seamtap.analyze.behaviour.counters import NUMBER
from seamtap.analyze.behaviour.distinct_results import fingerprint_of
from seamtap.analyze.behaviour.results import edges, is_still_running
from seamtap.analyze.behaviour.steps import Step

_PROGRESS = re.compile(r"(?<![\d.])[\d.]{1,12} ?(?:%|(?:/|of) ?\d{1,12})")
_QUEUED = re.compile(r"\b(?:PENDING|PD|QUEUED|RUNNING)\b")  # as a scheduler's table has it


@dataclass
class Waiting:
    """The polls of one thread since the last that brought news."""

    polls: list[Step] = field(default_factory=list)
    _answers: set[int] = field(default_factory=set)

    def is_news(self, step: Step) -> bool:
        """Takes a poll. A rising percentage is news, but the age of a job that is still pending is not."""
        text = edges(step.stable_result or "")
        if is_still_running(text[-400:]) or _QUEUED.search(text[-400:]):
            text = " ".join([*NUMBER.sub("#", text).split(), *_PROGRESS.findall(text)])
        answer = fingerprint_of(text)
        is_news = answer not in self._answers and step.result is not None
        self._answers.add(answer)
        self.polls = [] if is_news else self.polls
        self.polls.append(step)
        return is_news
