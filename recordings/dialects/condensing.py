"""A stored chat stream as a few events, in place of one for each token. `check` reads millions of them.

This is a shortcut only. Where it gives nothing, or anything but the recorded fields, the stream is read event by event.
"""

from itertools import groupby

import msgspec
from msgspec import Struct

from seamtap.recordings.sse import ServerEvent, read_event

_END = b"\n\ndata: [DONE]\n\n"
_MAX_BYTES = 32 << 20


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class _Call(Struct, gc=False):
    index: int
    function: _Function
    id: str | None = None


class _Delta(Struct, gc=False, forbid_unknown_fields=True):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: tuple[_Call, ...] | None = None
    refusal: None = None


class _Choice(Struct, gc=False):
    index: int
    delta: _Delta
    finish_reason: str | None = None
    text: None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int


class _Chunk(Struct, gc=False):
    choices: tuple[_Choice, ...]
    usage: _Usage | None = None
    error: None = None


_decode = msgspec.json.Decoder(_Chunk).decode


def condensed(body: bytes) -> list[ServerEvent] | None:
    """Each stretch of chunks that only add to one text becomes its last chunk, with all of that text."""
    if not (body.startswith(b"data: {") and body.endswith(_END)) or len(body) > _MAX_BYTES or b"\r" in body:
        return None
    lines = body[6 : -len(_END)].split(b"\n\ndata: ")
    try:
        chunks = list(map(_decode, lines))
    except (ValueError, RecursionError):
        return None
    if body.count(b"\n") != 2 * len(lines) + 2:
        return None
    kinds, texts = _additions(chunks)
    events, start = [], 0
    for kind, members in groupby(kinds):
        end = start + len(list(members))
        for line in lines[start:end] if kind is None else lines[end - 1 : end]:
            events.append(read_event(b"data: %b\n\n" % line))
        if kind is not None:
            delta, text = events[-1].payload["choices"][0]["delta"], "".join(texts[start:end])
            if isinstance(kind[0], str):
                delta[kind[0]] = text
            else:
                delta["tool_calls"][0]["function"]["arguments"] = text
        start = end
    return [*events, read_event(_END[2:])]


def _additions(chunks: list[_Chunk]) -> tuple[list[tuple[str | int, int, bool] | None], list[str]]:
    """For each chunk: the field or tool call that it adds to, its choice and whether it has usage; and what it adds."""
    kinds: list[tuple[str | int, int, bool] | None] = [None] * len(chunks)
    texts = [""] * len(chunks)
    for place, chunk in enumerate(chunks):
        if len(chunk.choices) != 1 or (choice := chunk.choices[0]).finish_reason:
            continue
        delta = choice.delta
        field: str | int
        if delta.reasoning or delta.reasoning_content:
            if delta.content or delta.tool_calls:
                continue
            field, text = (
                ("reasoning", delta.reasoning) if delta.reasoning else ("reasoning_content", delta.reasoning_content)
            )
        elif not delta.tool_calls:
            field, text = "content", delta.content
        else:
            call = delta.tool_calls[0]
            if delta.content or len(delta.tool_calls) > 1 or call.id or call.function.name:
                continue
            field, text = call.index, call.function.arguments
        if text:
            kinds[place], texts[place] = (field, choice.index, chunk.usage is None), text
    return kinds, texts
