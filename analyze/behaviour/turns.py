"""A conversation, and one call in it."""

from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from seamtap.analyze.behaviour.actions import MESSAGE, actions_in
from seamtap.analyze.behaviour.conversation import Message, Prompt
from seamtap.analyze.behaviour.shell import Effect
from seamtap.analyze.behaviour.stalls import StallDetector
from seamtap.analyze.behaviour.steps import Step
from seamtap.recordings.jsonvalues import Json
from seamtap.recordings.reader import Call
from seamtap.recordings.records import Choice

Role = Literal["main", "subagent", "side", "compaction", "retry"]


@dataclass(eq=False)
class Thread:
    number: int
    agent: tuple[str | None, ...]
    detector: StallDetector
    role: Role = "main"
    steps: list[Step] = field(default_factory=list)
    turns: list["Turn"] = field(default_factory=list)
    first_prompt: list[Message] = field(default_factory=list)
    has_tools: bool = False
    resends_history: bool = False
    compactions: int = 0
    editors: dict[str, tuple[str, ...]] = field(default_factory=dict)  # its scripts that edit files, by name
    tools: list[str] = field(default_factory=list)  # these two are as its first request gave them
    settings: Json = field(default_factory=dict)

    def effect_here(self, effect: Effect) -> Effect:
        """What an action does, given the scripts that were written before it."""
        for path in effect.created:
            self.editors[path.rpartition("/")[2]] = effect.rewrites
        if not effect.scripts:
            return effect
        edited = [self.editors.get(path.rpartition("/")[2], ()) for path in effect.scripts]
        if effect.runs_tests or not any(edited):
            return effect
        files = (*(effect.files if effect.kind == "edit" else ()), *(path for each in edited for path in each))
        return effect._replace(kind="edit", files=tuple(dict.fromkeys(files)), runs_code=not all(edited))


class Turn(Struct, eq=False):
    """One call, in its conversation."""

    call: Call
    thread: Thread
    prompt: Prompt | None  # let go once the conversation has moved on
    role: Role | None = None  # where it differs from the thread's
    choices: list[Choice] = []
    is_settled: bool = False
    is_compacted: bool = False  # its history is a shortened form of the one before

    @property
    def was_passed(self) -> bool:
        """Whether its conversation has gone on from another reply to the same prompt."""
        last = self.thread.turns[-1].prompt
        return last is not self.prompt and not (last and self.prompt and last.messages == self.prompt.messages)

    @property
    def is_plain_text(self) -> bool:
        return bool(self.choices) and actions_in(self.choices[0], self.thread.has_tools)[0].tool == MESSAGE
