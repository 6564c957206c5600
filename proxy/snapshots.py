"""What the server says of itself, stored beside the calls: its identity, and the token counters in its /metrics."""

import asyncio
import contextlib
import re
from pathlib import Path

from seamtap.proxy.identity import models_in
from seamtap.proxy.settings import Settings
from seamtap.proxy.upstream import Upstream, UpstreamFailed
from seamtap.recordings.jsonvalues import as_object, as_text, parse, storable
from seamtap.recordings.logfile import LogFile, make_private_folder
from seamtap.recordings.records import Moment, Server, now

_SECONDS = 2
_MAX_ENTRIES = 200
_MAX_SAMPLES = 10_000  # vLLM has six for each engine
_KEPT_METRICS = re.compile(
    r"^(?:vllm:(?:(?:prompt_tokens|generation_tokens)_(?:total|created)|num_requests_(?:running|waiting))"
    r"|sglang:(?:(?:prompt|generation)_tokens_total|num_running_reqs)"
    r"|llamacpp:(?:prompt_tokens_total|tokens_predicted_total|requests_processing)|process_start_time_seconds)"
    r"[{ ][^\r\n]{1,1000}",
    re.M,
)


class ServerLog:
    """One file of snapshots. It is created only once the server has had something to say."""

    def __init__(self, settings: Settings, path: Path, log_id: str) -> None:
        self.latest: Server | None = None
        self.is_worth_asking = settings.snapshots
        self._settings, self._path, self._id = settings, path, log_id

    async def snapshot(self, moment: Moment) -> None:
        if not self.is_worth_asking:
            return
        settings, asked = self._settings, now()
        upstream = Upstream(settings.upstream, settings.upstream_key, settings.upstream_ca)

        async def get(target: str) -> bytes | None:
            try:
                status, _, body = await upstream.fetch("GET", target, [], seconds=_SECONDS)
            except UpstreamFailed:
                return None
            return body if status == 200 else b""

        listing, exposition = await asyncio.gather(get("/v1/models"), get("/metrics"))
        answered = now()
        models = [
            {key: model[key] for key in ("id", "owned_by", "root") if as_text(model.get(key))}
            for model in models_in(listing or b"")[:_MAX_ENTRIES]
        ]
        metrics = _KEPT_METRICS.findall((exposition or b"").decode(errors="replace"))
        metrics *= len(metrics) <= _MAX_SAMPLES  # a sum of some of them would be a false count
        is_vllm = any(line.startswith("vllm:") for line in metrics)
        version = as_text(as_object(parse(await get("/version") or b"")).get("version")) if is_vllm else ""
        self.is_worth_asking = bool(metrics) or exposition is None or bool(self.latest and self.latest.metrics)
        if (models or metrics) and (moment != "between" or not self.latest or metrics != self.latest.metrics):
            url = settings.recorded()["upstream"]
            self.latest = Server(asked, answered, moment, url, storable(models), storable(version) or None, metrics)
            self.latest.exclusive = settings.exclusive_server
            with contextlib.suppress(OSError):  # a full disk refuses calls, and says so there
                make_private_folder(self._path.parent)
                with LogFile(self._path, "server", self._id, "observed") as log:
                    log.append(self.latest)
