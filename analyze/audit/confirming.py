"""The quick way to find that a response's body gives its recorded fields, as nearly every one does.

It can only confirm. Any other response is read again event by event, and only that reading makes a finding.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from seamtap.analyze.audit.allowance import Allowance
from seamtap.recordings.codings import is_identity
from seamtap.recordings.dialects import METER_VERSION, METERS, api_of
from seamtap.recordings.dialects.condensing import SHORTCUTS
from seamtap.recordings.errors import DamagedRecording
from seamtap.recordings.meter import Meter
from seamtap.recordings.reader import Call
from seamtap.recordings.records import Response
from seamtap.recordings.sse import ServerEvent

_BATCH_CALLS = 64
_BATCH_BYTES = 128 << 10  # as stored, which bounds what their events take in memory


class _Reading(NamedTuple):
    response: Response
    meters: list[Meter]  # the one that it states, and today's
    events: list[ServerEvent]  # which they have yet to read


def confirmed_responses(calls: list[Call], allowance: Allowance) -> Iterator[tuple[Call, bool]]:
    """Each call, and whether both the meter that it states and today's read its response as it was recorded."""
    for batch in _batches(calls):
        # One kind of work at a time, which a processor does a good deal faster than all of them in turn.
        readings = [reading for call in batch if (reading := _begun(call, allowance))]
        for _, meters, events in readings:
            for meter in meters:
                meter.read(events)
        confirmed = {
            response.call for response, meters, _ in readings if not any(each.mismatches(response) for each in meters)
        }
        yield from [(call, call.number in confirmed) for call in batch]


def _batches(calls: list[Call]) -> Iterator[list[Call]]:
    start = size = 0
    for end, call in enumerate(calls, 1):
        body = call.response.body if call.response else ""
        size += len(body if isinstance(body, str) else body.gzip)
        if size >= _BATCH_BYTES or end - start == _BATCH_CALLS or end == len(calls):
            yield calls[start:end]
            start, size = end, 0


def _begun(call: Call, allowance: Allowance) -> _Reading | None:
    request, response = call.request, call.response
    if not (
        response
        and response.meter in METERS
        and not response.settles
        and is_identity(response.headers.get("content-encoding", ""))
        and request.api == api_of(request.method, request.path)
    ):
        return None
    meters = [
        Meter(request.api, response.status, response.headers, version=version)
        for version in {response.meter, METER_VERSION}
    ]
    with contextlib.suppress(DamagedRecording):
        if not meters[0].is_stream:
            body = allowance.unpack(response.body)
            for meter in meters:
                meter.feed(body)
                meter.flush()
            return _Reading(response, meters, [])
        if request.api in SHORTCUTS and (events := SHORTCUTS[request.api](allowance.unpack(response.body))):
            return _Reading(response, meters, events)
    return None
