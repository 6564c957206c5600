"""`seamtap init`: a commented study, and a task card drafted from a past fix."""

import json
import os
import re
import shlex
from pathlib import Path

from seamtap.harness.study.git import git, require_repository, resolve_commit, split_paths
from seamtap.harness.study.loading import TEST_FILES
from seamtap.recordings.errors import SeamtapError
from seamtap.recordings.globs import matches_any
from seamtap.recordings.imports.sources import read_text
from seamtap.recordings.names import slug

_HEAD = Path(__file__).with_name("template.txt")
_BLANK_CARD = """
[[tasks]]
id = "first"
source = ""                        # where it came from, such as an issue's number
type = "bug"                       # or feature, refactor, diagnosis, maintenance
repo = {repo}
commit = {commit}
prompt = "Say here what is wrong, as you would to a colleague."
setup = []                         # shell commands, run in each fresh tree
# scope = ["src/**"]               # an edit elsewhere is out of scope; without it, any file may change
forbidden = []                     # such as "migrations/**" or "**/.env"
# hidden_tests = "hidden/first"    # copied over the tree for grading only
must_pass = []                     # shell commands that fail now, and pass once the task is done
regression = []                    # shell commands that pass now, and must go on passing
# reference_patch = "first.patch"  # lets `seamtap validate` show that the checks can pass
"""
# By a test file's ending: the command that runs some tests, whose paths follow.
_RUNNERS = {".py": "python3 -m pytest -q --junitxml=junit.xml", ".js": "npm test --", ".ts": "npm test --"}


def _toml(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def write_study(path: Path, repo: Path, fix: str | None) -> str | None:
    """Write a new study, or add a card to one. Returns the id of a card that was drafted from `fix`."""
    if path.exists() and not fix:
        raise SeamtapError(f"{path} already exists; to add a card to it, give --from-commit")
    text = read_text(path) if path.exists() else _HEAD.read_text(encoding="utf-8")
    relative = _toml(os.path.relpath(repo.absolute(), path.absolute().parent))
    if fix:
        require_repository(repo)
        name, card = _draft(path, repo, relative, resolve_commit(repo, fix))
    else:
        commit = resolve_commit(repo, "HEAD")[:12] if (repo / ".git").exists() else "a commit's id"
        name, card = None, _BLANK_CARD.format(repo=relative, commit=_toml(commit))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(("" if file.tell() else text) + ("" if text.endswith("\n") else "\n") + card)
    return name


def _draft(path: Path, repo: Path, relative: str, fix: str) -> tuple[str, str]:
    try:
        parent = resolve_commit(repo, f"{fix}^")
    except SeamtapError:
        raise SeamtapError(f"{fix[:12]} is the first commit, so there is no tree before the fix") from None
    message = git(repo, "log", "-1", "--format=%B", fix).decode(errors="replace").strip()
    name = slug("-".join([*re.findall(r"[a-z0-9]+", message.partition("\n")[0].lower())[:4], fix[:7]]))
    hidden, reference = f"tasks/{name}/hidden", f"tasks/{name}/reference.patch"
    if (path.parent / reference).exists():
        raise SeamtapError(f"a card was already drafted from {fix[:12]}: {path.parent / reference} exists")
    listing = ["diff-tree", "-r", "-z", "--name-only"]
    code = [file for file in split_paths(git(repo, *listing, parent, fix)) if not matches_any(file, TEST_FILES)]
    tests = [file for file in split_paths(git(repo, *listing, "--diff-filter=d", parent, fix)) if file not in code]
    if not code:
        raise SeamtapError(f"{fix[:12]} changes nothing but tests, so it is no fix")
    contents = {f"{hidden}/{file}": git(repo, "cat-file", "blob", f"{fix}:{file}") for file in tests}
    contents[reference] = git(repo, "--literal-pathspecs", "diff-tree", "--patch", "--binary", parent, fix, "--", *code)
    for place, data in contents.items():
        (path.parent / place).parent.mkdir(parents=True, exist_ok=True)
        (path.parent / place).write_bytes(data)
    cases = [file for file in tests if re.search(r"(^|[._-])(test|spec)", Path(file).name) and "conftest" not in file]
    checks = [
        f"{runner} {shlex.join(files)}"
        for ending, runner in _RUNNERS.items()
        if (files := [file for file in cases if file.endswith(ending)])
    ]
    folders = sorted({f"{Path(file).parent}/**" if "/" in file else file for file in [*code, *tests]})
    lines = [
        "\n[[tasks]]",
        f"id = {_toml(name)}",
        f'source = "commit {fix[:12]}"',
        'type = "bug"',
        f"repo = {relative}",
        f'commit = "{parent}"  # the one before the fix',
        "# Rewrite this: a commit's message gives the fix away. Say what a user would have reported.",
        f"prompt = {_toml(message)}",
        "setup = []",
        f"scope = {_toml(folders)}  # where the fix was made; widen it to all that you would accept",
        "forbidden = []",
        'ignore = ["junit.xml"]  # what running the tests leaves behind',
        *([f"hidden_tests = {_toml(hidden)}  # the tests as the fix left them"] if tests else []),
        f"must_pass = {_toml(checks)}  # {'a guess from the names of its tests' if checks else 'fill this in'}",
        "regression = []  # the rest of your tests",
        f"reference_patch = {_toml(reference)}\n",
    ]
    return name, "\n".join(lines)
