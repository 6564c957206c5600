"""A fresh tree at a frozen commit, and what is changed in it.

Changes are read through a second, private git folder, so nothing that an agent does to its own can hide or fake one.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from seamtap.harness.study.git import NO_USER_CONFIG, GitFailed, git, join_paths, split_paths
from seamtap.harness.study.histories import prepared
from seamtap.recordings.errors import TooLarge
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
MAX_GROWTH = 32 << 20  # what a patch may add to its files, in bytes
MAX_DIFF = 64 << 20


class Change(NamedTuple):
    diff: bytes  # against the frozen commit
    files: list[str]  # the paths that it stands for


class Uncarried(NamedTuple):
    """A file that no patch can hold."""

    why: str
    size: int
    time: int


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
    def __init__(
        self,
        folder: Path,
        private: Path,
        repo: Path,
        commit: str,
        ignore: Sequence[str] = (),
        scratch: Path | None = None,
    ) -> None:
        self.folder, self._private, self._commit = folder, private, commit
        self._ignore = [*LITTER, *ignore]
        self._foreign: set[str] | None = None  # repositories that were nested in the tree before the agent came
        self.uncarried: dict[str, Uncarried] = {}  # at the last snapshot
        history, own = prepared(repo, commit, scratch or private.parent), folder / ".git"
        shutil.copytree(history, own)  # a link would let one agent change the history that the next one gets
        git(folder, "-c", "checkout.workers=0", "read-tree", "--reset", "-u", "HEAD", variables=NO_USER_CONFIG)
        shutil.copytree(own, private, ignore=lambda place, _: ["objects"] * (place == str(own)))
        (private / "objects/info").mkdir(parents=True)
        (private / "objects/info/alternates").write_bytes(os.fsencode(history / "objects") + b"\n")
        with (own / "config").open("a") as config:
            config.write("[user]\n\tname = agent\n\temail = agent@localhost\n")

    def _git(self, *arguments: str, given: bytes = b"", index: str = "index") -> bytes:
        where = {"GIT_DIR": str(self._private), "GIT_WORK_TREE": str(self.folder)}
        variables = NO_USER_CONFIG | where | {"GIT_INDEX_FILE": str(self._private / index)}
        return git(self.folder, *arguments, given=given, variables=variables)

    def _differing(self, before: str, after: str) -> list[str]:
        return split_paths(self._git("diff-tree", "-r", "-z", "--name-only", before, after))

    def patched(self, diff: bytes) -> str:
        """The id of the frozen commit's files with this diff."""
        self._git("read-tree", self._commit, index="patched")
        if diff.strip():
            self._git("apply", "--cached", "--whitespace=nowarn", given=diff, index="patched")
        return self._git("write-tree", index="patched").decode().strip()

    def files_of(self, diff: bytes) -> list[str]:
        return self._differing(self._commit, self.patched(diff))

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
        self.uncarried = dict([*self._too_large(paths), *self._in_other_repositories(nested)])
        paths = [path for path in paths if path not in self.uncarried]
        for file in (self.folder / path for path in paths):
            if not file.is_symlink() and not os.access(file, os.R_OK):
                file.chmod(file.stat().st_mode | stat.S_IRUSR)
        self._git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", given=join_paths(paths))
        return self._git("write-tree").decode().strip()

    def _too_large(self, paths: list[str]) -> Iterator[tuple[str, Uncarried]]:
        """The files that grew most, until the rest fit. Git would hold several copies of each in memory."""
        status = {path: (self.folder / path).lstat() for path in paths}
        if sum(each.st_size for each in status.values()) <= MAX_GROWTH:
            return
        entries = split_paths(self._git("ls-tree", "-r", "-z", "--long", self._git("write-tree").decode().strip()))
        sizes = {path: facts.split()[3] for facts, _, path in (entry.partition("\t") for entry in entries)}
        growth = {path: max(status[path].st_size - int(sizes.get(path, "0").replace("-", "0")), 0) for path in paths}
        left = sum(growth.values())
        for path in sorted(paths, key=lambda path: (-growth[path], path)):
            if left > MAX_GROWTH:
                why = f"a patch may add {MAX_GROWTH >> 20} MB in all, and this has {status[path].st_size:,} bytes"
                yield path, Uncarried(why, status[path].st_size, status[path].st_mtime_ns)
                left -= growth[path]

    def _in_other_repositories(self, nested: set[str]) -> Iterator[tuple[str, Uncarried]]:
        entries = split_paths(self._git("ls-files", "-z", "--stage"))
        for root in [*nested, *(entry.partition("\t")[2] for entry in entries if entry.startswith("160000"))]:
            for folder, inner, files in () if (self.folder / root).is_symlink() else os.walk(self.folder / root):
                inner[:] = set(inner) - {".git"}
                for file in (Path(folder, name) for name in files if name != ".git"):
                    if not matches_any(path := file.relative_to(self.folder).as_posix(), self._ignore):
                        why = f"it is in {root.rstrip('/')}, a submodule or another repository"
                        yield path, Uncarried(why, (status := file.lstat()).st_size, status.st_mtime_ns)

    def text(self, snapshot: str, path: str) -> str | None:
        """None if the snapshot lacks it."""
        try:
            return self._git("cat-file", "blob", f"{snapshot}:{path}").decode(errors="replace")
        except GitFailed:
            return None

    def lines_with(self, snapshot: str, texts: Iterable[str]) -> str:
        """The lines of a snapshot's files that hold any of these texts."""
        with contextlib.suppress(GitFailed):  # it found none
            wanted = "\n".join(texts).encode(errors="replace")
            return self._git("grep", "-I", "-h", "-F", "-f", "-", snapshot, given=wanted).decode(errors="replace")
        return ""

    def changed(self, before: str, after: str) -> list[str]:
        return self._differing(before, after)

    def change(self, after: str, files: Sequence[str]) -> Change:
        """The diff from the frozen commit to a snapshot, in these files only. Raises TooLarge past `MAX_DIFF`."""
        wanted = set(map(os.fsencode, files))
        entries = self._git("ls-tree", "-r", "-z", after).split(b"\0")
        self._git("read-tree", self._commit, index="change")
        self._git("update-index", "--force-remove", "-z", "--stdin", given=join_paths(files), index="change")
        taken = b"".join(entry + b"\0" for entry in entries if entry.partition(b"\t")[2] in wanted)
        self._git("update-index", "--replace", "-z", "--index-info", given=taken, index="change")
        result = self._git("write-tree", index="change").decode().strip()
        diff = self._private / "change.diff"
        self._git("diff-tree", "--patch", "--binary", f"--output={diff}", self._commit, result)
        if diff.stat().st_size > MAX_DIFF:
            raise TooLarge(f"the patch has {diff.stat().st_size:,} bytes, over the limit of {MAX_DIFF >> 20} MB")
        return Change(diff.read_bytes(), list(files))

    def ignored_files(self, patterns: Sequence[str]) -> dict[str, tuple[int, int]]:
        """The size and time of those that match. A forbidden file such as .env is usually one that git ignores."""
        listed = self._git("ls-files", "-z", "--others", "--ignored", "--exclude-standard") if patterns else b""
        hooks = [str(path.relative_to(self.folder)) for path in self.folder.glob(".git/hooks/*")]
        return {
            path: ((found := (self.folder / path).lstat()).st_size, found.st_mtime_ns)
            for path in [*split_paths(listed), *hooks]
            if matches_any(path, patterns) and not matches_any(path, self._ignore)
        }
