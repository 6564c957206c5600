"""Recordings made without a network, through the same writer and meter as the proxy's."""

import itertools
import json

from seamtap.proxy.exchange import Exchange
from seamtap.recordings.chain import SEAL_SIZE, link
from seamtap.recordings.dialects import api_of
from seamtap.recordings.meter import request_fields
from seamtap.recordings.records import Request, now
from seamtap.recordings.writer import RunWriter
from tests.support import CHAT, ask, completion


def as_bytes(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


def add_call(writer, request, response, path=CHAT, status=200, end="finished", headers=None, seconds=0.1):
    """`response` is None for a call that was lost."""
    body = as_bytes(request)
    stored, members = writer.pool.store(body)
    record = Request(writer.next_call, now(), "POST", path, api_of("POST", path), headers or {}, stored)
    record.model, record.stream = request_fields(body, members)
    writer.request(record)
    if response is not None:
        response = as_bytes(response)
        exchange = Exchange(record, 1 << 27, itertools.count(0, seconds).__next__)
        is_stream = response.startswith((b"data:", b"event:"))
        exchange.begin(status, {"content-type": "text/event-stream" if is_stream else "application/json"})
        exchange.feed(response)
        exchange.flush()
        writer.response(exchange.record(end))


def make_run(root, name, tokens=((10, 2),), resolved=None, seconds=0.1, **labels):
    """A run with a call for each (prompt, completion) in `tokens`, and a lost call for each None."""
    with RunWriter(root, name) as writer:
        writer.start(labels, {})
        for number, pair in enumerate(tokens):
            add_call(writer, ask(f"turn {number}"), pair and completion("hello", *pair), seconds=seconds)
        if resolved is not None:
            writer.grade("test", resolved, {})
    return root / name


def reseal(path, change):
    """Edit a file as a careful forger would: `change` maps its list of lines, and the chain is computed anew."""
    chain, sealed = "", []
    for line in change(path.read_bytes().splitlines(keepends=True)):
        chain = link(chain, line[:-SEAL_SIZE])
        sealed.append(line[:-SEAL_SIZE] + b',"chain":"%b"}\n' % chain.encode())
    path.write_bytes(b"".join(sealed))
