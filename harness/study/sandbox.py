"""Running a command inside bubblewrap."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from seamtap.harness.study.processes import KEPT_LOG, Finished, InfrastructureFailure, read_ends, run_limited
from seamtap.recordings.plan import Network

_ISOLATION = ["--unshare-pid", "--unshare-ipc", "--cap-drop", "ALL", "--die-with-parent"]
_ENTRANCE = Path(__file__).with_name("entrance.py")
_ENTERED = b"entered"


def why_not_here() -> str | None:
    """None if this machine can sandbox."""
    if sys.platform != "linux":
        return "the sandbox needs Linux"
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed (its program is bwrap)"
    trial = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--unshare-net", *_ISOLATION, "true"]
    done = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    return f"bubblewrap cannot make its namespaces: {done.stderr.strip()}" if done.returncode else None


@dataclass
class Sandbox:
    mounts: list[str]
    network: Network = "allowed"
    # Without a network: the one port that can be reached, and who answers on the socket that is opened for it.
    port: int = 0
    accept_on: Callable[[socket.socket], None] | None = None

    def run_limited(
        self,
        command: Sequence[str],
        folder: Path,
        environment: Mapping[str, str],
        seconds: float,
        stdout: Path,
        stderr: Path,
        kept: int = KEPT_LOG,
    ) -> Finished:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        is_cut_off, said = self.network == "none", list[bytes]()
        walls = [shutil.which("bwrap") or "bwrap", *self.mounts, *_ISOLATION, *["--unshare-net"] * is_cut_off]
        entrance = [os.path.realpath(sys.executable), "-I", "-S", "-c", _ENTRANCE.read_text(encoding="utf-8")]
        whole = [*walls, "--chdir", str(folder), *entrance, str(theirs.fileno()), str(self.port * is_cut_off), *command]
        listener = threading.Thread(target=self._listen, args=(ours, said), daemon=True)
        with ours, theirs:
            listener.start()
            try:
                finished = run_limited(whole, folder, environment, seconds, stdout, stderr, kept, [theirs.fileno()])
            finally:
                ours.shutdown(socket.SHUT_RDWR)
                listener.join()
        # bubblewrap's own failure is an exit status of 1, which would pass for the command's.
        if said != [_ENTERED]:
            why = said[-1].decode(errors="replace") if said else read_ends(stderr, 600).strip()
            raise InfrastructureFailure(f"the sandbox could not start its command: {why}")
        return finished

    def _listen(self, channel: socket.socket, said: list[bytes]) -> None:
        while (received := socket.recv_fds(channel, 4096, 1))[0]:
            for descriptor in received[1]:
                assert self.accept_on
                os.set_inheritable(descriptor, False)
                self.accept_on(socket.socket(fileno=descriptor))
            said.append(received[0])
