"""The runs that a proxy has open."""

import asyncio
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from seamtap.proxy.live import LiveRun, off_the_loop
from seamtap.proxy.refusals import Refusal
from seamtap.proxy.routing import run_name, same_secret
from seamtap.proxy.seams import Seams
from seamtap.proxy.settings import Settings
from seamtap.recordings.pool import StemCache
from seamtap.recordings.writer import RunWriter, starting_afresh

MAX_IDLE_RUNS = 128
IDLE_SECONDS = 600  # after which a run is let go, so that it can be compressed


class Runs(Protocol):
    def name_for(self, prefix: str | None, headers: Mapping[str, str]) -> str: ...

    async def acquire(self, name: str) -> LiveRun: ...

    def release(self, name: str) -> None:
        """Follows each `acquire`, also one that failed."""


class OneRun:
    """A single run behind a URL that cannot be guessed, so an agent cannot rename its way out of its budget."""

    def __init__(self, writer: RunWriter, seams: Seams) -> None:
        self.token = secrets.token_hex(16)
        self._run = LiveRun.of(writer, seams)

    def name_for(self, prefix: str | None, headers: Mapping[str, str]) -> str:
        if not same_secret(prefix or "", self.token):
            raise Refusal(404, "unknown_run", "this proxy serves one run, at the base URL given to its command")
        return self._run.writer.name

    async def acquire(self, name: str) -> LiveRun:
        return self._run

    def release(self, name: str) -> None:
        pass


@dataclass
class _Slot:
    opening: asyncio.Future[LiveRun]
    users: int = 0


class NamedRuns:
    """Runs that clients name. Those idle longest are closed, and read back from disk if they return."""

    def __init__(self, settings: Settings, labels: dict[str, str]) -> None:
        self._settings, self._labels = settings, labels
        self._slots: dict[str, _Slot] = {}
        self._idle: OrderedDict[str, float] = OrderedDict()  # since when
        self._stems = StemCache()
        self.warn: Callable[[str], None] = lambda message: None

    def name_for(self, prefix: str | None, headers: Mapping[str, str]) -> str:
        return run_name(prefix, headers)

    async def acquire(self, name: str) -> LiveRun:
        slot = self._slots.get(name)
        if slot is None:
            # In a thread, since continuing a long run means reading it.
            slot = self._slots[name] = _Slot(off_the_loop(partial(self._open, name)))
            slot.opening.add_done_callback(lambda _: self._retire(name))
        slot.users += 1
        self._idle.pop(name, None)
        return slot.opening.result() if slot.opening.done() else await asyncio.shield(slot.opening)

    def release(self, name: str) -> None:
        self._slots[name].users -= 1
        self._retire(name)

    def _open(self, name: str) -> LiveRun:
        opened: list[LiveRun] = []
        if warning := starting_afresh(self._settings.out / name, lambda: opened.append(self._continue(name))):
            self.warn(warning)
        return opened[0]

    def _continue(self, name: str) -> LiveRun:
        writer = RunWriter(self._settings.out, name, fsync=self._settings.fsync, stems=self._stems)
        try:
            writer.start(self._labels, self._settings.recorded())
            return LiveRun.of(writer, self._settings.seams)
        except BaseException:
            writer.close()
            raise

    def _retire(self, name: str) -> None:
        slot = self._slots.get(name)
        if slot is None or slot.users or not slot.opening.done():
            return
        if slot.opening.exception():
            del self._slots[name]
            return
        self._idle[name] = time.monotonic()
        if len(self._idle) > MAX_IDLE_RUNS:
            self.close_idle()

    def close_idle(self) -> None:
        long_ago = time.monotonic() - IDLE_SECONDS
        while len(self._idle) > MAX_IDLE_RUNS or next(iter(self._idle.values()), long_ago) < long_ago:
            self._slots.pop(self._idle.popitem(last=False)[0]).opening.result().writer.close()

    async def close(self) -> None:
        slots, self._slots = self._slots, {}
        for run in await asyncio.gather(*(slot.opening for slot in slots.values()), return_exceptions=True):
            if isinstance(run, LiveRun):
                run.writer.close()
