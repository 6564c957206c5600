"""What release 0.1.0 offered to programs is still there."""

import importlib
import inspect
import subprocess
import sys

import pytest

from tests.support import ROOT

DATA = ROOT / "tests/data"
MODULES = {module: names for module, *names in map(str.split, (DATA / "released-names.txt").read_text().splitlines())}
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
            signature.bind(**dict.fromkeys(positional + by_keyword))


def test_the_released_manuals_code_runs_unchanged(upstream, tmp_path):
    code = (DATA / "released-example.txt").read_text().replace("http://127.0.0.1:8000", upstream.url)
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "greeting {'task': 'greet'} True" in done.stdout and done.returncode == 0, done.stderr
