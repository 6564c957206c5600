"""Seams in the proxy, so that an agent can be ablated unmodified. All are off unless asked for."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from msgspec.structs import replace

from seamtap.analyze.behaviour.stalls import Stall, Thresholds
from seamtap.analyze.behaviour.threads import Threader
from seamtap.analyze.behaviour.trace import is_conversation
from seamtap.analyze.facts.seams import PROXY_SEAMS
from seamtap.recordings.errors import WrongUsage
from seamtap.recordings.reader import Call, Run
from seamtap.recordings.records import Blob, Request, Response

NUDGED_STEPS = 2  # how far a stall may go on after its nudge, when both stall seams are on


@dataclass(frozen=True, kw_only=True)
class Seams:
    context_budget: int | None = None
    stall_nudge: bool = False
    stall_stop: bool = False
    thresholds: Thresholds = field(default_factory=Thresholds)

    @classmethod
    def parse(cls, given: Iterable[str], thresholds: Thresholds) -> Self:
        chosen: dict[str, Any] = {}
        for text in given:
            name, equals, value = text.partition("=")
            if name == "context_budget" and value.isascii() and value.isdecimal() and len(value) < 12 and int(value):
                chosen[name] = int(value)
            elif name in ("stall_nudge", "stall_stop") and not equals:
                chosen[name] = True
            else:
                raise WrongUsage(f"--seam takes context_budget=TOKENS, stall_nudge or stall_stop, not {text!r}")
        return cls(**chosen, thresholds=thresholds)

    @property
    def watch_stalls(self) -> bool:
        return self.stall_nudge or self.stall_stop

    def recorded(self) -> dict[str, Any]:
        active = {name: getattr(self, name) for name in PROXY_SEAMS if getattr(self, name)}
        return ({"seams": active} if active else {}) | ({"stall": asdict(self.thresholds)} if self.watch_stalls else {})


class StallWatch:
    """Follows a live run with the analyzer's own threads and rules, starting from what is already recorded."""

    def __init__(self, seams: Seams, recorded: Run) -> None:
        self._seams, self._threader = seams, Threader(seams.thresholds)
        self._pool: list[Blob] = recorded.calls[0].pool if recorded.calls else []
        self._committed = len(self._pool)
        self._stalls: list[Stall] = []
        for call in filter(is_conversation, recorded.calls):
            self._stalls += self._threader.request(call)
            self._threader.response(call)

    def request(self, request: Request, unwritten: list[Blob]) -> None:
        """Take a request before it is recorded, with the slices that it adds to the pool."""
        self._pool[self._committed :] = unwritten
        if is_conversation(call := Call(request, self._pool, line=0)):
            self._stalls += self._threader.request(call)

    def recorded(self, request: Request) -> None:
        self._pool[self._committed :] = request.pool
        self._committed = len(self._pool)

    def response(self, response: Response) -> None:
        if turn := self._threader.turns.get(response.call):
            turn.call.response = replace(response, body="")
            self._threader.response(turn.call)

    def stop(self) -> Stall | None:
        """The stall for which this run is stopped, from now on."""
        for stall in self._stalls if self._seams.stall_stop else ():
            after_nudge = {step.call for step in stall.steps if step.call >= (stall.stop_at or 0)}
            if not self._seams.stall_nudge or len(after_nudge) >= NUDGED_STEPS:
                return stall
        return None

    def should_nudge(self, call: int) -> bool:
        """An agent's history never has the nudge, so it is repeated for as long as the stall lasts."""
        turn = self._threader.turns.get(call)
        return self._seams.stall_nudge and turn is not None and turn.thread.detector.ongoing is not None
