"""The model APIs, each as a reader of its responses."""

from functools import lru_cache
from urllib.parse import unquote

from seamtap.recordings.dialects.base import Dialect
from seamtap.recordings.dialects.chat import Chat, Embeddings
from seamtap.recordings.dialects.messages import Messages
from seamtap.recordings.dialects.responses import Responses
from seamtap.recordings.records import Api

_ENDPOINTS: dict[str, Api] = {
    "/chat/completions": "chat",
    "/completions": "completions",
    "/responses": "responses",
    "/responses/compact": "responses",
    "/messages": "messages",
    "/embeddings": "embeddings",
}
_DIALECTS: dict[Api, type[Dialect]] = {
    "chat": Chat,
    "completions": Chat,
    "responses": Responses,
    "messages": Messages,
    "embeddings": Embeddings,
    "other": Dialect,
}


@lru_cache(maxsize=64)
def api_of(method: str, target: str) -> Api:
    # Decoded as the server will decode it, so that no spelling of an endpoint goes unmetered.
    path = unquote(target.partition("?")[0]).rstrip("/")
    return next((api for ending, api in _ENDPOINTS.items() if method == "POST" and path.endswith(ending)), "other")


def dialect_for(api: Api) -> Dialect:
    return _DIALECTS[api]()
