"""Scripts that rewrite files, which is how many agents edit them. Running one is an edit, and no check."""

import re
from functools import lru_cache

_WRITES = re.compile(r"""open\([^()\n]{0,200}["'][wa][bt+]?["']|\.write_text\(|writeFileSync\(""")
_QUOTED_PATH = re.compile(r"""["']([\w./*-]{1,200}\.[A-Za-z]{1,5})["']""")
_BUILDS_AN_EXAMPLE = re.compile(r"makedirs\(|mkdir\(|mkdtemp|TemporaryDirectory|NamedTemporaryFile")
_SCRIPT = re.compile(r"\.(?:py|js|rb|pl|sh)$")
CODE = re.compile(r"\.(?:pyi?|pyx|[cm]?[jt]sx?|java|kt|scala|go|rs|cc?|cpp|h|hpp|cs|rb|php|swift|sh|toml|cfg|ya?ml)$")
CHECKING_NAME = re.compile(r"test|repro|verify|check", re.I)


def writes(script: str) -> bool:
    is_writing = ("open(" in script or "write" in script) and _WRITES.search(script) is not None
    return is_writing and not _BUILDS_AN_EXAMPLE.search(script)


def only_reports(script: str) -> bool:
    """Whether all that it writes is new data, such as a page that it has rendered."""
    paths = rewritten_files(script)
    return bool(paths) and "import" in script and "read" not in script and not any(map(CODE.search, paths))


@lru_cache(maxsize=2)  # asked once for each part of a command
def rewritten_files(script: str, name: str = "") -> tuple[str, ...]:
    """`name` is that of the file that the script is saved in."""
    if name and (not _SCRIPT.search(name) or CHECKING_NAME.search(name.rpartition("/")[2])):
        return ()
    paths = dict.fromkeys(_QUOTED_PATH.findall(script)) if writes(script) else {}
    # A saved program that writes a report or a table is no editor.
    return tuple(path for path in paths if not name or (CODE.search(path) and path != name))[:20]
