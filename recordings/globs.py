"""Which paths a task card's patterns name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(path: str, pattern: str) -> bool:
    """From the repository's root. A folder names all that is in it, and a bare wildcard such as *.pem any depth."""
    pattern = pattern.removeprefix("./")
    wanted = [part for part in pattern.split("/") if part not in ("", ".")]
    if "/" not in pattern.rstrip("/") and any(mark in pattern for mark in "*?"):
        wanted.insert(0, "**")
    parts = path.split("/")
    reached = {0}  # how many of the path's parts the pattern so far can have used
    for piece in wanted:
        if piece == "**":
            reached = set(range(min(reached), len(parts) + 1))
        else:
            # Equality first, for names such as [id].tsx.
            reached = {n + 1 for n in reached if n < len(parts) and (parts[n] == piece or fnmatchcase(parts[n], piece))}
        if not reached:
            return False
    return True


def matches_any(path: str, patterns: Iterable[str]) -> bool:
    return any(matches(path, pattern) for pattern in patterns)
