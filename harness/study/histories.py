"""A frozen commit with its history and nothing later, prepared once as a git folder that each tree copies."""

import hashlib
import os
import shutil
from pathlib import Path

from seamtap.harness.study.git import NO_USER_CONFIG, git
from seamtap.harness.study.scratch import holding

_BRANCH = "refs/heads/main"


def prepared(repo: Path, commit: str, scratch: Path) -> Path:
    store = scratch / f"history-{hashlib.sha256(os.fsencode(repo)).hexdigest()[:12]}"
    store.mkdir(parents=True, exist_ok=True)
    with holding(store / f"{commit}.lock"):
        if not (store / commit).is_dir():
            draft = store / f"{commit}.draft"
            shutil.rmtree(draft, ignore_errors=True)
            _fetch(repo, commit, draft)
            (draft / ".git").rename(store / commit)
    return store / commit


def _fetch(repo: Path, commit: str, draft: Path) -> None:
    draft.mkdir()
    ready = {path.name for path in draft.parent.iterdir() if not path.suffix}
    ancestors = git(repo, "rev-list", commit).decode().split() if ready else []
    # Another task's commit in the same history saves fetching, and storing, all that came before it.
    if nearest := next((each for each in ancestors if each in ready), None):
        shutil.copytree(draft.with_name(nearest), draft / ".git", copy_function=os.link)
    else:
        hashing = ["--object-format=sha256"] if len(commit) == 64 else []
        git(draft, "init", "--quiet", "--template=", *hashing, variables=NO_USER_CONFIG)
        git(draft, "symbolic-ref", "HEAD", _BRANCH, variables=NO_USER_CONFIG)
    # Only what the commit can reach is fetched, and neither FETCH_HEAD nor a log says where it came from.
    quiet = ["-c", "core.logAllRefUpdates=false", "-c", "protocol.version=2", "-c", "fetch.unpackLimit=1"]
    options = ["--quiet", "--no-write-fetch-head", "--update-head-ok", "--update-shallow", "--no-auto-gc"]
    git(draft, *quiet, "fetch", *options, "--no-recurse-submodules", str(repo), f"{commit}:{_BRANCH}")
