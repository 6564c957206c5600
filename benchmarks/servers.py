"""The mock model server, and the relay that records nothing.

python -m benchmarks.servers model PORT OWNER
python -m benchmarks.servers relay PORT UPSTREAM
"""

import asyncio
import contextlib
import re
import sys
import time
from typing import Any

import aiohttp
import msgspec
import uvloop
from aiohttp import web

from benchmarks.workloads import CHUNKS, code, encode, model_turn

PROMPT_TOKENS = 5000


class Asked(msgspec.Struct):
    user: str
    stream: bool = False
    pause: float = 0
    stream_options: dict[str, bool] = {}


def _usage(generated: int) -> dict[str, Any]:
    return {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": generated, "total_tokens": PROMPT_TOKENS + generated}


def model(owner: str) -> web.Application:
    async def chat(request: web.Request) -> web.StreamResponse:
        asked = msgspec.json.decode(await request.read(), type=Asked)
        arrived.append(asked.user)
        head = {"id": f"chatcmpl-{asked.user}", "created": 1_800_000_000, "model": "m"}
        if not asked.stream:
            choices = [{"index": 0, "message": model_turn(asked.user), "finish_reason": "tool_calls"}]
            usage = _usage(CHUNKS) | {"prompt_tokens_details": {"cached_tokens": 4096}}
            body = encode(head | {"object": "chat.completion", "choices": choices, "usage": usage})
            return web.Response(body=body, content_type="application/json")
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        head["object"] = "chat.completion.chunk"
        words, started = re.findall(r"\s*\S{1,8}", code(asked.user, 9000)), time.monotonic()
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            for number in range(1, CHUNKS + 1):
                reason = "length" if number == CHUNKS else None
                choice = {
                    "index": 0,
                    "delta": {"content": words[number % len(words)]},
                    "logprobs": None,
                    "finish_reason": reason,
                }
                running = {"usage": _usage(number)} if asked.stream_options.get("continuous_usage_stats") else {}
                await response.write(b"data: %b\n\n" % encode(head | {"choices": [choice]} | running))
                if number < CHUNKS:
                    await asyncio.sleep(max(0, started + number * asked.pause - time.monotonic()))
            if asked.stream_options.get("include_usage"):
                await response.write(b"data: %b\n\n" % encode(head | {"choices": [], "usage": _usage(CHUNKS)}))
            await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def models(_: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "m", "owned_by": owner}]})

    async def seen(_: web.Request) -> web.Response:
        return web.json_response(arrived)

    arrived: list[str] = []
    app = web.Application(client_max_size=1 << 28)
    app.add_routes([web.post("/v1/chat/completions", chat), web.get("/v1/models", models), web.get("/arrived", seen)])
    return app


async def relay(upstream: str) -> web.Application:
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), auto_decompress=False)

    async def forward(request: web.Request) -> web.StreamResponse:
        headers = {name: value for name, value in request.headers.items() if name != "Host"}
        async with session.post(upstream + request.path, data=await request.read(), headers=headers) as reply:
            if reply.content_length is not None:
                return web.Response(body=await reply.read(), content_type=reply.content_type)
            response = web.StreamResponse(headers={"content-type": reply.content_type})
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
            return response

    app = web.Application(client_max_size=1 << 28)
    app.router.add_post("/{path:.*}", forward)
    return app


if __name__ == "__main__":
    kind, port, argument = sys.argv[1:]
    application = model(argument) if kind == "model" else relay(argument)
    options: dict[str, Any] = {"print": None, "access_log": None, "handler_cancellation": True, "backlog": 2048}
    web.run_app(application, host="127.0.0.1", port=int(port), loop=uvloop.new_event_loop(), **options)
