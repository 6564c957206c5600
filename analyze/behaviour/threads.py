"""Sorting a run's calls into conversations, and pairing each action with its result.

Actions are read from responses, because agents rewrite the history they resend. Results are read from requests.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from seamtap.analyze.behaviour import agents
from seamtap.analyze.behaviour.actions import MESSAGE, Action, actions_in
from seamtap.analyze.behaviour.conversation import History, Message, Prompt, ToolResult, newest
from seamtap.analyze.behaviour.letting_go import GONE
from seamtap.analyze.behaviour.stalls import Stall, StallDetector, Thresholds
from seamtap.analyze.behaviour.steps import Step
from seamtap.recordings.jsonvalues import Json
from seamtap.recordings.reader import Call
from seamtap.recordings.records import Choice

Role = Literal["main", "subagent", "side", "compaction", "retry"]

_OPEN_TURNS = 64  # conversations that can be interleaved and still be told apart
_SNIPPET = 60
_RECENT_CALLS = 500  # a conversation that has been silent for longer is unlikely to go on
CUT_SHORT = ("length", "max_tokens", "max_output_tokens", "repetition", "model_context_window_exceeded")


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
    tools: list[str] = field(default_factory=list)  # these two are as its first request gave them
    settings: Json = field(default_factory=dict)


@dataclass(eq=False)
class Turn:
    """One call, in its conversation."""

    call: Call
    thread: Thread
    prompt: Prompt | None  # let go once the conversation has moved on
    role: Role | None = None  # where it differs from the thread's
    choices: list[Choice] = field(default_factory=list)
    is_settled: bool = False

    @property
    def is_plain_text(self) -> bool:
        return bool(self.choices) and actions_in(self.choices[0], self.thread.has_tools)[0].tool == MESSAGE


def _opening(messages: list[Message]) -> list[Message]:
    for place, message in enumerate(messages):
        if message.role == "user":
            return messages[: place + 1]
    return messages


def _is_same_agent(one: Prompt, other: Prompt) -> bool:
    return one.messages[:1] == other.messages[:1] or (bool(one.tools) and one.tools == other.tools)


def _text(messages: list[Message]) -> str:
    return "\n".join(message.text for message in messages if message.role != "system" and message.text)


class Threader:
    def __init__(self, thresholds: Thresholds | None = None) -> None:
        self.threads: list[Thread] = []
        self.turns: dict[int, Turn] = {}
        self._thresholds = thresholds or Thresholds()
        self._history = History()
        self._open: deque[Turn] = deque(maxlen=_OPEN_TURNS)  # newest first
        self._started: list[Stall] = []

    def request(self, call: Call) -> list[Stall]:
        """Take a model call's request. Returns the stalls that the results in it reveal."""
        prompt, self._started = self._history.prompt(call), []
        agent = tuple(map(call.request.headers.get, agents.AGENT_HEADERS))
        earlier = [turn for turn in self._open if turn.thread.agent == agent and turn.prompt]
        role: Role | None = None
        if repeated := next((turn for turn in earlier if self._is_repeat(turn, call, prompt)), None):
            thread, role = repeated.thread, "retry"
        else:
            thread = (
                self._answered(earlier, prompt, call)
                or self._continued([turn for turn in earlier if turn is turn.thread.turns[-1]], prompt, call)
                or self._new_thread(agent, prompt, call)
            )
        thread.has_tools |= bool(prompt.tools)
        turn = self.turns[call.number] = Turn(call, thread, prompt, role)
        thread.turns.append(turn)
        if len(self._open) == _OPEN_TURNS:
            self._open[-1].prompt = None
        self._open.appendleft(turn)
        return self._started

    def response(self, call: Call) -> None:
        response, turn = call.response, self.turns[call.number]
        if response and response.outcome == "complete" and (response.status or 200) < 400:
            turn.choices = response.reply or [Choice()]
            turn.thread.has_tools |= any(choice.tool_calls for choice in turn.choices)

    def finish(self, closing: list[Message] | None = None) -> None:
        """No more calls will come. `closing` are results that followed the last one, where an import has them."""
        last = max(
            (turn for turn in self._open if len(turn.thread.turns) > 1), key=lambda turn: turn.call.number, default=None
        )
        last = last or next(iter(self._open), None)
        for thread in self.threads:
            turn = next((turn for turn in reversed(thread.turns) if turn.choices), None)
            if turn and not turn.is_settled:
                self._settle(turn, turn.choices[0], closing if turn is last and closing else None, None)
        self._assign_roles()

    def let_go(self) -> set[int]:
        """Let go of the text that later calls are unlikely to need. Returns the calls that should stay whole."""
        live, turns = {turn.thread for turn in self._open}, set(self._open)
        latest = next(reversed(self.turns), 0)
        held = {message for turn in self._open if turn.prompt for message in turn.prompt.messages}
        for thread in self.threads:
            turns.update(
                thread.turns[-1:], [turn for turn in thread.turns if turn.choices is GONE or turn.choices][-1:]
            )
            is_recent = thread in live and thread.turns[-1].call.number > latest - _RECENT_CALLS
            steps = thread.detector.let_go(is_recent).union(thread.steps[-1:])
            for step in thread.steps:
                if step not in steps:
                    step.let_go()
            if thread in live:
                held.update(thread.first_prompt)
            else:
                thread.first_prompt = GONE
        for turn in self.turns.values():
            if turn not in turns:
                turn.choices = GONE
        self._history.let_go(held)
        return {turn.call.number for turn in turns}

    @staticmethod
    def _is_repeat(turn: Turn, call: Call, prompt: Prompt) -> bool:
        assert turn.prompt
        body, earlier = call.request.body, turn.call.request.body
        if "previous_response_id" in prompt.settings or not prompt.messages:  # the history is on the server
            return bool(body and earlier and body.sha256 == earlier.sha256)
        # An agent that keeps only its latest turns sends the same prompt again when it loops. That is no retry.
        return turn.prompt.messages == prompt.messages and not any(
            choice.text.strip() == _last_said(prompt.messages) for choice in turn.choices if choice.text
        )

    def _answered(self, earlier: list[Turn], prompt: Prompt, call: Call) -> Thread | None:
        """The thread whose reply this request carries back, with its results."""
        latest = newest(prompt.messages)
        identifiers = {result.call_id for message in latest for result in message.results}

        def is_echoed(turn: Turn, choice: Choice) -> bool:
            if not all(each.by_server for each in choice.tool_calls):
                return not identifiers.isdisjoint([each.id for each in choice.tool_calls])
            assert turn.prompt  # a summary that another prompt wrote may come back as the model's own words
            said, opening = _last_said(prompt.messages), _opening(prompt.messages)
            is_related = _is_same_agent(turn.prompt, prompt) or _opening(turn.prompt.messages)[-1:] == opening[-1:]
            return choice.text.strip() == said and is_related and (bool(prompt.tools) == bool(turn.prompt.tools))

        matches = [(turn, choice) for turn in earlier for choice in turn.choices if is_echoed(turn, choice)]
        if not matches:
            return None
        # Ids and texts can recur across conversations.
        alike = (
            [m for m in matches if m[0].prompt and _opening(m[0].prompt.messages) == _opening(prompt.messages)]
            if matches[1:]
            else []
        )
        turn, choice = (alike or matches)[0]
        if turn is not turn.thread.turns[-1] and turn.thread.turns[-1].choices and not turn.thread.resends_history:
            turn.thread = self._fork(turn, prompt)
        turn.thread.resends_history = True
        assert turn.prompt
        turn.thread.compactions += len(prompt.messages) < len(turn.prompt.messages)
        self._settle(turn, choice, latest, call.number)
        return turn.thread

    def _fork(self, turn: Turn, prompt: Prompt) -> Thread:
        """What looked like a retry was a second conversation with the same opening."""
        turn.thread.turns.remove(turn)
        turn.thread.turns[0].role = turn.role = None
        thread = self._new_thread(turn.thread.agent, prompt, turn.call)
        thread.turns.append(turn)
        return thread

    def _continued(self, latest: list[Turn], prompt: Prompt, call: Call) -> Thread | None:
        """The thread that this request goes on with, though it does not carry its last reply as it was."""
        messages = prompt.messages
        for turn in latest:
            assert turn.prompt
            before, thread = turn.prompt.messages, turn.thread
            results: list[Message] | None
            if "previous_response_id" in prompt.settings:
                results = messages
            elif not _is_same_agent(turn.prompt, prompt):
                continue
            elif len(messages) > len(before) and (_opening(before) == _opening(messages) or _has_replies(before)):
                results = _added(before, messages)  # the reply was dropped or rewritten
            elif len(messages) <= len(before) and thread.resends_history and self._is_compaction(turn, messages):
                thread.compactions += 1
                results = None
            elif not thread.resends_history and self._is_retold(turn, messages):
                results = None
            else:
                continue
            if turn.choices and turn.role != "compaction":
                was_dropped = messages[: len(before)] == before and not _has_replies(messages[len(before) :])
                self._settle(turn, turn.choices[0], results, call.number, was_dropped=was_dropped)
            return thread
        return None

    def _is_compaction(self, turn: Turn, messages: list[Message]) -> bool:
        """Whether `messages` are the thread's history made shorter. Marks the call that wrote the summary."""
        assert turn.prompt
        text = _text(messages)
        since = [other for other in self._open if other.call.number >= turn.call.number and other.is_plain_text]
        summaries = [other for other in since if other is turn or len(other.thread.turns) == 1]
        quoted = [other for other in summaries if _quotes(text, other.choices[0].text)]
        for summary in quoted or ([] if turn.is_plain_text else summaries[:1]):
            summary.role, summary.is_settled = "compaction", True
        if quoted or not turn.choices:
            return True
        is_delegating = any(action.role == "delegate" for action in actions_in(turn.choices[0], turn.thread.has_tools))
        is_same_task = _opening(messages) == _opening(turn.prompt.messages)
        return not turn.is_plain_text and not is_delegating and (is_same_task or bool(summaries))

    @staticmethod
    def _is_retold(turn: Turn, messages: list[Message]) -> bool:
        """Whether this is an agent that builds each prompt afresh, and has written its last action into it."""
        if not turn.choices or (action := actions_in(turn.choices[0], turn.thread.has_tools)[0]).tool == MESSAGE:
            return False
        mark = action.text[:_SNIPPET] if action.role == "shell" else action.tool
        now, first = (
            sum(message.text.count(mark) for message in each) for each in (messages, turn.thread.first_prompt)
        )
        return now > first

    def _new_thread(self, agent: tuple[str | None, ...], prompt: Prompt, call: Call) -> Thread:
        thread = Thread(len(self.threads) + 1, agent, StallDetector(self._thresholds), first_prompt=prompt.messages)
        thread.tools, thread.settings = prompt.tools, prompt.settings
        if any(name in call.request.headers for name in agents.SUBAGENT_HEADERS):
            thread.role = "subagent"
        self.threads.append(thread)
        return thread

    def _settle(
        self,
        turn: Turn,
        choice: Choice,
        results: list[Message] | None,
        by_call: int | None,
        *,
        was_dropped: bool = False,
    ) -> None:
        """Turn a reply's actions into steps."""
        thread, tokens = turn.thread, turn.call.charged_tokens
        actions = actions_in(choice, thread.has_tools)
        previous = thread.steps[-1] if thread.steps else None
        served = {call.id for call in choice.tool_calls if call.by_server}
        answers = iter(_results_for([each for each in actions if each.id not in served], results or []))
        for place, action in enumerate(actions):
            result = None if action.id in served else next(answers)
            step = Step(
                thread.number, turn.call.number, action, action.effect.kind, 0 if place else tokens, result_call=by_call
            )
            if results is None and previous and previous.rejected and previous.action.tool == action.tool == MESSAGE:
                action.is_malformed |= not previous.action.is_malformed  # this harness takes no plain answer
            if result:
                step.conclude(result.text, result.is_error)
            elif results is not None and action.id not in served and (_text(results) or action.id is None):
                step.conclude(_text(results))
                if was_dropped:  # an agent takes a reply out of its history when it cannot use it
                    step.rejected = step.failed = True
            elif action.is_malformed:
                step.rejected = step.failed = True
            if (
                by_call is None
                and action.tool == MESSAGE
                and not step.rejected
                and choice.finish_reason not in CUT_SHORT
            ):
                step.kind = "finish"
            thread.steps.append(step)
            if stall := thread.detector.add(step):
                self._started.append(stall)
        turn.is_settled, turn.prompt = True, None
        if turn in self._open:
            self._open.remove(turn)

    def _assign_roles(self) -> None:
        def acts(thread: Thread) -> bool:
            return len(thread.steps) > 1 or any(step.action.tool != MESSAGE for step in thread.steps)

        own = [thread for thread in self.threads if thread.role != "subagent"]
        working = [thread for thread in own if acts(thread)] or [thread for thread in own if thread.has_tools][:1]
        delegations = [step.call for thread in working for step in thread.steps if step.action.role == "delegate"]
        for thread in own if working else ():
            first = thread.turns[0]
            if first.role == "compaction":
                thread.role = "compaction"
            elif thread is not working[0] and thread.has_tools and delegations and min(delegations) < first.call.number:
                thread.role = "subagent"
            elif thread not in working:
                thread.role = "side"


def _results_for(actions: list[Action], messages: list[Message]) -> list[ToolResult | None]:
    """By call id; or in order, where the ids are missing, repeated or rewritten."""
    given = [result for message in messages for result in message.results]
    if len(given) == len(actions) == 1:
        return [given[0]]
    by_id: dict[str | None, ToolResult] = {result.call_id: result for result in given}
    if len(by_id) == len(given) and any(action.id in by_id for action in actions):
        return [by_id.get(action.id) for action in actions]
    return [given[place] if place < len(given) else None for place in range(len(actions))]


def _last_said(messages: list[Message]) -> str | None:
    return next((message.text.strip() for message in reversed(messages) if message.role == "assistant"), None)


def _has_replies(messages: list[Message]) -> bool:
    return any(message.role == "assistant" for message in messages)


def _added(before: list[Message], messages: list[Message]) -> list[Message]:
    return newest(messages[len(before) :] if messages[: len(before)] == before else messages)


def _quotes(text: str, reply: str) -> bool:
    """Whether `text` has the middle of `reply`; agents strip a summary's ends."""
    reply = reply.strip()
    middle = max(0, len(reply) * 2 // 3 - _SNIPPET // 2)
    return len(reply) >= 12 and reply[middle : middle + _SNIPPET] in text
