"""One append-only, hash-chained file on disk."""

import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Self

from seamtap import __version__
from seamtap.recordings.chain import SEAL_SIZE, TEAR_MARK, ChainReader, seal, stated_link, vouch_for
from seamtap.recordings.errors import DamagedRecording, RunLocked, SeamtapError
from seamtap.recordings.names import WIRE
from seamtap.recordings.records import FORMAT, Evidence, FileKind, Header, Record, now

MAX_LINE_BYTES = 1 << 30
_USUAL_LINE_BYTES = 16 << 20


def lines_of(file: IO[bytes]) -> Iterator[bytes]:
    while line := file.readline(_USUAL_LINE_BYTES):
        if len(line) == _USUAL_LINE_BYTES and not line.endswith(b"\n"):
            line += file.read(_rest_of_line(file))
        yield line
        if not line.endswith(b"\n"):
            return  # a writer may be half way through this line; its other half is no line of its own


def _rest_of_line(file: IO[bytes]) -> int:
    """Measured before it is read, so that a line with no end is refused without being held."""
    start, size = file.tell(), 0
    while piece := file.readline(1 << 20):
        size += len(piece)
        if size + _USUAL_LINE_BYTES > MAX_LINE_BYTES:
            raise DamagedRecording(f"{file.name} has a line of over {MAX_LINE_BYTES >> 20} MB")
        if piece.endswith(b"\n"):
            break
    file.seek(start)
    return size


def read_records(path: Path, reader: ChainReader) -> Iterator[Record]:
    """The records of `path` from the reader's position on."""
    with path.open("rb", buffering=1 << 18) as file:
        file.seek(reader.position.offset)
        yield from reader.read(lines_of(file))


def make_private_folder(folder: Path) -> None:
    """Recordings hold source code. A folder that already exists keeps the mode its owner gave it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def require_writable_set(root: Path) -> None:
    """Create the folder that runs go into, or say why not, before any agent is started."""
    if (root / WIRE).exists():
        raise SeamtapError(f"{root} is one run's folder; give the folder that holds the runs")
    try:
        make_private_folder(root)
    except OSError as error:
        why = "it is a file" if root.is_file() else error.strerror
        raise SeamtapError(f"cannot record into {root}: {why}") from None
    if not os.access(root, os.W_OK | os.X_OK):
        raise SeamtapError(f"cannot record into {root}: it is not writable")


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def release(descriptor: int) -> None:
    """Closing alone would leave the lock with any child that another thread is just starting."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


class LogFile:
    """The one writer of a file. It creates the file, or continues it after passing its records to `replay`.

    Writers that `take_turns` each hold the file for a moment: one waits for the lock, and reads only the last seal.
    """

    def __init__(
        self,
        path: Path,
        kind: FileKind,
        run_id: str,
        evidence: Evidence,
        replay: Callable[[Record], None] = lambda record: None,
        *,
        take_turns: bool = False,
    ) -> None:
        self.path = path
        self.run_id = run_id
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            self._lock(take_turns)
            if take_turns and (chain := self._last_seal()):
                self.chain, self._torn = chain, b""
                return
            reader = ChainReader(str(path))
            for record in read_records(path, reader):
                if isinstance(record, Header):
                    self.run_id = record.id
                replay(record)
            self.chain = reader.position.chain
            self._torn = bytes(reader.tail)
            if not reader.position.has_header:
                self.append(Header(FORMAT, kind, path.parent.name, run_id, evidence, now(), __version__))
        except BaseException:
            self.close()
            raise

    def _last_seal(self) -> str | None:
        size = os.fstat(self._descriptor).st_size
        return stated_link(os.pread(self._descriptor, SEAL_SIZE, max(size - SEAL_SIZE, 0)))

    def _lock(self, waits: bool) -> None:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        except BlockingIOError:
            raise RunLocked(f"{self.path} is locked: another process is recording this run") from None

    def append(self, record: Record) -> None:
        """Hand one line to the kernel. After an OSError the record is not stored, and the file stays usable."""
        if self._torn:
            if not self._torn.endswith(TEAR_MARK):
                self._write(TEAR_MARK)
                self._torn += TEAR_MARK
            self._write_line(vouch_for(self._torn))
            self._torn = b""
        self._write_line(record)

    def _write_line(self, record: Record) -> None:
        line, chain = seal(record, self.chain)
        self._write(line)
        self.chain = chain

    def _write(self, data: bytes) -> None:
        written = 0
        try:
            while written < len(data):
                written += os.write(self._descriptor, data[written:])
        except OSError:
            self._torn += data[:written]
            raise

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        release(self._descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
