"""The mitmproxy addon. It opens TLS for the named hosts and hands their requests to seamtap's relay.

Recording and budgets stay in the relay, so they are the same code with or without interception.
This file runs inside mitmdump, which may have a Python environment of its own: it imports nothing of seamtap.
"""

import asyncio
import ipaddress
import json
import os
import sys
import threading
import time
from typing import Any
from urllib.parse import urlsplit

from mitmproxy import ctx, http
from mitmproxy.proxy import server

_A_YEAR = 365 * 24 * 3600


class HandOver:
    def __init__(self, hosts: list[tuple[str, int | None]], relay: str) -> None:
        self._hosts, self._relay = hosts, urlsplit(relay)
        self._open_flows: set[str] = set()

    def running(self) -> None:
        # mitmproxy drops a connection that is silent for ten minutes, which an unstreamed reply may be.
        if "tcp_timeout" in ctx.options:
            ctx.options.update(tcp_timeout=_A_YEAR)
        else:
            vars(server)["CONNECTION_TIMEOUT"] = _A_YEAR
        threading.Thread(target=self._stop_with_parent, args=[asyncio.get_running_loop()], daemon=True).start()
        self._announcer = asyncio.create_task(self._announce())

    async def _announce(self) -> None:
        while not (addresses := ctx.master.addons.get("proxyserver").listen_addrs()):
            await asyncio.sleep(0.02)
        print(f"seamtap-port {addresses[0][1]}", flush=True)

    def _stop_with_parent(self, loop: asyncio.AbstractEventLoop) -> None:
        os.read(sys.stdin.fileno(), 1)  # returns when seamtap closes the pipe, or is killed
        deadline = time.monotonic() + 2
        while self._open_flows and time.monotonic() < deadline:
            time.sleep(0.02)
        loop.call_soon_threadsafe(ctx.master.shutdown)

    def _is_named(self, host: str, port: int) -> bool:
        return any(host.lower() == name and wanted in (None, port) for name, wanted in self._hosts)

    def http_connect(self, flow: Any) -> None:
        # Tunnels let an agent's other traffic, such as git and pip, go on unopened. They serve this machine only.
        is_local = ipaddress.ip_address(flow.client_conn.peername[0]).is_loopback
        if not is_local and not self._is_named(flow.request.host, flow.request.port):
            flow.response = http.Response.make(403, "seamtap: this proxy reaches only the hosts it intercepts\n")

    def requestheaders(self, flow: Any) -> None:
        request = flow.request
        is_for_this_port = request.port == flow.client_conn.sockname[1] and not flow.client_conn.tls
        if not is_for_this_port and not self._is_named(request.host, request.port):
            flow.response = http.Response.make(403, "seamtap: this proxy reaches only the hosts it intercepts\n")
            return
        request.scheme, request.host, request.port = "http", self._relay.hostname, self._relay.port
        request.path = self._relay.path + request.path
        request.stream = True
        self._open_flows.add(flow.id)

    def responseheaders(self, flow: Any) -> None:
        flow.response.stream = flow.id in self._open_flows

    def response(self, flow: Any) -> None:
        self._open_flows.discard(flow.id)

    error = response


addons = [HandOver(**json.loads(os.environ["SEAMTAP_INTERCEPT"]))]
