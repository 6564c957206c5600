"""Running a proxy: as a part of a program, or alone until it is told to stop."""

import asyncio
import contextlib
import gc
import resource
import signal
import socket
import uuid
from collections.abc import Callable

from seamtap.proxy.background import Indexer, Log
from seamtap.proxy.listener import Listener, bind
from seamtap.proxy.relay import Relay
from seamtap.proxy.runs import NamedRuns, Runs
from seamtap.proxy.settings import Settings
from seamtap.proxy.snapshots import ServerLog
from seamtap.recordings import names
from seamtap.recordings.logfile import require_writable_set
from seamtap.recordings.terminal import counted

_SNAPSHOT_SECONDS = 60


class Proxy:
    """A relay on a socket, with its log and index."""

    def __init__(self, settings: Settings, runs: Runs, listening: socket.socket, *, log_calls: bool) -> None:
        self.log = Log(log_calls)
        self.indexer = Indexer(settings.out, self.log.warn_once)
        self._relay = Relay(settings, runs, self.log, self.indexer)
        self.listener = Listener(self._relay.handle, listening)

    async def drain(self) -> None:
        self._relay.is_stopping = True
        await self.listener.drain()

    async def close(self) -> None:
        """Calls still in flight are cut off, and recorded as lost with the tokens they had reported."""
        self._relay.is_aborting = True
        await self.listener.close()
        self.indexer.close()
        self.log.close(1)


def stop_signals() -> asyncio.Queue[None]:
    """Gets an item for each SIGINT, SIGTERM or SIGHUP."""
    received: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as nohup asks
            asyncio.get_running_loop().add_signal_handler(number, received.put_nowait, None)
    return received


def _allow_many_connections() -> None:
    # Each stream takes two sockets and perhaps a file, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


async def _keep_house(server: ServerLog, listener: Listener, runs: NamedRuns) -> None:
    while True:
        await asyncio.sleep(_SNAPSHOT_SECONDS)
        runs.close_idle()
        # So that a proxy which is killed, or still running, can be reconciled up to its last quiet moment.
        if not listener.in_flight:
            await server.snapshot("between")


async def serve(
    settings: Settings,
    *,
    host: str = "127.0.0.1",
    port: int = 8800,
    labels: dict[str, str] | None = None,
    log_calls: bool = True,
    drain_seconds: float = 600,
    ready: Callable[[str], None] = lambda url: None,
) -> None:
    """Record until a signal comes, then let calls in flight finish. A second signal cuts them off."""
    _allow_many_connections()
    with bind(host, port) as listening:
        require_writable_set(settings.out)
        runs = NamedRuns(settings, labels or {})
        proxy = Proxy(settings, runs, listening, log_calls=log_calls)
        runs.warn, signals = proxy.log.warn, stop_signals()
        log_id = uuid.uuid4().hex
        server = ServerLog(settings, settings.out / names.SERVERS / f"{log_id}.jsonl", log_id)
        await server.snapshot("start")
        await proxy.listener.start()
        watching = asyncio.create_task(_keep_house(server, proxy.listener, runs))
        try:
            proxy.indexer.touch_all()
            gc.freeze()  # what was imported never becomes garbage, so no collection needs to visit it
            ready(proxy.listener.url)
            await signals.get()
            if proxy.listener.in_flight:
                proxy.log.warn(
                    f"stopping after {counted(proxy.listener.in_flight, 'call')} in flight; signal again to stop now"
                )
            waits = [asyncio.create_task(proxy.drain()), asyncio.create_task(signals.get())]
            await asyncio.wait(waits, timeout=drain_seconds, return_when=asyncio.FIRST_COMPLETED)
            for wait in waits:
                wait.cancel()
        finally:
            watching.cancel()
            await proxy.close()
            await runs.close()
            await server.snapshot("end")
