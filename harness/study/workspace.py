"""The temporary folders of one trial, or of one grading."""

import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from seamtap.harness.study.study import Task
from seamtap.harness.study.tree import Tree


@dataclass
class Workspace:
    trial: Path  # all that the agent needs, and so what a sandbox lets it write
    private: Path
    places: dict[str, str]  # for placeholders

    def plant(self, task: Task, ignore: list[str]) -> Tree:
        return Tree(self.trial / "repo", self.private / "git", task.repo, task.card.commit, ignore)


def _prefix(out: Path | None) -> str:
    return f"seamtap-{hashlib.sha256(os.fsencode(out or '')).hexdigest()[:8]}-"


@contextlib.contextmanager
def workspace(study: Path, task: Task | None = None, out: Path | None = None) -> Iterator[Workspace]:
    with tempfile.TemporaryDirectory(prefix=_prefix(out), ignore_cleanup_errors=True) as name:
        root = Path(name).resolve()
        trial, private, nothing = root / "trial", root / "private", root / "nothing"
        for folder in (trial, private, nothing):
            folder.mkdir()
        hidden = task.hidden_tests if task else None
        places = {
            "trial": trial,
            "tree": trial / "repo",
            "home": trial / "home",
            "study": study,
            "repo": task.repo if task else nothing,  # a sandbox that hides these always has a folder to hide
            "hidden_tests": (hidden if hidden.is_dir() else hidden.parent) if hidden else nothing,
            "out": out or nothing,
            "python": sys.executable,
        }
        yield Workspace(trial, private, {key: str(value) for key, value in places.items()})


def remove_abandoned(out: Path) -> None:
    """What a killed study left. The caller holds the set's lock, so none of it is in use."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_prefix(out)}*"):
        if folder.lstat().st_uid == os.getuid():
            shutil.rmtree(folder, ignore_errors=True)
