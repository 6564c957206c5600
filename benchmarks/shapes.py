"""One turn of an agent in each of the three APIs: whole, streamed a token at a time as vLLM does it, and sent back."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benchmarks.workloads import encode
from seamtap.recordings.records import Api

BYTES_A_TOKEN = 4
Json = dict[str, Any]


class Turn(NamedTuple):
    thought: str
    id: str
    command: str | None  # None in a final answer

    @property
    def arguments(self) -> str:
        return encode({"command": self.command}).decode() if self.command else ""

    @property
    def tokens(self) -> int:
        return len(_pieces(self.thought)) + len(_pieces(self.arguments))


def _pieces(text: str) -> list[str]:
    return [text[at : at + BYTES_A_TOKEN] for at in range(0, len(text), BYTES_A_TOKEN)]


def _typed(kind: str, **payload: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({**payload, "type": kind}))


def _chat_message(turn: Turn) -> Json:
    call = {"id": turn.id, "type": "function", "function": {"name": "bash", "arguments": turn.arguments}}
    return {"role": "assistant", "content": turn.thought} | ({"tool_calls": [call]} if turn.command else {})


def _chat(turn: Turn, prompt: int) -> Json:
    choice = {"index": 0, "message": _chat_message(turn), "finish_reason": "stop"}
    return {"model": "m", "choices": [choice], "usage": {"prompt_tokens": prompt, "completion_tokens": turn.tokens}}


def _chat_stream(turn: Turn, prompt: int) -> Iterator[bytes]:
    deltas: list[Json] = [{"content": piece} for piece in _pieces(turn.thought)]
    if turn.command:
        deltas.append({"tool_calls": [{"index": 0, "id": turn.id, "type": "function", "function": {"name": "bash"}}]})
        deltas += [{"tool_calls": [{"index": 0, "function": {"arguments": each}}]} for each in _pieces(turn.arguments)]
    head = {"id": f"chatcmpl-{prompt:032x}", "object": "chat.completion.chunk", "created": 1790000000, "model": "m"}
    for count, delta in enumerate([*deltas, {}], 1):
        usage = {"prompt_tokens": prompt, "total_tokens": prompt + count, "completion_tokens": count}
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None if delta else "stop"}
        yield b"data: %b\n\n" % encode(head | {"choices": [choice], "usage": usage})
    yield b"data: %b\n\ndata: [DONE]\n\n" % encode(head | {"choices": [], "usage": usage})


def _items(turn: Turn) -> list[Json]:
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": turn.thought}]}
    call = {"type": "function_call", "call_id": turn.id, "name": "bash", "arguments": turn.arguments}
    return [said, call] if turn.command else [said]


def _response(turn: Turn, prompt: int) -> Json:
    usage = {"input_tokens": prompt, "output_tokens": turn.tokens, "total_tokens": prompt + turn.tokens}
    return {"id": f"resp_{prompt:016x}", "model": "m", "status": "completed", "output": _items(turn), "usage": usage}


def _response_stream(turn: Turn, prompt: int) -> Iterator[bytes]:
    yield _typed("response.created", response={"id": f"resp_{prompt:016x}", "model": "m", "status": "in_progress"})
    texts = (("output_text", turn.thought), ("function_call_arguments", turn.arguments))
    for index, (item, (kind, text)) in enumerate(zip(_items(turn), texts, strict=False)):
        place = {"item_id": f"item_{prompt + index:016x}", "output_index": index}
        yield _typed("response.output_item.added", item=item | {"content": [], "arguments": ""}, output_index=index)
        for number, piece in enumerate(_pieces(text)):
            yield _typed(f"response.{kind}.delta", content_index=0, delta=piece, **place, sequence_number=number)
        yield _typed(f"response.{kind}.done", text=text, **place)
        yield _typed("response.output_item.done", item=item, output_index=index)
    yield _typed("response.completed", response=_response(turn, prompt))


def _blocks(turn: Turn) -> list[Json]:
    call = {"type": "tool_use", "id": turn.id, "name": "bash", "input": {"command": turn.command}}
    return [{"type": "text", "text": turn.thought}, *[call] * bool(turn.command)]


def _message(turn: Turn, prompt: int) -> Json:
    usage = {"input_tokens": prompt, "output_tokens": turn.tokens}
    return {"type": "message", "model": "m", "content": _blocks(turn), "stop_reason": "end_turn", "usage": usage}


def _message_stream(turn: Turn, prompt: int) -> Iterator[bytes]:
    yield _typed("message_start", message={"model": "m", "content": [], "usage": {"input_tokens": prompt}})
    texts = (("text_delta", "text", turn.thought), ("input_json_delta", "partial_json", turn.arguments))
    for index, (block, (kind, key, text)) in enumerate(zip(_blocks(turn), texts, strict=False)):
        yield _typed("content_block_start", index=index, content_block=block | ({"input": {}} if index else {key: ""}))
        for piece in _pieces(text):
            yield _typed("content_block_delta", index=index, delta={"type": kind, key: piece})
        yield _typed("content_block_stop", index=index)
    yield _typed("message_delta", delta={"stop_reason": "end_turn"}, usage=_message(turn, prompt)["usage"])
    yield _typed("message_stop")


class Shape(NamedTuple):
    path: str
    system: str  # the key of the system prompt, if it is not among the turns
    turns: str
    whole: Callable[[Turn, int], Json]
    stream: Callable[[Turn, int], Iterator[bytes]]
    echo: Callable[[Turn, str], list[Json]]  # with its result


def _chat_echo(turn: Turn, result: str) -> list[Json]:
    return [_chat_message(turn), {"role": "tool", "tool_call_id": turn.id, "content": result}]


def _response_echo(turn: Turn, result: str) -> list[Json]:
    return [*_items(turn), {"type": "function_call_output", "call_id": turn.id, "output": result}]


def _message_echo(turn: Turn, result: str) -> list[Json]:
    block = {"type": "tool_result", "tool_use_id": turn.id, "content": result}
    return [{"role": "assistant", "content": _blocks(turn)}, {"role": "user", "content": [block]}]


SHAPES: dict[Api, Shape] = {
    "chat": Shape("/v1/chat/completions", "", "messages", _chat, _chat_stream, _chat_echo),
    "responses": Shape("/v1/responses", "instructions", "input", _response, _response_stream, _response_echo),
    "messages": Shape("/v1/messages", "system", "messages", _message, _message_stream, _message_echo),
}
