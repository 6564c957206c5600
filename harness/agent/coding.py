"""The reference agent on a coding task: a shell and an editor, in one folder. Nothing here is sandboxed."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path

from seamtap.analyze.behaviour.stalls import StallDetector
from seamtap.harness.agent import seams
from seamtap.harness.agent.loop import Agent, ModelClient, Report, Seam, Tool, ToolError
from seamtap.recordings.errors import WrongUsage

SYSTEM = "You are a careful programmer. Use the tools to do the task, test your change, then say what you did."
SECONDS = 300
_EDGE = 5000


def shell(folder: Path, command: str, seconds: float = SECONDS) -> tuple[int, str]:
    """A command's exit status, and the two ends of its output."""
    with tempfile.TemporaryFile() as output:
        try:
            child = subprocess.Popen(
                command,
                shell=True,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except ValueError as error:
            raise ToolError(f"the command cannot be run: {error}") from None
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            raise ToolError(f"the command was stopped after {seconds:g} seconds") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        size = output.seek(0, os.SEEK_END)
        output.seek(0)
        kept = output.read(2 * _EDGE if size <= 2 * _EDGE else _EDGE)
        if size > 2 * _EDGE:
            output.seek(-_EDGE, os.SEEK_END)
            kept += b"\n[...]\n" + output.read(_EDGE)
    return status, kept.decode(errors="replace")


def coding_tools(folder: Path, seconds: float = SECONDS) -> list[Tool]:
    def bash(command: str) -> str:
        status, output = shell(folder, command, seconds)
        return f"Exit code {status}\n{output}"

    def edit(path: str, old: str, new: str) -> str:
        try:
            file = (folder / path).resolve()
            if not file.is_relative_to(folder.resolve()):
                raise ToolError(f"{path} is outside the working folder")
            before = file.read_bytes() if old or file.exists() else b""
            if before.count(old.encode()) != 1:
                raise ToolError(f"`old` must occur in {path} exactly once" if old else f"{path} exists; give `old`")
            after = before.replace(old.encode(), new.encode())
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(after)
        except (OSError, ValueError) as error:
            raise ToolError(f"cannot edit {path}: {getattr(error, 'strerror', error)}") from None
        return f"Edited {path}."

    texts = dict.fromkeys(("path", "old", "new"), "string")
    return [
        Tool("bash", "Run a shell command in the working folder.", {"command": "string"}, bash),
        Tool(
            "edit",
            "Replace the one occurrence of `old` in a file with `new`. An empty `old` creates the file.",
            texts,
            edit,
        ),
    ]


def switched(available: list[Seam], off: Collection[str]) -> list[Seam]:
    if unknown := set(off) - {seam.id for seam in available}:
        raise WrongUsage(
            f"there is no seam {min(unknown)} to switch off; there are: {', '.join(s.id for s in available)}"
        )
    for seam in available:
        seam.is_on = seam.id not in off
    return available


def coding_agent(
    model: ModelClient,
    folder: Path,
    report: Report,
    *,
    off: Collection[str],
    check: str | None,
    window: int,
    max_turns: int,
) -> Agent:
    """It has no publish gate, since neither tool is the one outside effect. Its stall rules are the usual ones."""

    def verify(answer: str) -> str | None:
        try:
            status, output = shell(folder, check) if check else (0, "")
        except ToolError as error:
            return str(error)
        return f"`{check}` fails:\n{output}" if status else None if answer.strip() else "it is empty"

    available = [
        seams.ErrorFeedback(),
        seams.NoProgress(StallDetector()),
        seams.ContextBudget(window),
        seams.VerifyLoop(verify),
        seams.StopCondition(),
    ]
    return Agent(model, coding_tools(folder), switched(available, off), max_turns, report)
