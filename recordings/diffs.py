"""The files that a patch changes."""

import re

# A unified diff's file headers, git's own (all that a binary file or a rename has), and those of apply_patch.
_HEADER = re.compile(
    r'^--- "?(?:a/)?([^\t\r\n"]++).*+\n\+\+\+ "?(?:b/)?([^\t\r\n"]+)'
    r'|^diff --git "?a/([^\r\n]{1,1000}?)"? "?b/([^\r\n"]+)'
    r"|^\*\*\* (?:Update File|Add File|Delete File|Move to): ([^\r\n]+)",
    re.M,
)


def patched_files(patch: str) -> tuple[str, ...]:
    names = (name.strip() for found in _HEADER.findall(patch) for name in found)
    return tuple(dict.fromkeys(name for name in names if name not in ("", "/dev/null")))


def file_sections(patch: str) -> list[str]:
    """A git diff, cut into the part for each file."""
    return [section for section in re.split(r"^(?=diff --git )", patch, flags=re.M) if section]
