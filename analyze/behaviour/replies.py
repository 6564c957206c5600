"""Replies that say that the server or the model could not go on."""

from seamtap.analyze.behaviour import agents
from seamtap.recordings.reader import Call
from seamtap.recordings.records import Response


def is_overflow(call: Call) -> bool:
    """Servers say so with a 400, 413, 422 or 500, or inside a stream that began with a 200."""
    response = call.response
    if any(choice.finish_reason == "model_context_window_exceeded" for choice in call.reply):
        return True
    if not (response and response.error and response.status in (200, 400, 413, 422, 500)):
        return False
    return bool(agents.CONTEXT_OVERFLOW.search(response.error)) or b'"context_length_exceeded"' in call.response_body()


def runs_on(text: str) -> bool:
    """Whether a reply ends in the same few lines, over and over."""
    lines = [line for line in text[-5000:].split("\n") if line.strip()]
    return len(lines) >= 100 and len(set(lines)) * 10 < len(lines)


def was_aborted(response: Response) -> bool:
    """vLLM ends its open replies in this way when it shuts down."""
    return any(choice.finish_reason in ("abort", "error") for choice in response.reply)
