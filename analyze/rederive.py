"""Deriving a run's plain fields again from its raw bodies, so that none of them has to be taken on trust."""

from collections.abc import Iterator

import msgspec

from seamtap.recordings import jsonspans
from seamtap.recordings.blobs import unpack
from seamtap.recordings.codings import decode_body
from seamtap.recordings.dialects import api_of
from seamtap.recordings.errors import SeamtapError
from seamtap.recordings.meter import Meter, request_fields
from seamtap.recordings.reader import Call, Run
from seamtap.recordings.records import MAX_BODY_BYTES


def contradictions(run: Run) -> Iterator[tuple[int, str]]:
    """Each line of wire.jsonl that its own bodies contradict, and how."""
    for call in run.calls:
        for line, check in ((call.line, _request), (call.response_line, _response)):
            if line is None:
                continue
            try:
                for name, stored, derived in check(call):
                    if stored != derived:
                        yield (
                            line,
                            f"call {call.number}: {name} is {_brief(stored)}, but its body gives {_brief(derived)}",
                        )
            except SeamtapError as error:
                yield line, f"call {call.number}: {error}"


def _request(call: Call) -> Iterator[tuple[str, object, object]]:
    request = call.request
    body = decode_body(call.request_body(), request.headers.get("content-encoding", ""), MAX_BODY_BYTES)
    if request.forwarded:
        call.forwarded_body()
    yield "api", request.api, api_of(request.method, request.path)
    model, stream = request_fields(body, jsonspans.members(body) or {})
    yield "model", request.model, model
    yield "stream", request.stream, stream


def _response(call: Call) -> Iterator[tuple[str, object, object]]:
    response = call.response
    assert response
    meter = Meter(call.request.api, response.status, response.headers)
    try:
        meter.feed(unpack(response.body))
    except SeamtapError:
        if response.end != "too_large":
            raise
    meter.flush()
    for name, derived in meter.fields(response.end).items():
        yield name, getattr(response, name), derived


def _brief(value: object) -> str:
    text = msgspec.json.encode(value).decode()
    return text if len(text) <= 120 else text[:117] + "..."
