"""Where the reading of a long, growing run stopped, so that the next reading takes only what is new.

A bookmark is a pickle in the user's own cache folder. It holds while the file still starts with the bytes that it was
made from. Whatever goes wrong with one, the run is read whole.
"""

import contextlib
import gc
import hashlib
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from seamtap.analyze.behaviour.letting_go import GONE, TextIsGone
from seamtap.analyze.behaviour.stalls import Thresholds
from seamtap.analyze.behaviour.threads import Threader
from seamtap.analyze.behaviour.trace import concluded, follow, trace
from seamtap.analyze.sets.cache import cache_folder, metric_version
from seamtap.analyze.summary import Summary, summary_of
from seamtap.recordings import names
from seamtap.recordings.logfile import make_private_folder
from seamtap.recordings.reader import Run, evidence_files, folder_name, read_on, read_run

LONG_BYTES = 8 << 20  # a shorter run is read in under a second
EVERY_CALLS = 200  # new ones, after which the bookmark is moved
RECENT_CALLS = 100  # these may still be in flight, so they are followed anew each time
_GROWING_SECONDS = 24 * 3600


class _Head(NamedTuple):
    wire: str
    version: str
    size: int
    digest: str


@dataclass
class _Reading:
    run: Run
    threader: Threader
    followed: int = 0  # calls

    def unanswered(self) -> int:
        return sum(call.response is None for call in self.run.calls[: self.followed])

    def move_on(self) -> None:
        run, before, self.followed = self.run, self.followed, len(self.run.calls) - RECENT_CALLS
        whole = follow(self.threader, run.calls[before : self.followed]).let_go()
        # Only a grade asks for an old one. Should it be missed, the run seems cut, and is read whole.
        graded = {grade.wire for grade in read_run(run.folder, calls=False).grades}
        recent = run.calls[self.followed].line
        run.wire_chains = {chain: line for chain, line in run.wire_chains.items() if line >= recent or chain in graded}
        pool = run.calls[0].pool
        old = len(pool) - sum(len(call.request.pool) for call in run.calls[self.followed :])
        pool[:old] = [GONE] * old
        for call in run.calls[: self.followed]:
            request, response = call.request, call.response
            request.pool = GONE
            if call.number not in whole:
                request.headers = request.body = request.forwarded = GONE
            if response and call.number not in whole:
                response.headers = response.body = response.reply = GONE


def _is_growing(wire: Path) -> bool:
    try:
        status = wire.stat()
    except OSError:
        return False
    return status.st_size >= LONG_BYTES and time.time() - status.st_mtime < _GROWING_SECONDS


def is_worth_a_bookmark(folder: Path) -> bool:
    """A trial's rules read every command that it ran, so nothing of one could be let go."""
    if not _is_growing(folder / names.WIRE):
        return False
    run = read_run(folder, calls=False)
    return run.end is None and run.evidence == "observed" and not {"study", "digest"} & run.config.keys()


def _place(folder: Path) -> Path:
    return cache_folder() / "bookmarks" / hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()


def drop(folder: Path) -> None:
    """A bookmark quotes its run."""
    with contextlib.suppress(OSError):
        _place(folder).unlink()


def drop_stale() -> None:
    for place in (cache_folder() / "bookmarks").glob("*"):
        with contextlib.suppress(OSError), place.open("rb") as file:
            try:
                is_stale = not _is_growing(Path(pickle.load(file)[0]))
            except Exception:
                is_stale = True
            if is_stale:
                place.unlink()


def _digest(wire: Path, size: int) -> str:
    digest = xxh3_128()
    with wire.open("rb", buffering=0) as file:
        while size and (block := file.read(min(size, 1 << 20))):
            digest.update(block)
            size -= len(block)
    return digest.hexdigest()


def _load(folder: Path, version: str) -> _Reading | None:
    with contextlib.suppress(Exception), _place(folder).open("rb") as file:
        head = _Head(*pickle.load(file))
        if head.version == version and _digest(folder / names.WIRE, head.size) == head.digest:
            reading: _Reading = pickle.load(file)
            return reading
    return None


def _store(reading: _Reading, version: str) -> None:
    place, wire = _place(reading.run.folder), reading.run.folder.resolve() / names.WIRE
    size = reading.run.positions[names.WIRE].offset
    with contextlib.suppress(OSError):
        make_private_folder(place.parent.parent)
        make_private_folder(place.parent)
        with tempfile.NamedTemporaryFile(dir=place.parent, delete=False) as file:
            pickle.dump(tuple(_Head(str(wire), version, size, _digest(wire, size))), file)
            pickle.dump(reading, file, pickle.HIGHEST_PROTOCOL)
        os.replace(file.name, place)


def _go_on(reading: _Reading, version: str) -> tuple[str, Summary]:
    run, unanswered, warnings = reading.run, reading.unanswered(), len(reading.run.warnings)
    read_on(run, [names.WIRE])
    if reading.unanswered() != unanswered:
        raise TextIsGone  # a call that had been followed as lost was only slow
    is_torn = any("last line is torn" in each for each in run.warnings[warnings:])
    if len(run.calls) - RECENT_CALLS - reading.followed >= EVERY_CALLS and not is_torn:
        reading.move_on()
        _store(reading, version)
    read_on(run, [path.name for path in evidence_files(run.folder) if path.name != names.WIRE])
    if run.is_cut:
        raise TextIsGone
    threader = follow(reading.threader, run.calls[reading.followed :])
    return repr(run.seals), summary_of(run, concluded(run, threader))


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """All that is loaded lives to the end, and searching it for garbage would double the time."""
    was_enabled = gc.isenabled()
    gc.collect()  # what the reading before this one left
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # which makes it all old at once, and so spares it the next search too
        if was_enabled:
            gc.enable()


def summarize_growing(folder: Path, thresholds: Thresholds) -> tuple[str, Summary]:
    """The run's digest and summary, as reading it whole gives them."""
    version = repr((metric_version(), sys.version, thresholds, str(folder)))
    with _uncollected():
        fresh = _Reading(Run(folder_name(folder), folder), Threader(thresholds))
        for reading in filter(None, (_load(folder, version), fresh)):
            with contextlib.suppress(TextIsGone, TypeError):  # the second is how a library refuses what is gone
                return _go_on(reading, version)
        drop(folder)
        run = read_run(folder)
        return repr(run.seals), summary_of(run, trace(run, thresholds))
