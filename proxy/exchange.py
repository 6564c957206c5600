"""One call's response, without I/O: the server's bytes in; the client's bytes and the record out."""

from collections.abc import Callable, Mapping

from seamtap.proxy.injection import CONTINUOUS, INCLUDE, UsageRemover
from seamtap.recordings.blobs import BlobBuilder
from seamtap.recordings.codings import is_identity
from seamtap.recordings.errors import TooLarge
from seamtap.recordings.meter import Meter
from seamtap.recordings.records import Ending, Late, Limit, Request, Response
from seamtap.recordings.redact import safe_headers
from seamtap.recordings.sse import ServerEvent


class Exchange:
    def __init__(self, request: Request, limit: int, clock: Callable[[], float]) -> None:
        self.request = request
        self.meter = Meter(request.api, None, {}, limit)
        self.is_recorded = False
        self.rewrites = False  # the client's bytes are not the server's
        self._limit, self._clock, self._started = limit, clock, clock()
        self._status: int | None = None
        self._headers: dict[str, str] = {}
        self._body = BlobBuilder()
        self._remover: UsageRemover | None = None
        self._by_event = False
        self._first_token: float | None = None
        self._last_byte: float | None = None

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        """`headers` has lower-case names."""
        self._status, self._headers = status, safe_headers(headers)
        self.meter = Meter(self.request.api, status, headers, self._limit)
        edits = self.request.edits
        self.rewrites = self.meter.is_stream and (INCLUDE in edits or CONTINUOUS in edits)
        self._remover = UsageRemover(edits) if self.rewrites else None
        self._by_event = self.rewrites or (self.meter.is_stream and is_identity(headers.get("content-encoding", "")))

    @property
    def is_closed(self) -> bool:
        """The stream's final event has come. A client takes it for the end, so it waits for the record."""
        return self.meter.dialect.closed

    @property
    def is_holding(self) -> bool:
        return self._remover is not None and self._remover.is_holding

    def feed(self, data: bytes) -> bytes:
        """Take bytes from the server. Returns those that are ready for the client."""
        if self._body.size + len(data) > self._limit:
            raise TooLarge(f"the body is over {self._limit:,} bytes")
        if not data:
            return b""
        self._body.add(data)
        events = self.meter.feed(data)
        self._last_byte = self._clock()
        if self._first_token is None and self.meter.dialect.has_output:
            self._first_token = self._last_byte
        return self._deliver(events) if self._by_event else data

    def release(self) -> bytes:
        """Stop waiting for a usage chunk."""
        return self._remover.release() if self._remover else b""

    def flush(self) -> bytes:
        """No more bytes will come. Returns what the client is still owed."""
        events = self.meter.flush()
        return self._deliver(events) + self.release() if self._by_event else b""

    def _deliver(self, events: list[ServerEvent]) -> bytes:
        if len(events) == 1:
            return self._remover.feed(events[0]) if self._remover else events[0].raw
        return b"".join(map(self._remover.feed, events) if self._remover else [event.raw for event in events])

    def record(self, end: Ending, cause: str | None = None, limit: Limit | None = None) -> Response:
        """The response record. Call `flush` first."""
        fields = self.meter.fields(end)
        if fields["outcome"] == "upstream_error" and end == "finished" and self._status == 200 and not fields["error"]:
            cause = "the stream ended before its final event"
        ended = self._last_byte if end == "finished" and self._last_byte is not None else self._clock()
        was_left = fields["outcome"] in ("client_aborted", "lost")
        body, self._body, self.is_recorded = self._body.blob(), BlobBuilder(), True
        return Response(
            call=self.request.call,
            status=self._status,
            end=end,
            latency_ms=self._elapsed_ms(ended),
            ttft_ms=None if self._first_token is None else self._elapsed_ms(self._first_token),
            silent_ms=round((ended - (self._last_byte or self._started)) * 1000, 1) if was_left else None,
            cause=cause,
            limit=limit,
            headers=self._headers,
            body=body,
            **fields,
        )

    def late(self) -> Late | None:
        """What came after `record`."""
        return Late(self.request.call, self._body.blob()) if self._body.size else None

    def _elapsed_ms(self, until: float) -> float:
        return round((until - self._started) * 1000, 1)
