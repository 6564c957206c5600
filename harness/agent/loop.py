"""The loop: ask the model, run the tools it calls, and go on until it answers in words. It knows no seam by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from seamtap.recordings.jsonvalues import Json, parse
from seamtap.recordings.records import ToolCall

ModelClient = Callable[[list[Json], list[Json]], tuple[str, list[ToolCall]]]  # messages and tools, to text and calls
Report = Callable[[str, Json], None]  # takes an event's name and data


class ToolError(Exception):
    """A tool could not do what was asked."""


class Stop(Exception):
    """Ends the run without an answer. Its message names the reason."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, str]  # the JSON type of each; all are required
    run: Callable[..., str]

    def schema(self) -> Json:
        properties = {name: {"type": kind} for name, kind in self.parameters.items()}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        return {
            "type": "function",
            "function": {"name": self.name, "description": self.description, "parameters": parameters},
        }


@dataclass
class Use:
    """One tool call, and its result."""

    call: ToolCall
    arguments: Any
    result: str = ""
    failed: bool = False


class Seam:
    """Override the hooks that you need. A seam is there also when it is off, so that it can record its triggers."""

    id: ClassVar[str]
    is_on = True

    def fires(self, agent: "Agent", **data: object) -> bool:
        """Record that the seam's trigger occurred. Returns whether the seam is on, and so should act."""
        agent.report("seam", {"seam": self.id, "on": self.is_on, "turn": agent.turn, **data})
        return self.is_on

    def before_call(self, agent: "Agent") -> None:
        """May change `agent.messages`."""

    def deny(self, agent: "Agent", use: Use) -> str | None:
        """A reason not to run this tool call."""
        return None

    def after_tool(self, agent: "Agent", use: Use) -> None:
        pass

    def object_to(self, agent: "Agent", answer: str) -> str | None:
        """A reason not to accept this final answer."""
        return None


@dataclass
class Agent:
    model: ModelClient
    tools: Sequence[Tool]
    seams: Sequence[Seam] = ()
    max_turns: int = 8
    report: Report = lambda name, data: None
    messages: list[Json] = field(default_factory=list)
    turn: int = 0

    def run(self, task: str, system: str = "") -> str:
        """Returns the final answer, or raises Stop."""
        self.messages = [{"role": "system", "content": system}] if system else []
        self.messages.append({"role": "user", "content": task})
        for self.turn in range(1, self.max_turns + 1):  # noqa: B020
            for seam in self.seams:
                seam.before_call(self)
            text, calls = self.model(self.messages, [tool.schema() for tool in self.tools])
            self.messages.append(assistant_message(text, calls))
            for call in calls:
                self._use(Use(call, parse(call.arguments or "{}")))
            if not calls:
                objection = next(filter(None, (seam.object_to(self, text) for seam in self.seams)), None)
                if objection is None:
                    return text
                self.messages.append({"role": "user", "content": objection})
        raise Stop("max_turns")

    def _use(self, use: Use) -> None:
        if denial := next(filter(None, (seam.deny(self, use) for seam in self.seams)), None):
            use.result = f"Denied: {denial}"
        else:
            try:
                use.result = self._execute(use)
            except ToolError as error:
                use.result, use.failed = f"Error: {error}", True
                self.report("tool_error", {"tool": use.call.name, "turn": self.turn, "error": str(error)})
        self.messages.append({"role": "tool", "tool_call_id": use.call.id, "content": use.result})
        for seam in self.seams:
            seam.after_tool(self, use)

    def _execute(self, use: Use) -> str:
        tool = next((tool for tool in self.tools if tool.name == use.call.name), None)
        if tool is None:
            raise ToolError(
                f"there is no tool {use.call.name}; there are: {', '.join(each.name for each in self.tools)}"
            )
        if not isinstance(use.arguments, dict) or not tool.parameters.keys() <= use.arguments.keys():
            raise ToolError(f"{tool.name} takes a JSON object with: {', '.join(tool.parameters)}")
        if wrong := [
            name
            for name, kind in tool.parameters.items()
            if kind == "string" and not isinstance(use.arguments[name], str)
        ]:
            raise ToolError(f"{wrong[0]} must be a string")
        return tool.run(**{name: use.arguments[name] for name in tool.parameters})


def assistant_message(text: str, calls: list[ToolCall]) -> Json:
    # Servers parse the arguments of earlier calls, and refuse a history in which they are not JSON.
    made = [
        {
            "id": call.id,
            "type": "function",
            "function": {
                "name": call.name,
                "arguments": call.arguments if isinstance(parse(call.arguments), dict) else "{}",
            },
        }
        for call in calls
    ]
    return {"role": "assistant", "content": text} | ({"tool_calls": made} if made else {})
