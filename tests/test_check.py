import json
import shutil

import pytest

from tests.builders import make_run, reseal
from tests.support import seamtap


@pytest.fixture
def published(out):
    make_run(out, "good", [(100, 10), (200, 20)], True, harness="a")
    make_run(out, "bad", [(300, 30)], False, harness="a")
    seamtap("publish", out)
    return out


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_untouched_set_passes_anywhere_whatever_its_index_and_nothing_is_written(published, tmp_path):
    moved = published.rename(tmp_path / "moved")
    (moved / "index.db").write_text("rubbish")
    before = snapshot(moved)
    assert seamtap("check", moved).stdout.startswith("OK: 6 files unchanged")
    assert snapshot(moved) == before


def fewer_tokens(lines):
    return [line.replace(b'"prompt_tokens":300', b'"prompt_tokens":30') for line in lines]


def edit_lines(path, change):
    path.write_bytes(b"".join(change(path.read_bytes().splitlines(keepends=True))))


def edit_claims(folder, change):
    claims = json.loads((folder / "claims.json").read_text())
    change(claims)
    (folder / "claims.json").write_text(json.dumps(claims))


TAMPERINGS = {
    "bad/wire.jsonl, line 3: the hash chain breaks": lambda at: edit_lines(at / "bad/wire.jsonl", fewer_tokens),
    "line 3: call 1: prompt_tokens is 30, but its body gives 300": lambda at: reseal(
        at / "bad/wire.jsonl", fewer_tokens
    ),
    "line 2: call 1: a request body does not match its digest": lambda at: reseal(
        at / "bad/wire.jsonl", lambda lines: [line.replace(b"turn 0", b"turn 9") for line in lines]
    ),
    "good/wire.jsonl has changed": lambda at: edit_lines(at / "good/wire.jsonl", lambda lines: lines[:3]),
    "bad/wire.jsonl is missing": lambda at: shutil.rmtree(at / "bad"),
    "extra/wire.jsonl was added": lambda at: make_run(at, "extra"),
    "is a copy of the run good": lambda at: shutil.copytree(at / "good", at / "good2"),
    "bad/grade-0001.jsonl belongs to another run": lambda at: shutil.copy(at / "good/grade-0001.jsonl", at / "bad"),
    "rate is claimed as 0.75, recomputed as 0.5": lambda at: edit_claims(
        at, lambda claims: claims["figures"][0]["rows"][0].update(rate=0.75)
    ),
    "states no figure": lambda at: edit_claims(at, lambda claims: claims["figures"].clear()),
}


@pytest.mark.parametrize("finding", TAMPERINGS)
def test_tampering_fails_and_is_named(published, finding):
    TAMPERINGS[finding](published)
    assert finding in seamtap("check", published, status=1).stdout


def test_a_set_that_contradicts_itself_is_not_published(published):
    before = (published / "claims.json").read_bytes()
    reseal(published / "bad/wire.jsonl", fewer_tokens)
    assert "nothing was published" in seamtap("publish", published, status=1).stderr
    assert (published / "claims.json").read_bytes() == before


@pytest.mark.parametrize(
    ("text", "error"),
    [(None, "seamtap publish"), ("{", "not JSON"), ("[]", "not a claims file"), ('{"format": 9}', "Upgrade")],
)
def test_bad_claims_are_a_clear_error(published, text, error):
    (published / "claims.json").unlink()
    if text:
        (published / "claims.json").write_text(text)
    assert error in seamtap("check", published, status=1).stderr
