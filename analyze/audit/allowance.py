"""How much work a stranger's run may cause. A few kilobytes can describe gigabytes."""

from seamtap.recordings.blobs import blocks_of
from seamtap.recordings.codings import decode_body
from seamtap.recordings.errors import TooLarge
from seamtap.recordings.reader import Run
from seamtap.recordings.records import MAX_BODY_BYTES, Blob

# A run may unpack to, and have hashed, this many times its files' size.
MAX_UNPACKING = 200
MAX_HASHING = 5000
_FREE_BYTES = 300 << 20
_SUSPECT_RATIO = 100


class Bomb(TooLarge):
    pass


class Allowance:
    def __init__(self, run: Run, stored_bytes: int | None) -> None:
        self._folder = run.folder
        size = float("inf") if stored_bytes is None else stored_bytes
        self._unpacking, self._hashing = _FREE_BYTES + MAX_UNPACKING * size, _FREE_BYTES + MAX_HASHING * size

    def spend(self, unpacked: int = 0, hashed: int = 0) -> None:
        self._unpacking -= unpacked
        self._hashing -= hashed
        if self._unpacking < 0 or self._hashing < 0:
            raise Bomb(f"{self._folder} unpacks to far more than a recording of its size could: it is a bomb")

    def unpack(self, blob: Blob) -> bytes:
        if isinstance(blob, str):
            return blob.encode()
        blocks, size = [], 0
        for block in blocks_of(blob):
            size += len(block)
            self._spend_on(block, size > _SUSPECT_RATIO * len(blob.gzip))
            blocks.append(block)
        return b"".join(blocks)

    def decode(self, body: bytes, coding: str) -> bytes:
        try:
            decoded = decode_body(body, coding, MAX_BODY_BYTES)
        except TooLarge:
            self.spend(MAX_BODY_BYTES)
            raise
        self._spend_on(decoded, len(decoded) > _SUSPECT_RATIO * len(body))
        return decoded

    def _spend_on(self, data: bytes, is_suspect: bool) -> None:
        # Each event and each JSON value costs far more to parse than its bytes.
        self.spend(len(data) + (sum(map(data.count, b"\n\r,[")) * 50 if is_suspect else 0))
