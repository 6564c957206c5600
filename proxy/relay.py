"""The request half of a call: admit it, edit it, record it. Only then is it forwarded."""

import re
import time
from collections.abc import Mapping

from aiohttp import web

from seamtap.proxy import budgets, routing
from seamtap.proxy.background import Indexer, Log
from seamtap.proxy.delivery import Delivery, cannot_record
from seamtap.proxy.exchange import Exchange
from seamtap.proxy.identity import VllmProbe
from seamtap.proxy.injection import ask_for_usage
from seamtap.proxy.listener import read_body, refusal_response
from seamtap.proxy.refusals import Refusal
from seamtap.proxy.rewriting import with_nudge, within_budget
from seamtap.proxy.runs import LiveRun, Runs
from seamtap.proxy.settings import Settings
from seamtap.proxy.upstream import Upstream
from seamtap.recordings import jsonspans
from seamtap.recordings.codings import decode_body
from seamtap.recordings.dialects import api_of
from seamtap.recordings.errors import SeamtapError, TooLarge
from seamtap.recordings.jsonspans import Member
from seamtap.recordings.meter import request_fields
from seamtap.recordings.records import Api, Limit, Request, Response, now
from seamtap.recordings.redact import safe_headers, safe_target

_NOT_FORWARDED = frozenset(("host", "content-length", "expect", routing.RUN_HEADER))
_ASKS_FOR_STREAM = re.compile(rb'"stream"\s*:\s*true')


class Relay:
    def __init__(self, settings: Settings, runs: Runs, log: Log, indexer: Indexer) -> None:
        self.is_stopping = False
        self.is_aborting = False
        self.upstream = Upstream(settings.upstream, settings.upstream_key, settings.upstream_ca)
        self.settings, self.log = settings, log
        self._runs, self._indexer = runs, indexer
        self._probe = VllmProbe(self.upstream)
        # The proxy's own key is no business of the upstream's.
        self._not_forwarded = _NOT_FORWARDED | routing.KEY_HEADERS if settings.client_key else _NOT_FORWARDED

    async def handle(self, client: web.BaseRequest) -> web.StreamResponse:
        by_name = {name.lower(): value for name, value in client.headers.items()}
        api = api_of(client.method, client.raw_path)
        try:
            if self.settings.client_key:
                routing.require_key(by_name, self.settings.client_key)
            prefix, target = routing.split_prefix(client.raw_path)
            api = api_of(client.method, target)
            name = self._runs.name_for(prefix, by_name)
            try:
                try:
                    run = await self._runs.acquire(name)
                except (OSError, SeamtapError) as error:
                    raise cannot_record(error) from None
                return await self._relay(client, by_name, run, api, target)
            finally:
                self._runs.release(name)
        except Refusal as refusal:
            self.log.warn(f"refused a call with {refusal.status}, unrecorded: {refusal.message}")
            return refusal_response(refusal, api)

    async def _relay(
        self, client: web.BaseRequest, by_name: Mapping[str, str], run: LiveRun, api: Api, target: str
    ) -> web.StreamResponse:
        limit = self.settings.max_body_bytes
        headers = routing.end_to_end(client.headers.items(), by_name, self._not_forwarded)
        request = Request(0, None, client.method, safe_target(target), api, safe_headers(by_name), None)
        try:
            body = await read_body(client, limit)
            plain = decode_body(body, by_name.get("content-encoding", ""), limit)
        except TooLarge as error:
            refusal = Refusal(413, "request_too_large", f"{error} (--max-body-mb)")
            return await self._begin(client, run, request).refuse(refusal)
        if self._may_inject(api) and self._probe.is_due and _ASKS_FOR_STREAM.search(plain):
            await self._probe.ask(headers)

        # Nothing is awaited from here until the record is written, so concurrent calls cannot share a number,
        # a pool entry or the last call of a budget.
        request.body, members = run.writer.pool.store(body)
        if plain is not body:
            members = jsonspans.members(plain) or {}
        request.model, request.stream = request_fields(plain, members)
        request.call = run.writer.next_call
        if run.watch:
            run.watch.request(request, run.writer.pool.unwritten)
        if objection := self._objection(run, api):
            return await self._begin(client, run, request).refuse(objection)
        edited = self._edit(run, request, plain, members)
        if request.edits:
            headers = [header for header in headers if header[0].lower() != "content-encoding"]
            body = edited
            request.forwarded, _ = run.writer.pool.store(body)
        return await self._begin(client, run, request).forward(target, headers, body)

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
        if (
            self._may_inject(request.api)
            and request.stream
            and (edit := ask_for_usage(body, members, self._probe.is_vllm))
        ):
            body = edit.body
            request.edits += edit.added
        return body

    def _may_inject(self, api: Api) -> bool:
        return self.settings.inject_usage and api in ("chat", "completions")

    def _objection(self, run: LiveRun, api: Api) -> Refusal | None:
        if self.is_stopping:
            return Refusal(503, "shutting_down", "the proxy is shutting down")
        in_flight = (exchange.meter.dialect.usage() for exchange in run.in_flight)
        if api != "other" and (limit := self.settings.budget.spent(run.writer.tally, in_flight)):
            return Refusal(self.settings.refusal_status, "budget_exceeded", budgets.explain(limit), limit)
        if api != "other" and run.watch and (stall := run.watch.stop()):
            where = f"{stall.kind.replace('_', ' ')} in calls {stall.first_call} to {stall.last_call}"
            limit = Limit("stall_stop", len(stall.steps), len(stall.steps))
            return Refusal(
                self.settings.refusal_status, "stalled", f"this run has stalled: {where} (--seam stall_stop)", limit
            )
        return None

    def _begin(self, client: web.BaseRequest, run: LiveRun, request: Request) -> Delivery:
        request.call, request.time = run.writer.next_call, now()
        try:
            run.writer.request(request)
        except OSError as error:
            run.watch_again(self.settings.seams)  # it has seen a call that is not on the record
            raise cannot_record(error) from None
        if run.watch:
            run.watch.recorded(request)
        self._indexer.touch(run.writer.name)
        return Delivery(self, client, run, Exchange(request, self.settings.max_body_bytes, time.monotonic))

    def recorded(self, run: str, request: Request, response: Response) -> None:
        self._indexer.touch(run)
        self.log.call(run, request, response)
        if response.usage == "final" or request.api == "other":
            return
        if request.edits and response.status in (400, 422) and "stream_options" in (response.error or ""):
            self.log.warn_once("the upstream rejects the stream_options that seamtap adds; use --no-inject-usage")
        if response.status == 200 and response.usage == "unknown" and self.settings.budget.counts_tokens:
            self.log.warn_once("a call ended without token counts, so the token budget did not count it")
