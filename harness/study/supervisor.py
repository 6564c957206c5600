"""Runs one command and then ends all that it started: python supervisor.py SECONDS KEPT_BYTES COMMAND...

It is a process of its own so that this happens even when the study is killed, which closes its standard input.
That socket also takes the report. It imports little, since every check starts one.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 2


def _children() -> list[int]:
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _end_all(child: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        os.killpg(child.pid, signal.SIGTERM)  # `docker run` passes this on to its container
        child.wait(_GRACE_SECONDS)
    with contextlib.suppress(OSError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    # Daemons leave the group, and are adopted here as their parents die.
    with contextlib.suppress(ChildProcessError, PermissionError):
        while os.waitpid(-1, os.WNOHANG)[0] or _children():
            for orphan in _children():
                os.kill(orphan, signal.SIGKILL)
                os.waitpid(orphan, 0)


def _keep_ends(source: int, log: int, kept: int) -> None:
    """The first half of what is kept is written at once. The last half is held until the output ends."""
    room, tail, skipped = kept // 2, bytearray(), 0
    while piece := os.read(source, 1 << 16):
        head, room = piece[:room], max(room - len(piece), 0)
        tail += piece[len(head) :]
        extra = max(len(tail) - kept // 2, 0)
        del tail[:extra]
        skipped += extra
        with contextlib.suppress(OSError):
            os.write(log, head)
    with contextlib.suppress(OSError):
        os.write(log, f"\n[{skipped:,} bytes left out]\n".encode() * bool(skipped) + tail)


def _watch(seconds: float, kept: int, command: list[str]) -> dict[str, object]:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    woken, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in (signal.SIGTERM, signal.SIGHUP):  # an agent's `pkill python` must not free it from its limit
        signal.signal(number, lambda *_: None)
    started = time.monotonic()
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if os.path.sameopenfile(1, 2) else subprocess.PIPE,
            close_fds=False,  # a sandbox's channel is passed on
            start_new_session=True,
        )
    except OSError as error:
        return {"error": f"cannot run {command[0]}: {error.strerror}"}
    keepers = [
        threading.Thread(target=_keep_ends, args=(pipe.fileno(), log, kept), daemon=True)
        for log, pipe in ((1, child.stdout), (2, child.stderr))
        if pipe
    ]
    for keeper in keepers:
        keeper.start()
    while (status := child.poll()) is None and (left := started + seconds - time.monotonic()) > 0:
        ready = select.select([0, woken], [], [], left)[0]
        if 0 in ready:
            break
        if ready:
            os.read(woken, 4096)
    took = round(time.monotonic() - started, 3)
    _end_all(child)
    for keeper in keepers:
        keeper.join(_GRACE_SECONDS)
    return {"exit_code": status if status is None or status >= 0 else 128 - status, "seconds": took}


if __name__ == "__main__":
    if watcher := os.fork():  # a dying Ray worker kills its own children outright, but not theirs
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.waitpid(watcher, 0)
        os._exit(0)
    os.setsid()
    report = _watch(float(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
    with contextlib.suppress(OSError):
        os.write(0, json.dumps(report).encode())
