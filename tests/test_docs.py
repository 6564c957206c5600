import re
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

from tests.builders import make_run
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_python_examples_run(upstream, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("docs/python.md", "python")).replace("http://127.0.0.1:8000", upstream.url), {})
    assert "greeting {'task': 'greet'} True" in capsys.readouterr().out


@pytest.mark.parametrize("tool", ["jq", "sqlite-utils", "duckdb"])
def test_the_query_recipes_work_on_a_torn_file(out, monkeypatch, tool):
    with (make_run(out, "a", [(1234, 5)]) / "wire.jsonl").open("a") as file:
        file.write('{"type":"requ')
    monkeypatch.chdir(out.parent)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    subprocess.run(["seamtap", "index", "runs"], check=True)
    (recipe,) = [line for line in blocks("docs/format.md", "sh")[0].splitlines() if line.startswith(tool)]
    if tool == "duckdb":
        assert duckdb.sql(recipe.split('"')[1]).fetchall()[0][1] == 1234
    elif not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    else:
        assert "1234" in subprocess.run(recipe, shell=True, capture_output=True, text=True, check=True).stdout
