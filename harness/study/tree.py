"""A fresh tree at a frozen commit, and what is changed in it.

Changes are read through a second, private git folder, so nothing that an agent does to its own can hide or fake one.
"""

import os
import shutil
import stat
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from seamtap.harness.study.git import NO_USER_CONFIG, git, join_paths, split_paths
from seamtap.recordings.globs import matches_any

# What running the tests leaves behind. It is no part of a patch, even where no .gitignore says so.
LITTER: tuple[str, ...] = (
    "*.pyc",
    "**/__pycache__",
    "**/.pytest_cache",
    "**/.mypy_cache",
    "**/.ruff_cache",
    "**/.DS_Store",
)
LITTER += ("**/.hypothesis", "**/.coverage")
_BRANCH = "refs/heads/main"


class Change(NamedTuple):
    diff: bytes  # against the frozen commit
    files: list[str]  # the paths that it stands for


def clear_path(root: Path, path: str) -> Path:
    """Remove what is at `path`, or is a link or a file on the way to it, so that a write stays under `root`."""
    place = root
    parts = Path(path).parts
    for depth, part in enumerate(parts, 1):
        place = place / part
        if place.is_symlink() or (place.exists() and not place.is_dir()):
            place.unlink()
        elif depth == len(parts) and place.is_dir():
            shutil.rmtree(place)
    return place


def place_files(root: Path, files: dict[str, Path]) -> None:
    for path, source in files.items():
        target = clear_path(root, path)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)


class Tree:
    def __init__(self, folder: Path, private: Path, repo: Path, commit: str, ignore: Sequence[str] = ()) -> None:
        self.folder, self._private, self._commit = folder, private, commit
        self._ignore = [*LITTER, *ignore]
        self._foreign: set[str] | None = None  # repositories that were nested in the tree before the agent came
        folder.mkdir(parents=True)
        own = folder / ".git"
        hashing = ["--object-format=sha256"] if len(commit) == 64 else []
        git(folder, "init", "--quiet", "--template=", *hashing, variables=NO_USER_CONFIG)
        git(folder, "symbolic-ref", "HEAD", _BRANCH, variables=NO_USER_CONFIG)
        # Only what the commit can reach is fetched, and neither FETCH_HEAD nor a log says where it came from.
        quiet = ["-c", "core.logAllRefUpdates=false", "-c", "protocol.version=2", "-c", "fetch.unpackLimit=1"]
        options = ["--quiet", "--no-write-fetch-head", "--update-head-ok", "--update-shallow", "--no-auto-gc"]
        git(folder, *quiet, "fetch", *options, "--no-recurse-submodules", str(repo), f"{commit}:{_BRANCH}")
        git(folder, "read-tree", "--reset", "-u", "HEAD", variables=NO_USER_CONFIG)
        shutil.copytree(own, private)
        with (own / "config").open("a") as config:
            config.write("[user]\n\tname = agent\n\temail = agent@localhost\n")

    def _git(self, *arguments: str, given: bytes = b"", index: str = "index") -> bytes:
        where = {"GIT_DIR": str(self._private), "GIT_WORK_TREE": str(self.folder)}
        variables = NO_USER_CONFIG | where | {"GIT_INDEX_FILE": str(self._private / index)}
        return git(self.folder, *arguments, given=given, variables=variables)

    def _differing(self, before: str, after: str) -> list[str]:
        return split_paths(self._git("diff-tree", "-r", "-z", "--name-only", before, after))

    def _patched(self, diff: bytes) -> str:
        self._git("read-tree", self._commit, index="patched")
        if diff.strip():
            self._git("apply", "--cached", "--whitespace=nowarn", given=diff, index="patched")
        return self._git("write-tree", index="patched").decode().strip()

    def files_of(self, diff: bytes) -> list[str]:
        return self._differing(self._commit, self._patched(diff))

    def apply(
        self,
        diff: bytes,
        also: Iterable[str] = (),
        is_protected: Callable[[str, bool], bool] = lambda path, is_new: False,
    ) -> list[str]:
        """Give the patch's files their patched content, whatever setup did to them. Returns those left protected."""
        files = list(dict.fromkeys([*self.files_of(diff), *also]))
        frozen = set(split_paths(self._git("ls-tree", "-r", "-z", "--name-only", self._commit)))
        kept = {path for path in files if is_protected(path, path not in frozen)}
        present = set(split_paths(self._git("ls-files", "-z", index="patched")))
        for path in files:
            if path not in kept and (path in present or path in frozen):
                clear_path(self.folder, path)
        written = [path for path in files if path in present and path not in kept]
        self._git("checkout-index", "--force", "-z", "--stdin", given=join_paths(written), index="patched")
        return sorted(kept)

    def snapshot(self) -> str:
        """The id of the files as they are: tracked or not, committed or not, but not those that git ignores."""
        if self.folder.is_symlink() or not self.folder.is_dir():
            clear_path(self.folder.parent, self.folder.name).mkdir(parents=True)
        while True:
            untracked = split_paths(self._git("ls-files", "-z", "--others", "--exclude-standard"))
            untracked = [path for path in untracked if not matches_any(path.rstrip("/"), self._ignore)]
            nested = {path for path in untracked if path.endswith("/")}
            self._foreign = nested if self._foreign is None else self._foreign
            if not (made := [path for path in nested - self._foreign if os.path.lexists(self.folder / path / ".git")]):
                break
            for path in made:  # git would store such a folder as a link to a commit that nobody else has
                clear_path(self.folder, f"{path}.git")
        deleted = self._git("diff-files", "-z", "--name-only", "--diff-filter=D")
        self._git("update-index", "--force-remove", "-z", "--stdin", given=deleted)
        modified = split_paths(self._git("diff-files", "-z", "--name-only", "--ignore-submodules"))
        paths = [*modified, *(path for path in untracked if path not in nested)]
        for file in (self.folder / path for path in paths):
            if not file.is_symlink() and not os.access(file, os.R_OK):
                file.chmod(file.stat().st_mode | stat.S_IRUSR)
        self._git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", given=join_paths(paths))
        return self._git("write-tree").decode().strip()

    def changed(self, before: str, after: str) -> list[str]:
        return self._differing(before, after)

    def change(self, after: str, files: Sequence[str]) -> Change:
        """The diff from the frozen commit to a snapshot, in these files only."""
        wanted = set(map(os.fsencode, files))
        entries = self._git("ls-tree", "-r", "-z", after).split(b"\0")
        self._git("read-tree", self._commit, index="change")
        self._git("update-index", "--force-remove", "-z", "--stdin", given=join_paths(files), index="change")
        taken = b"".join(entry + b"\0" for entry in entries if entry.partition(b"\t")[2] in wanted)
        self._git("update-index", "--replace", "-z", "--index-info", given=taken, index="change")
        result = self._git("write-tree", index="change").decode().strip()
        return Change(self._git("diff-tree", "--patch", "--binary", self._commit, result), list(files))

    def ignored_files(self, patterns: Sequence[str]) -> dict[str, tuple[int, int]]:
        """The size and time of those that match. A forbidden file such as .env is usually one that git ignores."""
        listed = self._git("ls-files", "-z", "--others", "--ignored", "--exclude-standard") if patterns else b""
        hooks = [str(path.relative_to(self.folder)) for path in self.folder.glob(".git/hooks/*")]
        return {
            path: ((found := (self.folder / path).lstat()).st_size, found.st_mtime_ns)
            for path in [*split_paths(listed), *hooks]
            if matches_any(path, patterns) and not matches_any(path, self._ignore)
        }
