"""Recorded tokens against a real server's own counters. Run with `make test-real UPSTREAM=URL`."""

import json
import os
import re
import time
import urllib.request

import pytest

from seamtap.proxy.embedded import recording
from seamtap.proxy.settings import Settings
from seamtap.recordings import read_run
from tests.real.agents import MINI, mini, record
from tests.support import CHAT, Client, eventually, hang_up, rows, seamtap, start_proxy

UPSTREAM = os.environ.get("UPSTREAM", "").rstrip("/").removesuffix("/v1")
KEY = {"Authorization": f"Bearer {os.environ.get('SEAMTAP_UPSTREAM_KEY', 'dummy')}", "Content-Type": "application/json"}
COUNTERS = {
    "vllm:prompt_tokens_total": "prompt_tokens",
    "vllm:generation_tokens_total": "completion_tokens",
    "llamacpp:tokens_predicted_total": "completion_tokens",  # its prompt counter leaves out cached tokens
}


def get(path):
    with urllib.request.urlopen(urllib.request.Request(UPSTREAM + path, headers=KEY)) as response:
        return response.read().decode()


def counters():
    """Read until they rest, since a server may publish them a moment after a call ends."""
    readings = []
    while len(readings) < 2 or readings[-1] != readings[-2]:
        time.sleep(1)
        readings.append({})
        for name, value in re.findall(r"^([\w:]+)(?:\{.*\})? (\S+)$", get("/metrics"), re.M):
            if name in COUNTERS:
                readings[-1][COUNTERS[name]] = readings[-1].get(COUNTERS[name], 0) + int(float(value))
    assert readings[-1], "the server has no token counters; llama.cpp needs --metrics"
    return readings[-1]


def change_since(before):
    return {key: value - before[key] for key, value in counters().items()}


@pytest.fixture(scope="module")
def model():
    return json.loads(get("/v1/models"))["data"][0]


def test_mini_swe_agents_totals_equal_the_servers_counters(model, tmp_path):
    before = counters()
    agent = mini(model["id"], "List the files here.", "agent.step_limit=3", "model.model_kwargs.max_tokens=48")
    result = record(UPSTREAM, tmp_path, "mini", agent)
    counted, (row,) = change_since(before), rows("analyze", tmp_path / "runs")
    print(f"\n{row['calls']} calls; recorded { ({key: row[key] for key in counted}) }; the server counted {counted}")
    assert (row["calls"] > 0, row["lower_bound"]) == (True, False), result.stdout + result.stderr
    assert {key: row[key] for key in counted} == counted
    seamtap("publish", tmp_path / "runs")
    seamtap("check", tmp_path / "runs")


def test_every_api_streamed_or_not_adds_up_to_the_counters(model, out):
    hello = [{"role": "user", "content": "Count to ten."}]
    requests = {
        CHAT: {"messages": hello, "max_tokens": 8},
        "/v1/completions": {"prompt": "One, two,", "max_tokens": 8},
        "/v1/responses": {"input": "Count to ten.", "max_output_tokens": 16},
        "/v1/messages": {"messages": hello, "max_tokens": 8},
    }
    before = counters()
    with start_proxy(upstream=UPSTREAM, out=out) as proxy:
        for path, request in requests.items():
            for stream in (False, True):
                assert proxy.post({"model": model["id"], "stream": stream, **request}, path, KEY).status == 200
    counted, (row,) = change_since(before), rows("analyze", out)
    assert ({key: row[key] for key in counted}, row["lower_bound"]) == (counted, False)


@pytest.mark.parametrize(
    "more", [{}, {"stream_options": {"include_usage": True}}, {"n": 2, "temperature": 1, "seed": 1}]
)
def test_a_stream_through_the_proxy_has_the_bytes_of_a_direct_one(model, out, more):
    if "n" in more and model["owned_by"] != "vllm":
        pytest.skip("llama.cpp serves several choices only with several slots")
    request = {"model": model["id"], "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "stream": True}

    def events(client):
        body = client.post(request | {"temperature": 0} | more, headers=KEY).body
        body = re.sub(
            rb'"id":"[^"]*"|"created":\d+|"timings":\{.*?\}|"cached_tokens":\d+', lambda found: found[0][:8], body
        )
        return sorted(body.split(b"\n\n")) if "n" in more else body  # choices interleave by chance

    with start_proxy(upstream=UPSTREAM, out=out) as proxy:
        assert events(proxy) == events(Client(UPSTREAM))
    assert rows("calls", out)[0]["usage"] == "final"


def test_an_aborted_streams_tokens_match_the_counters(model, out):
    if model["owned_by"] != "vllm":
        pytest.skip("only vLLM reports usage while it streams")
    before = counters()
    story = [{"role": "user", "content": "Tell a long story."}]
    with start_proxy(upstream=UPSTREAM, out=out) as proxy:
        request = {"model": model["id"], "messages": story, "max_tokens": 2000, "ignore_eos": True, "stream": True}
        connection = proxy.send(request, headers=KEY)
        response = connection.getresponse()
        for _ in range(40):
            response.readline()
        hang_up(connection)
        call = eventually(lambda: read_run(out / "default").call(1).response)
    counted = change_since(before)
    print(f"\naborted: recorded {call.prompt_tokens} + {call.completion_tokens}; the server counted {counted}")
    assert (call.outcome, call.usage, call.prompt_tokens) == ("client_aborted", "partial", counted["prompt_tokens"])
    assert 0 <= counted["completion_tokens"] - call.completion_tokens <= 5  # the chunks in flight


@pytest.mark.parametrize("bypass", [False, True])
def test_check_reconciles_a_recording_and_reports_a_request_around_the_proxy(model, out, bypass):
    hello = {"model": model["id"], "messages": [{"role": "user", "content": "Count to ten."}], "max_tokens": 8}
    several = {"n": 2, "temperature": 1} if model["owned_by"] == "vllm" else {}
    settings = Settings(upstream=UPSTREAM, out=out, upstream_key=os.environ.get("SEAMTAP_UPSTREAM_KEY"))
    with recording(settings, "run") as run, run.proxy() as url:
        proxy = Client(url.removesuffix("/v1"))
        for more in ({}, {"stream": True}, several, several | {"stream": True}):
            assert proxy.post(hello | more, headers=KEY).status == 200
        assert proxy.post(hello, "/v1/messages", KEY).status == 200
        if bypass:
            around = Client(UPSTREAM).post(hello, headers=KEY).json["usage"]
    seamtap("publish", out)
    print("\n" + seamtap("check", out, "--exclusive-server", status=bypass).stdout)
    (server,) = rows("check", out)["servers"]
    assert (server["status"], server["calls"]) == ("differs" if bypass else "exact", 5)
    assert server["unrecorded_completion_tokens"] == (around["completion_tokens"] if bypass else 0)


def test_a_study_runs_mini_swe_agent_through_its_recipe(model, lab):
    limits = ["-c", "agent.step_limit=2", "-c", "model.model_kwargs.max_tokens=48"]
    harness = {"recipe": "mini-swe-agent", "program": MINI, "args": limits}
    row = lab.study({"a": harness}, model={"id": model["id"], "upstream": UPSTREAM, "exclusive": True}).results()["a"]
    seamtap("publish", lab.out)
    print(f"\n{row['calls']} calls, {row['tokens']} tokens, resolved: {row['resolved']}")
    assert row["calls"] and row["resolved"] is not None and rows("check", lab.out)["servers"][0]["status"] == "exact"
