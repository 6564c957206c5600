"""What an agent said at the end, for a task that is checked on its answer."""

from seamtap.analyze.behaviour.trace import Trace
from seamtap.recordings.jsonvalues import as_object, as_text, parse


def final_answer(trace: Trace) -> str:
    """The main conversation's last reply, with the text that it gave to a finishing tool. Never a tool's result."""
    replies = [turn for turn in trace.turns.values() if turn.thread.role == "main" and turn.choices]
    if not replies:
        return ""
    last = replies[-1]
    finishing = {step.action.id for step in last.thread.steps if step.kind == "finish" and step.action.role != "shell"}
    given = [as_object(parse(call.arguments)) for call in last.choices[0].tool_calls if call.id in finishing]
    texts = [last.choices[0].text.rpartition("</think>")[2], *(as_text(v) for each in given for v in each.values())]
    return "\n".join(filter(None, map(str.strip, texts)))
