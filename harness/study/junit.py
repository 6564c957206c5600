"""Per-test results, from whatever JUnit XML a check wrote into its tree."""

import os
from pathlib import Path
from xml.etree import ElementTree

from seamtap.recordings.plan import CaseResult

MAX_BYTES = 64 << 20
Stamps = dict[str, tuple[int, int]]
_NOT_SEARCHED = {".git", "node_modules", "site-packages"}


def xml_files(tree: Path) -> Stamps:
    found = {}
    for folder, inner, files in os.walk(tree):
        inner[:] = set(inner) - _NOT_SEARCHED
        for path in (os.path.join(folder, name) for name in files if name.endswith(".xml")):
            if os.path.isfile(path) and not os.path.islink(path):
                found[path] = ((status := os.stat(path)).st_size, status.st_mtime_ns)
    return found


def results_since(tree: Path, before: Stamps) -> dict[str, CaseResult]:
    """A report that was there before the check is not the check's: the patch may have brought it."""
    results: dict[str, CaseResult] = {}
    for path, stamp in sorted(xml_files(tree).items()):
        if stamp != before.get(path) and stamp[0] <= MAX_BYTES:
            for name, result in parse(Path(path).read_bytes()):
                results[name] = "failed" if results.get(name) == "failed" else result
    return results


def parse(data: bytes) -> list[tuple[str, CaseResult]]:
    try:
        root = ElementTree.fromstring(data)
    except (ElementTree.ParseError, ValueError, LookupError):
        return []
    return [
        ("::".join(filter(None, (case.get("classname"), case.get("name")))), _result(case))
        for case in (root.iter("testcase") if root.tag in ("testsuite", "testsuites") else ())
    ]


def _result(case: ElementTree.Element) -> CaseResult:
    tags = {each.tag for each in case}
    if tags & {"failure", "error"}:
        return "failed"
    return "skipped" if "skipped" in tags or case.get("status") in ("notrun", "disabled") else "passed"
