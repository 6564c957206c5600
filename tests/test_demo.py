from tests.support import rows, seamtap


def test_the_demo_records_publishes_and_checks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = seamtap("demo").stdout
    assert "stand-in" in output
    assert "OK: " in output
    found = rows("analyze", "demo-runs", "--by", "harness")
    assert [(row["labels"]["harness"], row["resolved"]) for row in found] == [
        ("reports-errors", 3),
        ("stops-on-error", 2),
    ]
    assert "demo-runs-2" in seamtap("demo").stdout
    assert "not empty" in seamtap("demo", "--out", "demo-runs", status=2).stderr
