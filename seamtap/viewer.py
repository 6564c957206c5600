"""`seamtap view`: the report's page on loopback, with each run loaded on demand, following a set as it grows."""

import contextlib
import hashlib
import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from seamtap.analyze.audit.claims import read_claims
from seamtap.analyze.behaviour.stalls import Thresholds
from seamtap.analyze.report.layout import Layout
from seamtap.analyze.report.page import FAILED, UNPUBLISHED, AuditState, overview_html, page_html, run_list
from seamtap.analyze.report.timeline import timeline
from seamtap.analyze.sets import summarize_set
from seamtap.analyze.sets.stamps import file_stamps
from seamtap.recordings import names
from seamtap.recordings.errors import SeamtapError
from seamtap.recordings.plan import read_plan
from seamtap.recordings.reader import folder_name, is_run_folder, read_run, run_folders

# A page elsewhere can point its own name at 127.0.0.1, but its requests still carry that name.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.I)
_CHECKING = AuditState("running", "The audit is running.")


class Site:
    """The page of a set, built again when its files change."""

    def __init__(self, root: Path, rows: str | None = None, columns: str | None = None) -> None:
        if not root.is_dir():
            raise SeamtapError(f"{root} is not a folder")
        self._root, self._labels = root, (rows, columns)
        self._lock = threading.Lock()
        self._page = ("", "")
        self._audit, self._audited = UNPUBLISHED, ""
        self._thresholds: Thresholds | None = None

    def _folders(self) -> dict[str, Path]:
        folders = [self._root] if is_run_folder(self._root) else run_folders(self._root)
        return {folder_name(folder): folder for folder in folders}

    def _stamp(self) -> str:
        stamps = []
        for folder in {self._root, *self._folders().values()}:
            with contextlib.suppress(FileNotFoundError):  # a study moves an attempt aside
                stamps.append((str(folder), file_stamps(folder)))
        return hashlib.sha256(repr(sorted(stamps)).encode()).hexdigest()

    def version(self) -> str:
        return f"{self._stamp()} {self._audited} {self._audit.verdict}"

    def page(self) -> str:
        with self._lock:
            stamp, root = self._stamp(), self._root
            claims = read_claims(root) if (root / names.CLAIMS).exists() else None
            if stamp != self._audited and self._audit is not _CHECKING:
                self._audit, self._audited = _CHECKING if claims else UNPUBLISHED, stamp
                if claims:
                    threading.Thread(target=self._check, daemon=True).start()
            audit = self._audit
            if self._page[0] != (version := f"{stamp} {self._audited} {audit.verdict}"):
                self._thresholds = claims.thresholds if claims else None
                excluded = {each.run for each in claims.exclusions} if claims else set()
                damaged: dict[Path, Exception] = {}
                found = summarize_set(root, self._thresholds, on_damage=damaged.__setitem__) if self._folders() else []
                runs = [run for run in found if run.name not in excluded]
                overview = overview_html(Layout(runs, read_plan(root), *self._labels), audit.lacking(damaged))
                self._page = version, page_html(root.resolve().name, overview, run_list(runs), None, version)
            return self._page[1]

    def _check(self) -> None:
        """In a process of its own, which can use every core without holding up the pages."""
        command = [sys.executable, "-P", "-m", "seamtap", "check", "--format", "json", "--", str(self._root)]
        done = subprocess.run(command, capture_output=True, text=True)
        refusal = AuditState("failed", FAILED, [done.stderr.strip()])
        self._audit = AuditState.of(json.loads(done.stdout)) if done.stdout else refusal

    def timeline(self, name: str) -> str:
        folder = self._folders().get(name)
        return json.dumps(timeline(read_run(folder), self._thresholds) if folder else None)


class _Handler(BaseHTTPRequestHandler):
    timeout = 30
    site: Site

    def do_GET(self) -> None:
        hosts, target = self.headers.get_all("Host") or [], urlsplit(self.path)
        if len(hosts) != 1 or not _OWN_HOST.fullmatch(hosts[0]) or target.netloc:
            return self._send(403, "seamtap view answers only to 127.0.0.1 and localhost")
        try:
            if target.path == "/":
                self._send(200, self.site.page(), "text/html")
            elif target.path == "/version":
                self._send(200, self.site.version())
            elif target.path == "/timeline":
                self._send(200, self.site.timeline(parse_qs(target.query).get("name", [""])[0]), "application/json")
            else:
                self._send(404, "There is no such page.")
        except (SeamtapError, OSError) as error:
            self._send(500, str(error))

    def _send(self, status: int, text: str, kind: str = "text/plain") -> None:
        body = text.encode(errors="replace")
        headers = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        headers |= {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | {"Cross-Origin-Resource-Policy": "same-origin"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextlib.contextmanager
def listening(site: Site, port: int) -> Iterator[ThreadingHTTPServer]:
    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), type("Handler", (_Handler,), {"site": site}))
    except OSError as error:
        raise SeamtapError(f"cannot listen on port {port}: {error.strerror}; choose another with --port") from None
    with server:
        yield server
