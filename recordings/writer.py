"""Writing a run."""

import uuid
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from seamtap.recordings import names
from seamtap.recordings.logfile import LogFile, make_private_folder, sync_folder
from seamtap.recordings.pool import Pool, StemCache
from seamtap.recordings.records import (
    End,
    Event,
    Evidence,
    Grade,
    Late,
    Patch,
    Record,
    Request,
    Response,
    Start,
    Stated,
    now,
)
from seamtap.recordings.tally import Tally


class RunWriter:
    """Creates or continues one run. While it is open, no other process can write that run."""

    def __init__(
        self,
        root: Path,
        name: str,
        *,
        evidence: Evidence = "observed",
        fsync: bool = False,
        stems: StemCache | None = None,
        run_id: str | None = None,
    ) -> None:
        self.name = names.require_run_name(name)
        self.folder = root / name
        self.pool = Pool(stems)
        self.tally = Tally()
        self.next_call = 1
        self._evidence, self._fsync = evidence, fsync
        make_private_folder(root)
        make_private_folder(self.folder)
        self._wire = LogFile(self.folder / names.WIRE, "wire", run_id or uuid.uuid4().hex, evidence, self._restore)

    @property
    def run_id(self) -> str:
        return self._wire.run_id

    def _restore(self, record: Record) -> None:
        self.tally.add(record)
        if isinstance(record, Request):
            self.pool.restore(record.pool)
            self.next_call = record.call + 1

    def start(self, labels: dict[str, str], config: dict[str, Any]) -> None:
        """State the labels and configuration, unless they are those already in force."""
        earlier: list[Record] = []
        with self._run_log(earlier) as log:
            last = next((record for record in reversed(earlier) if isinstance(record, Start)), None)
            if last is None or (last.labels, last.config) != (labels, config):
                self._store(log, Start(now(), labels, config))

    def note(self, *records: End | Event | Stated | Patch) -> None:
        with self._run_log([]) as log:
            for record in records:
                self._store(log, record)

    def grade(self, grader: str, resolved: bool | None, details: dict[str, Any] | None = None) -> None:
        self.attest(Grade(now(), grader, resolved, details=details or {}))

    def attest(self, grade: Grade, evidence: Evidence = "graded") -> str:
        """Add a grade file, and return its seal. An earlier grade stays, and the later one counts."""
        taken = [int(path.stem[6:]) for path in self.folder.glob(names.GRADES) if path.stem[6:].isdecimal()]
        path = self.folder / f"grade-{max(taken, default=0) + 1:04d}.jsonl"
        with LogFile(path, "grade", self._wire.run_id, evidence) as log:
            self._store(log, replace(grade, wire=self._wire.chain))
            return log.chain

    def _run_log(self, earlier: list[Record]) -> LogFile:
        evidence: Evidence = "imported" if self._evidence == "imported" else "claimed"
        return LogFile(self.folder / names.RUN, "run", self._wire.run_id, evidence, earlier.append)

    def _store(self, log: LogFile, record: Record) -> None:
        log.append(record)
        if self._fsync:
            log.sync()
            sync_folder(self.folder)
            sync_folder(self.folder.parent)

    def request(self, record: Request) -> None:
        """Write a request whose bodies came from `self.pool`, with the slices they added."""
        record.pool = self.pool.unwritten
        try:
            self._wire.append(record)
        except BaseException:
            self.pool.roll_back()
            raise
        self.pool.commit()
        self.tally.add(record)
        self.next_call = record.call + 1

    def response(self, record: Response | Late) -> None:
        self.tally.add(record)  # the tokens were spent even if the write fails
        self._wire.append(record)

    def sync(self) -> None:
        self._wire.sync()

    def close(self) -> None:
        self._wire.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
