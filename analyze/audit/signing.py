"""Signing claims.json with an SSH key, and finding out who signed it. OpenSSH's ssh-keygen does both."""

import subprocess
import tempfile
from pathlib import Path

from seamtap.recordings.errors import SeamtapError

NAMESPACE = "seamtap"  # so that a signature made for git, or for anything else, cannot pass for one of these


def _ssh_keygen(*arguments: str | Path, given: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["ssh-keygen", "-Y", *map(str, arguments)], input=given, capture_output=True)
    except FileNotFoundError:
        raise SeamtapError("signatures need OpenSSH's ssh-keygen, which is not installed") from None


def sign(claims: bytes, key: Path) -> bytes:
    done = _ssh_keygen("sign", "-f", key, "-n", NAMESPACE, given=claims)
    if done.returncode:
        why = " ".join(done.stderr.decode(errors="replace").split())
        raise SeamtapError(f"nothing was published, because ssh-keygen could not sign with {key}: {why}")
    return done.stdout


def signer_of(claims: bytes, signature: bytes, allowed: Path) -> tuple[str | None, str]:
    """The name that `allowed` gives the key that signed these claims; or else None, and why."""
    with tempfile.NamedTemporaryFile(prefix="seamtap-") as file:
        file.write(signature)
        file.flush()
        done = _ssh_keygen("find-principals", "-f", allowed, "-s", file.name)
        why = f"was not made by a key that {allowed} lists"
        for name in done.stdout.decode(errors="replace").splitlines() if not done.returncode else ():
            done = _ssh_keygen("verify", "-f", allowed, "-I", name, "-n", NAMESPACE, "-s", file.name, given=claims)
            if not done.returncode:
                return name, ""
            why = "is no signature of these claims"
    return None, f"{why} (ssh-keygen: {' '.join(done.stderr.decode(errors='replace').split())[:300]})"
