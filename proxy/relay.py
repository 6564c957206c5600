"""The request half of a call: admit it, edit it, record it. Only then is it forwarded."""

import time
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from aiohttp import web

from seamtap.proxy import budgets, routing
from seamtap.proxy.background import Indexer, Log
from seamtap.proxy.delivery import Delivery, Sent
from seamtap.proxy.exchange import Exchange
from seamtap.proxy.identity import VllmProbe
from seamtap.proxy.injection import ask_for_usage
from seamtap.proxy.listener import refusal_response
from seamtap.proxy.live import LARGE_BYTES, LiveRun, off_the_loop
from seamtap.proxy.refusals import Refusal, cannot_record
from seamtap.proxy.rewriting import with_nudge, within_budget
from seamtap.proxy.runs import Runs
from seamtap.proxy.settings import Settings
from seamtap.proxy.uploads import Upload, Uploads
from seamtap.proxy.upstream import Upstream
from seamtap.recordings import jsonspans
from seamtap.recordings.codings import decode_body, is_identity
from seamtap.recordings.dialects import api_of
from seamtap.recordings.errors import SeamtapError, TooLarge
from seamtap.recordings.jsonspans import Member
from seamtap.recordings.meter import request_fields
from seamtap.recordings.pool import CutBody
from seamtap.recordings.records import Api, Limit, Request, Response, now
from seamtap.recordings.redact import safe_headers, safe_target

_NOT_FORWARDED = frozenset(("host", "content-length", "expect", routing.RUN_HEADER))


class _Cut(NamedTuple):
    stored: CutBody
    plain: bytes  # without any content coding
    members: dict[str, Member]


def _too_large(error: TooLarge) -> Refusal:
    return Refusal(413, "request_too_large", f"{error} (--max-body-mb)")


