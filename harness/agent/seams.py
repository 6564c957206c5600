"""The six seams. Each can be switched off, and then only records its triggers."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from seamtap.analyze.behaviour.actions import actions_in
from seamtap.analyze.behaviour.stalls import NUDGE, StallDetector, Thresholds
from seamtap.analyze.behaviour.steps import Step
from seamtap.harness.agent.loop import Agent, Seam, Stop, Use
from seamtap.recordings.jsonvalues import as_object, as_text
from seamtap.recordings.records import Choice

TextCheck = Callable[[str], str | None]  # says what is wrong with a text, if anything

_GIST = "[gist] "
_GIST_CHARACTERS = 480


class ErrorFeedback(Seam):
    """A tool failure goes back to the model. Off: it ends the run."""

    id = "s1"

    def after_tool(self, agent: Agent, use: Use) -> None:
        if use.failed and not self.fires(agent, tool=use.call.name):
            raise Stop("tool_failed")


@dataclass
class ContextBudget(Seam):
    """Old tool results are replaced by gists until the prompt fits. Off: the agent refuses to send it."""

    id = "s2"
    window: int

    def before_call(self, agent: Agent) -> None:
        size = prompt_size(agent)
        if size > self.window and self.fires(agent, size=size):
            for message in agent.messages:
                if message["role"] == "tool" and size > self.window:
                    message["content"] = gist(message["content"])
                    size = prompt_size(agent)
        if size > self.window:
            raise Stop("over_budget")


def prompt_size(agent: Agent) -> int:
    """The agent's own estimate, at four characters a token, so that the window is the same for every model."""
    return len(json.dumps([agent.messages, [tool.schema() for tool in agent.tools]], ensure_ascii=False)) // 4


def gist(text: str) -> str:
    """The first sentence of each paragraph."""
    if len(text) <= _GIST_CHARACTERS + len(_GIST):
        return text
    openings = (re.split(r"(?<=[.!?])\s", paragraph.strip(), maxsplit=1)[0] for paragraph in text.split("\n\n"))
    return _GIST + " ".join(openings)[:_GIST_CHARACTERS]


@dataclass
class VerifyLoop(Seam):
    """The final answer is checked, and a revision is requested. Off: any final answer is accepted."""

    id = "s3"
    check: TextCheck

    def object_to(self, agent: Agent, answer: str) -> str | None:
        problem = self.check(answer)
        return f"That cannot be accepted: {problem}" if problem and self.fires(agent, problem=problem) else None


@dataclass
class PublishGate(Seam):
    """The one call with an outside effect is denied when its content fails the check."""

    id = "s4"
    tool: str
    argument: str
    check: TextCheck

    def deny(self, agent: Agent, use: Use) -> str | None:
        problem = use.call.name == self.tool and self.check(as_text(as_object(use.arguments).get(self.argument)))
        return problem if problem and self.fires(agent, problem=problem) else None


def _step(turn: int, reply: Choice, result: str) -> Step:
    (action,) = actions_in(reply, has_tools=True)
    step = Step(1, turn, action, action.effect.kind)
    step.conclude(result)
    return step


@dataclass
class StopCondition(Seam):
    """The run stops when the same search repeats."""

    id = "s5"
    detector: StallDetector = field(default_factory=lambda: StallDetector(Thresholds(repeats=2, max_period=1)))

    def after_tool(self, agent: Agent, use: Use) -> None:
        step = _step(agent.turn, Choice(tool_calls=[use.call]), use.result)
        if step.kind == "search" or step.is_edit:  # after an edit, the same search is a new question
            stall = self.detector.add(step)
            if stall and stall.kind == "repeat" and step.kind == "search" and self.fires(agent):
                raise Stop("repeated_search")


@dataclass
class NoProgress(Seam):
    """A run that neither advances nor finishes is nudged, and stopped if that does not help."""

    id = "s6"
    detector: StallDetector = field(default_factory=lambda: StallDetector(Thresholds(no_progress=2)))
    was_nudged: bool = False

    def after_tool(self, agent: Agent, use: Use) -> None:
        self._see(_step(agent.turn, Choice(tool_calls=[use.call]), use.result))

    def _see(self, step: Step) -> None:
        self.detector.add(step)
        self.was_nudged &= self.detector.ongoing is not None

    def before_call(self, agent: Agent) -> None:
        if [message["role"] for message in agent.messages[-2:]] == ["assistant", "user"]:  # an answer was sent back
            answer, objection = (message["content"] for message in agent.messages[-2:])
            self._see(_step(agent.turn - 1, Choice(answer), objection))
        if self.detector.ongoing and self.fires(agent):
            if self.was_nudged:
                raise Stop("no_progress")
            self.was_nudged = True
            agent.messages.append({"role": "user", "content": NUDGE})
