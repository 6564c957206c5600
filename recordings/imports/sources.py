"""Finding and reading the files to import."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seamtap.recordings.errors import SeamtapError, TooLarge

MAX_FILE_BYTES = 2 << 30


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise TooLarge(f"{path} is over {MAX_FILE_BYTES >> 30} GB; split it")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SeamtapError(f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise SeamtapError(f"{path}, line {first_line + error.lineno - 1}: not JSON: {error.msg}") from None
    except (ValueError, RecursionError):
        raise TooLarge(
            f"{path}, line {first_line}: nested too deeply, or has a number of thousands of digits"
        ) from None


def read_json(path: Path) -> Any:
    return _parse(read_text(path), path, 1)


def read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield number, _parse(line, path, number)


@dataclass
class Sources:
    """The paths that were named. In a folder, files of other kinds are passed over; a named file must be right."""

    paths: Sequence[Path]
    warn: Callable[[str], None]

    def files(self, *suffixes: str) -> list[Path]:
        found: dict[Path, Path] = {}
        for path in self.paths:
            if not path.exists():
                raise SeamtapError(f"{path} does not exist")
            inside = (each for each in sorted(path.rglob("*")) if each.suffix.lower() in suffixes and each.is_file())
            for each in [each for each in inside if not each.name.startswith((".", "~$"))] if path.is_dir() else [path]:
                found.setdefault(each.resolve(), each)
        return list(found.values())

    def pass_over(self, path: Path, expected: str) -> None:
        if path in self.paths:
            raise SeamtapError(f"{path} is not {expected}")