class Relay:
    def __init__(self, settings: Settings, runs: Runs, log: Log, indexer: Indexer) -> None:
        self.is_stopping = False
        self.is_aborting = False
        self.upstream = Upstream(settings.upstream, settings.upstream_key, settings.upstream_ca)
        self.settings, self.log = settings, log
        self._runs, self._indexer = runs, indexer
        self._uploads = Uploads(settings.max_in_flight_bytes)
        self._probe = VllmProbe(self.upstream)
        # The proxy's own key is no business of the upstream's.
        self._not_forwarded = _NOT_FORWARDED | routing.KEY_HEADERS if settings.client_key else _NOT_FORWARDED

    async def handle(self, client: web.BaseRequest) -> web.StreamResponse:
        by_name = {name.lower(): value for name, value in client.headers.items()}
        upload, target = Upload(self._uploads, client), client.raw_path
        try:
            if self.settings.client_key:
                routing.require_key(by_name, self.settings.client_key)
            prefix, target = routing.split_prefix(target)
            name = self._runs.name_for(prefix, by_name)
            api, headers = api_of(client.method, target), safe_headers(by_name)
            call = Sent(Request(0, None, client.method, safe_target(target), api, headers, None))
            try:  # before its run is opened, so that an idle upload holds no file
                call.body = await upload.read(self.settings.max_body_bytes)
            except TooLarge as error:
                call.refusal = _too_large(error)
            try:
                try:
                    run = await self._runs.acquire(name)
                except (OSError, SeamtapError) as error:
                    raise cannot_record(error) from None
                return await self._relay(upload, by_name, run, call, target)
            finally:
                self._runs.release(name)
        except Refusal as refusal:
            self.log.warn(f"refused a call with {refusal.status}, unrecorded: {refusal.message}")
            return refusal_response(refusal, api_of(client.method, target))
        finally:
            upload.release()

    async def _relay(
        self, upload: Upload, by_name: Mapping[str, str], run: LiveRun, call: Sent, target: str
    ) -> web.StreamResponse:
        request, budget, client = call.request, self.settings.budget, upload.client
        headers = routing.end_to_end(client.headers.items(), by_name, self._not_forwarded)
        coding = by_name.get("content-encoding", "")
        is_large = len(call.body) > LARGE_BYTES or not is_identity(coding)
        cutting = partial(self._cut, run, call, coding)
        cut = None if call.refusal else await off_the_loop(cutting) if is_large else cutting()
        if cut and cut.plain is not call.body:
            upload.hold(len(cut.plain))
        if request.stream and self._probe.is_due and self._may_inject(request):
            await self._probe.ask(headers)
        try:
            if cut and budget.counts_tokens and request.api != "other":
                await run.reserve(call, budgets.most_usage(cut.plain, cut.members), budget)
            await run.write(partial(self._admit, run, call, cut), is_large, self.log.warn)
            del cut, cutting
            self._indexer.touch(run.writer.name)
            delivery = Delivery(
                self, client, run, Exchange(request, self.settings.max_body_bytes, time.monotonic), call
            )
            if call.refusal:
                return await delivery.refuse(call.refusal)
            if request.edits:
                headers = [header for header in headers if header[0].lower() != "content-encoding"]
            return await delivery.forward(target, headers, call.edited or call.body)
        finally:
            run.free(call)

    def _cut(self, run: LiveRun, call: Sent, coding: str) -> _Cut | None:
        """The work on a request that needs no turn at its run's file."""
        try:
            plain = decode_body(call.body, coding, self.settings.max_body_bytes)
        except TooLarge as error:
            call.refusal = _too_large(error)
            return None
        stored = run.writer.pool.cut(call.body)
        members = stored.shape.members if plain is call.body else jsonspans.members(plain) or {}
        call.request.model, call.request.stream = request_fields(plain, members)
        return _Cut(stored, plain, members)

    def _admit(self, run: LiveRun, call: Sent, cut: _Cut | None) -> None:
        """In one turn, so that concurrent calls cannot share a number, a pool entry or the last call of a budget."""
        request, writer = call.request, run.writer
        request.call = writer.next_call
        if cut:
            request.body = writer.pool.take(cut.stored)
            if run.watch:
                run.watch.request(request, writer.pool.unwritten)
            call.refusal = self._objection(run, request.api)
            edited = b"" if call.refusal else self._edit(run, request, cut.plain, cut.members)
            if request.edits:
                call.edited, request.forwarded = edited, writer.pool.store(edited)[0]
        request.time = now()
        writer.request(request)
        if run.watch:
            run.watch.recorded(request)

    def _edit(self, run: LiveRun, request: Request, body: bytes, members: dict[str, Member]) -> bytes:
        """Apply the seams, then the usage options. Each edit is named in `request.edits`."""
        budget = self.settings.seams.context_budget
        if request.api in ("chat", "responses", "messages"):
            if run.watch and run.watch.should_nudge(request.call) and (nudged := with_nudge(body, members)):
                body, members = nudged, jsonspans.members(nudged) or {}
                request.edits.append("stall_nudge")
            if budget and (shortened := within_budget(body, members, budget)):
                body, members = shortened, jsonspans.members(shortened) or {}
                request.edits.append("context_budget")
        if request.stream and self._may_inject(request) and (edit := ask_for_usage(body, members, self._probe.is_vllm)):
            body = edit.body
            request.edits += edit.added
        return body

    def _may_inject(self, request: Request) -> bool:
        return self.settings.inject_usage and request.api in ("chat", "completions")

    def _objection(self, run: LiveRun, api: Api) -> Refusal | None:
        if self.is_stopping:
            return Refusal(503, "shutting_down", "the proxy is shutting down")
        budget = self.settings.budget
        if api != "other" and (limit := budget.spent(run.writer.tally, run.reported() if budget.counts_tokens else ())):
            return Refusal(self.settings.refusal_status, "budget_exceeded", budgets.explain(limit), limit)
        if api != "other" and run.watch and (stall := run.watch.stop()):
            where = f"{stall.kind.replace('_', ' ')} in calls {stall.first_call} to {stall.last_call}"
            limit = Limit("stall_stop", len(stall.steps), len(stall.steps))
            return Refusal(
                self.settings.refusal_status, "stalled", f"this run has stalled: {where} (--seam stall_stop)", limit
            )
        return None

    def recorded(self, run: str, request: Request, response: Response) -> None:
        self._indexer.touch(run)
        self.log.call(run, request, response)
        if response.usage == "final" or request.api == "other":
            return
        if request.edits and response.status in (400, 422) and "stream_options" in (response.error or ""):
            self.log.warn_once("the upstream rejects the stream_options that seamtap adds; use --no-inject-usage")
        if response.status == 200 and response.usage == "unknown" and self.settings.budget.counts_tokens:
            self.log.warn_once("a call ended without token counts, so the token budget did not count it")
