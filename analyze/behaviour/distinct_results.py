"""Which results are the same, once their durations, times and ids are masked."""

import re
import string

from xxhash import xxh3_64_intdigest

from seamtap.analyze.behaviour.steps import Step

_NUMBER = re.compile(r"[0-9]+")
_START, _START_MARKS = 600, 24
_MASKABLE = (string.ascii_letters + string.digits + "_.,:+-/# ").encode() + bytes(range(128, 256))


def fingerprint(data: bytes) -> int:
    """Unlike `hash`, it is the same in the next process, which may go on from this one's bookmark."""
    return xxh3_64_intdigest(data)


def fingerprint_of(text: str) -> int:
    return xxh3_64_intdigest(text.encode("utf-8", "surrogatepass"))


def _masked(step: Step) -> int:
    # No list of masks is complete, and a command that fails again with other numbers has still failed again.
    stable = step.stable_result or ""
    return fingerprint_of(_NUMBER.sub("#", stable) if step.failed else stable)


def _shape_of(text: str) -> bytes:
    return text.encode("utf-8", "replace").translate(None, _MASKABLE)


class DistinctResults:
    """Masking is slow, so only results with the same lines and punctuation are masked and compared."""

    def __init__(self) -> None:
        self._first: dict[int, Step] = {}
        self._first_masked: dict[int, int] = {}

    def firsts(self) -> list[Step]:
        """The steps whose results a later one may be compared with."""
        return list(self._first.values())

    def number(self, step: Step) -> int:
        """The same for two steps with the same result."""
        if step.result is None:
            return 0
        start = _shape_of(step.result[:_START])[:_START_MARKS]  # which is enough to tell most apart
        if len(start) < _START_MARKS:
            start = _shape_of(step.result)[:_START_MARKS]
        first = self._first.setdefault(shape := fingerprint(start), step)
        if first is not step and (whole := _shape_of(step.result)) != _shape_of(first.result or ""):
            first = self._first.setdefault(shape := fingerprint(b"#" + whole), step)
        if first is step or (first.result, first.kind, first.failed) == (step.result, step.kind, step.failed):
            return shape
        if shape not in self._first_masked:
            self._first_masked[shape] = _masked(first)
        masked = _masked(step)
        return shape if masked == self._first_masked[shape] else hash((shape, masked))
