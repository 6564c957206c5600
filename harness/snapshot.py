"""What a command changes in a git working tree, whether or not it commits. The repository itself is only read."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Self

from seamtap.recordings.errors import SeamtapError, TooLarge
from seamtap.recordings.records import MAX_BODY_BYTES


class Snapshot:
    """Covers tracked and untracked files, but not ignored ones, nor the folder `ignore`."""

    def __init__(self, folder: Path, ignore: Path) -> None:
        self._folder, self._environment = folder, dict(os.environ)
        self._folder = Path(os.fsdecode(self._git("rev-parse", "--show-toplevel").rstrip(b"\n")))
        index, objects = (
            self._folder / os.fsdecode(self._git("rev-parse", "--git-path", name).rstrip(b"\n"))
            for name in ("index", "objects")
        )
        inside = ignore.resolve().is_relative_to(self._folder) and ignore.resolve() != self._folder
        self._excluded = [f":(exclude,literal){ignore.resolve().relative_to(self._folder)}"] if inside else []
        self._scratch = tempfile.TemporaryDirectory(prefix="seamtap-")
        scratch = Path(self._scratch.name)
        if index.is_file():
            shutil.copy2(index, scratch / "index")
        (scratch / "info").mkdir()
        (scratch / "info/alternates").write_bytes(os.fsencode(objects) + b"\n")
        self._environment |= {"GIT_INDEX_FILE": str(scratch / "index"), "GIT_OBJECT_DIRECTORY": str(scratch)}
        self._before = self._tree()

    def _git(self, *arguments: str, given: bytes = b"") -> bytes:
        done = subprocess.run(
            ["git", *arguments], cwd=self._folder, env=self._environment, input=given, capture_output=True
        )
        if done.returncode:
            raise SeamtapError(f"--patch needs a git working tree: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout

    def _tree(self) -> str:
        listed = self._git("ls-files", "-z", "--modified", "--others", "--exclude-standard", "--", ".", *self._excluded)
        self._git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", given=listed)
        return self._git("write-tree").decode().strip()

    def diff(self) -> bytes:
        diff = self._git("diff-tree", "--patch", "--binary", self._before, self._tree())
        if len(diff) > MAX_BODY_BYTES:
            raise TooLarge(f"the patch is over {MAX_BODY_BYTES >> 20} MB, and was not stored")
        return diff

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.cleanup()
