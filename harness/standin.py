"""A stand-in model server: a scripted policy behind the chat API. It demonstrates the tool, and is no model."""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Iterator

from aiohttp import web

from seamtap.proxy.embedded import serving
from seamtap.recordings.jsonvalues import Json, as_object, as_objects, parse

MODEL = "stand-in"
Script = Callable[[Json], Json]  # from a request, and nothing else, to the assistant's message


def count_tokens(text: str) -> int:
    """The stand-in's tokenizer: each word and each mark is a token."""
    return len(re.findall(r"\w+|[^\w\s]", text))


def _digest(request: Json) -> str:
    return hashlib.sha256(json.dumps(request["messages"]).encode()).hexdigest()[:8]


def tool_call(request: Json, name: str, **arguments: object) -> Json:
    function = {"name": name, "arguments": json.dumps(arguments)}
    identifier = f"call_{_digest(request)}"
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": identifier, "type": "function", "function": function}],
    }


def _text_of(message: Json) -> str:
    calls = (as_object(call.get("function")) for call in as_objects(message.get("tool_calls")))
    return " ".join(
        [str(message.get("content") or ""), *(f"{call.get('name')} {call.get('arguments')}" for call in calls)]
    )


@contextlib.contextmanager
def stand_in(policy: Script, port: int = 0) -> Iterator[str]:
    """Serve `policy` on loopback. Yields the server's URL."""

    async def handle(client: web.BaseRequest) -> web.StreamResponse:
        if client.path == "/v1/models":
            return web.json_response({"object": "list", "data": [{"id": MODEL, "owned_by": "seamtap"}]})
        request = as_object(parse(await client.content.read()))
        if client.path != "/v1/chat/completions" or not as_objects(request.get("messages")):
            return web.json_response({"error": {"message": "the stand-in serves chat completions only"}}, status=404)
        message = policy(request)
        prompt = sum(count_tokens(_text_of(each)) for each in as_objects(request["messages"]))
        prompt += count_tokens(json.dumps(request["tools"])) if request.get("tools") else 0
        completion = count_tokens(_text_of(message))
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        reason = "tool_calls" if message.get("tool_calls") else "stop"
        head = {"id": f"chatcmpl-{_digest(request)}", "created": 0, "model": MODEL}
        if not request.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": reason}
            return web.json_response({**head, "object": "chat.completion", "choices": [choice], "usage": usage})
        calls = [{"index": n, **call} for n, call in enumerate(message.get("tool_calls") or [])]
        chunks: list[Json] = [
            {"choices": [{"index": 0, "delta": message | ({"tool_calls": calls} if calls else {})}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]},
        ]
        if as_object(request.get("stream_options")).get("include_usage"):
            chunks.append({"choices": [], "usage": usage})
        events = [json.dumps({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
        body = "".join(f"data: {data}\n\n" for data in [*events, "[DONE]"])
        return web.Response(text=body, content_type="text/event-stream")

    with serving(handle, port) as url:
        yield url
