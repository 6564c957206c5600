"""Finding out whether the upstream is vLLM or SGLang. Other servers may reject `continuous_usage_stats`."""

import asyncio
import time

from seamtap.proxy.routing import KEY_HEADERS, Headers
from seamtap.proxy.upstream import Upstream, UpstreamFailed
from seamtap.recordings.jsonvalues import Json, as_object, as_objects, parse

_PROBE_SECONDS = 2
_RETRY_SECONDS = 30


def models_in(listing: bytes) -> list[Json]:
    return as_objects(as_object(parse(listing)).get("data"))


class VllmProbe:
    """Asks once, before the first stream that could use the answer."""

    def __init__(self, upstream: Upstream) -> None:
        self.is_vllm = False  # or SGLang, which has the same option
        self._upstream = upstream
        self._ask_after = 0.0
        self._lock = asyncio.Lock()

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._ask_after

    async def ask(self, client_headers: Headers) -> None:
        async with self._lock:
            if not self.is_due:
                return
            started = time.monotonic()
            try:
                answer = await self._ask([header for header in client_headers if header[0].lower() in KEY_HEADERS])
            except UpstreamFailed:
                if time.monotonic() - started < _PROBE_SECONDS / 2:
                    return  # it is not up yet, and asking again costs nothing
                answer = None
            self.is_vllm = bool(answer)
            self._ask_after = time.monotonic() + _RETRY_SECONDS if answer is None else float("inf")

    async def _ask(self, keys: Headers) -> bool | None:
        status, _, listing = await self._upstream.fetch("GET", "/v1/models", keys, seconds=_PROBE_SECONDS)
        if owners := [model["owned_by"] for model in models_in(listing) if "owned_by" in model]:
            return all(owner in ("vllm", "sglang") for owner in owners)
        _, _, version = await self._upstream.fetch("GET", "/version", keys, seconds=_PROBE_SECONDS)
        if as_object(parse(version)).keys() == {"version"}:
            return True
        return None if status in (401, 403) or status >= 500 else False
