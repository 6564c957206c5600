"""Telling that files have changed, without reading them."""

import os
from pathlib import Path
from typing import NamedTuple


class FileStamp(NamedTuple):
    name: str
    size: int
    inode: int
    modified_ns: int
    changed_ns: int  # unlike the other time, no program can set it back


def file_stamps(folder: Path) -> list[FileStamp]:
    """Of the records and documents that are directly in it."""
    with os.scandir(folder) as entries:
        found = [(each.name, each.stat()) for each in entries if each.name.endswith((".json", ".jsonl", ".zst"))]
    return sorted(FileStamp(name, s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for name, s in found)
