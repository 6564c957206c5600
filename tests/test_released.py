"""What release 0.1.0 offered to programs is still there."""

import collections
import importlib
import inspect
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

DATA = ROOT / "tests/data"
MODULES = {module: names for module, *names in map(str.split, (DATA / "released-names.txt").read_text().splitlines())}
MANUAL = (DATA / "released-python.txt").read_text()
del MODULES["seamtap.proxy.mitm_addon"]  # mitmproxy's own Python loads it


@pytest.mark.parametrize("path", MODULES)
def test_a_released_module_has_its_names_and_its_functions_their_parameters(path):
    module = importlib.import_module(path)
    for entry in MODULES[path]:
        name, _, listed = entry.removesuffix(")").partition("(")
        found = getattr(module, name)
        if listed:
            positional, _, by_keyword = (list(filter(None, part.split(","))) for part in listed.partition("*"))
            signature = inspect.signature(found)
            signature.bind(*positional, **dict.fromkeys(by_keyword))
            if re.search(rf"\b{name}\(", MANUAL):
                signature.bind(**dict.fromkeys(positional + by_keyword))


def test_the_released_manuals_code_runs_unchanged(upstream, tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.S)).replace("http://127.0.0.1:8000", upstream.url)
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "greeting {'task': 'greet'} True" in done.stdout and done.returncode == 0, done.stderr


def test_an_old_path_gives_the_same_module_however_it_is_imported():
    import seamtap.analyze.auditing.shelf
    from seamtap.analyze import stats
    from seamtap.analyze.audit import files
    from seamtap.analyze.auditing import shelf

    assert shelf is files is seamtap.analyze.auditing.shelf and shelf.Shelf is files.SetFiles
    assert stats is importlib.import_module("seamtap.analyze.statistics")
    assert not hasattr(files, "Cupboard")


def test_no_two_types_share_a_name():
    places = collections.defaultdict(list)
    for package in ("analyze", "harness", "proxy", "recordings"):
        for path in (ROOT / package).rglob("*.py"):
            for name in re.findall(r"^(?:class )?([A-Z][a-z]\w*)(?: = |[(:])", path.read_text(), re.M):
                places[name].append(path.name)
    assert len(places) > 200 and {name: paths for name, paths in places.items() if paths[1:]} == {}
