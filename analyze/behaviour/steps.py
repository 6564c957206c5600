"""A step: one action, and what came of it."""

import re
from dataclasses import dataclass, field

from seamtap.analyze.behaviour import agents
from seamtap.analyze.behaviour.actions import MESSAGE, Action
from seamtap.analyze.behaviour.letting_go import GONE
from seamtap.analyze.behaviour.shell import Kind
from seamtap.recordings.jsonvalues import as_object, as_text, parse

# What differs between two runs of the same action, and says nothing.
_VOLATILE = re.compile(
    r"\b(?:0x[0-9a-f]{6,}"
    r"|\d[\d.,]{0,20} ?(?:[mµun]?s|secs?|seconds?|milliseconds?|min)\b|\d+m[\d.]+s"
    r"|\d{4}-\d\d-\d\d[t ]\d\d:\d\d[\d:.,+z-]*|\d\d?:\d\d:\d\d[\d.,]*"
    r"|[0-9a-f]{8}-[0-9a-f-]{27}|(?=[0-9]*[a-f])(?=[a-f]*[0-9])[0-9a-f]{8,}\b"
    r"|(?:p?g?pid|pgid|seed|(?:chunk|process|session|request|trace|job|run|call)[ _-]?id|elapsed|duration\w*|timestamp)"
    r"\W{1,4}[\w.-]*\d[\w.-]*"
    r"|tmp/?[\w-]{6,}|pytest-\d+)",
    re.I,
)
_FAILURE_IN_PROSE = re.compile(
    r"^(?:Traceback \(most recent|FAILED\b|FAIL\b|ERROR\b|npm ERR!|error(?:\[\w+\])?:|fatal:)"
    r"|\b[1-9]\d* (?:failed|failing|errors?)\b|command not found|No such file or directory",
    re.M,
)
_SOURCE_FILE = re.compile(r"\.(?!(log|out|txt|json|status|pid)$)\w+$")
_EDGE = 2000  # a verdict is at one end of an output


@dataclass(slots=True, eq=False)
class Step:
    thread: int
    call: int  # whose reply asked for it
    action: Action
    kind: Kind
    tokens: int = 0  # the call's charged tokens, on the first of its steps
    result: str | None = None  # None if it never came
    raw_result: str | None = field(default=None, repr=False)  # with the agent's framing
    result_call: int | None = None  # whose request carried the result
    failed: bool | None = None
    rejected: bool = False  # it was not run at all; a failing test is a result, not a rejection
    polling: bool = False
    _stable_result: str | None = field(default=None, repr=False)

    @property
    def files(self) -> tuple[str, ...]:
        return self.action.effect.files

    @property
    def is_edit(self) -> bool:
        return self.kind == "edit" and not self.rejected

    @property
    def stable_result(self) -> str | None:
        """The result without its durations, times and ids."""
        if self._stable_result is None and self.result is not None:
            self._stable_result = self.result if self.kind == "read" else _VOLATILE.sub("#", self.result)
        return self._stable_result

    def let_go(self) -> None:
        self.action.text = GONE
        if self.result is not None:
            self.result = self.raw_result = self._stable_result = GONE

    def conclude(self, raw: str, is_error: bool = False) -> None:
        """Take the result as the agent worded it."""
        action, self.raw_result = self.action, raw
        self.result, exit_code = unwrap(raw)
        head = self.result[:300].lstrip()
        was_not_run = exit_code is None and bool(
            (agents.NOT_RUN.match if self.kind in ("read", "search") else agents.NOT_RUN.search)(head[:120])
        )
        if action.role == "shell" or self.kind == "test":
            self.rejected = was_not_run
            if exit_code is None:
                edges = self.result[:_EDGE] + "\n" + self.result[-_EDGE:]
                runs_something = self.kind in ("test", "command") or action.effect.runs_code
                self.failed = is_error or (runs_something and bool(_FAILURE_IN_PROSE.search(edges)))
            else:
                self.failed = exit_code != 0 and not (self.kind == "search" and exit_code == 1 and not head)
        elif action.tool == MESSAGE:
            self.rejected = was_not_run
        else:
            self.rejected = was_not_run or is_error or (exit_code is None and bool(agents.TOOL_ERROR.match(head)))
            self.failed = bool(exit_code)
        self.rejected |= action.is_malformed
        self.failed = bool(self.failed) or self.rejected
        # Source code may say "still running" too, so only a command's or a status file's words count.
        is_status = self.kind == "read" and len(raw) < 400 and not any(map(_SOURCE_FILE.search, self.files))
        is_waiting = (is_status or self.kind in ("command", "test")) and _is_still_running(raw[-400:])
        self.polling = not self.rejected and (action.effect.waits or bool(is_waiting))


def _is_still_running(tail: str) -> bool:
    lowered = tail.lower()
    return any(word in lowered for word in agents.STILL_RUNNING_WORDS) and bool(agents.STILL_RUNNING.search(tail))


def unwrap(result: str) -> tuple[str, int | None]:
    """A tool's own output without the agent's framing, and the exit status if the framing had one."""
    if result.startswith("{") and ('"returncode"' in result[:40] or '"output"' in result[:40]):
        fields = as_object(parse(result))
        code = fields.get("returncode", as_object(fields.get("metadata")).get("exit_code"))
        if type(code) is int:
            return "\n".join(filter(None, map(as_text, fields.values()))).strip(), code
    start, code = 0, None
    while framing := agents.BEFORE_OUTPUT.match(result, start):
        start, code = framing.end(), framing["code"] or framing["code2"] or code
    end = len(result)
    if framing := agents.AFTER_OUTPUT.search(result, max(start, end - 600)):
        end, code = framing.start(), framing["code"] or framing["code2"] or code
    return result[start:end].strip(), None if code is None else int(code)
