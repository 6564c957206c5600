"""Scripts that rewrite files, which is how many agents edit them. Running one is an edit, and no check."""

import re
from functools import lru_cache

_WRITES = re.compile(r"""open\([^()\n]{0,200}["'][wa][bt+]?["']|\.write_text\(|writeFileSync\(""")
_QUOTED_PATH = re.compile(r"""["']([\w./-]{1,200}\.[A-Za-z]{1,5})["']""")
_BUILDS_AN_EXAMPLE = re.compile(r"makedirs\(|mkdir\(|mkdtemp|TemporaryDirectory|NamedTemporaryFile")
_SCRIPT = re.compile(r"\.(?:py|js|rb|pl|sh)$")
CHECKING_NAME = re.compile(r"test|repro|verify|check", re.I)


def writes(script: str) -> bool:
    is_writing = ("open(" in script or "write" in script) and _WRITES.search(script) is not None
    return is_writing and not _BUILDS_AN_EXAMPLE.search(script)


@lru_cache(maxsize=2)  # asked once for each part of a command
def rewritten_files(script: str, name: str = "") -> tuple[str, ...]:
    """`name` is that of the file that the script is saved in."""
    is_editor = not name or (_SCRIPT.search(name) and not CHECKING_NAME.search(name.rpartition("/")[2]))
    return tuple(dict.fromkeys(_QUOTED_PATH.findall(script)))[:20] if is_editor and writes(script) else ()
