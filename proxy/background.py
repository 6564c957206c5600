"""Work kept off the request path: the index and the log. Neither can hold up a call, whatever happens to it."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

from seamtap.recordings import index
from seamtap.recordings.errors import SeamtapError
from seamtap.recordings.records import Request, Response
from seamtap.recordings.terminal import one_line


class _Batched:
    """Calls `_work` on a thread of its own, `seconds` after something asks for it."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._due, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _work(self) -> None:
        raise NotImplementedError

    def _schedule(self) -> None:
        if not self._due.is_set():
            self._due.set()

    def _run(self) -> None:
        while not self._closing.is_set():
            self._due.wait()
            self._closing.wait(self._seconds)
            self._due.clear()
            self._work()
        self._work()

    def close(self, seconds: float = 5) -> None:
        self._closing.set()
        self._due.set()
        self._thread.join(seconds)


class Log(_Batched):
    """Lines for standard error. If nobody reads them, the oldest are dropped."""

    def __init__(self, calls: bool) -> None:
        self._lines: deque[str] = deque(maxlen=10_000)
        self._calls = calls
        self._said: set[str] = set()
        super().__init__(0.1)

    def warn(self, message: str) -> None:
        self._write(f"seamtap: warning: {message}")

    def warn_once(self, message: str) -> None:
        if message not in self._said and len(self._said) < 1000:
            self._said.add(message)
            self.warn(message)

    def call(self, run: str, request: Request, response: Response) -> None:
        if not self._calls:
            return
        line = f"{run} #{request.call} {request.method} {request.path} {response.status or '-'} {response.outcome}"
        if response.usage != "unknown":
            line += f" {response.prompt_tokens}+{response.completion_tokens} tokens".replace("None", "?")
        if response.usage != "final" and request.api != "other" and response.outcome != "refused":
            line += f" (usage {response.usage})"
        problem = response.cause or response.error
        when = request.time.isoformat(timespec="seconds") if request.time else ""
        self._write(f"{when} {line} {response.latency_ms:.0f} ms{f': {problem[:300]}' if problem else ''}")

    def _write(self, line: str) -> None:
        self._lines.append(line)
        self._schedule()

    def _work(self) -> None:
        text = "".join(one_line(self._lines.popleft()) + "\n" for _ in range(len(self._lines))).encode()
        with contextlib.suppress(OSError):
            while text:
                text = text[os.write(2, text) :]


class Indexer(_Batched):
    """Keeps index.db current."""

    def __init__(self, root: Path, warn: Callable[[str], None]) -> None:
        self._root, self._warn = root, warn
        self._changed: set[str] = set()
        self._whole_set = False
        super().__init__(0.5)

    def touch_all(self) -> None:
        self._whole_set = True
        self._schedule()

    def touch(self, run: str) -> None:
        self._changed.add(run)
        self._schedule()

    def _work(self) -> None:
        runs = [self._changed.pop() for _ in range(len(self._changed))]
        if not runs and not self._whole_set:
            return
        try:
            problems = index.refresh(self._root, None if self._whole_set else runs)
            self._whole_set = False
        except SeamtapError as error:
            problems = [f"{error}. The JSONL files are not affected."]
            self.touch_all()  # in place of a list of runs that could grow without end
        for problem in problems:
            self._warn(problem)
