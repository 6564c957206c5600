"""Four real agents under their own keys at once, and a real Prometheus. Run with `make test-agents`."""

import json
import os
import shutil
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest

from seamtap.harness.standin import stand_in
from seamtap.harness.study.loading import RECIPES
from seamtap.proxy.embedded import serving
from tests.gateway import Gateway, Server, free_port, key_of, signed, user
from tests.real.scripted import chat_policy, handle_other_apis
from tests.real.test_recipes import PROGRAMS
from tests.support import ROOT, STREAM, Client, ask, eventually, rows

MODELS = {"claude-code": "typed", "codex": "typed", "opencode": "chat", "aider": "chat"}


def work(folder, harness, url):
    """As its recipe starts it, which keeps it offline. Only its URL and its key are the team's."""
    recipe, name = tomllib.loads((RECIPES / f"{harness}.toml").read_text()), f"user-of-{harness}"
    home, tree = folder / harness / "home", folder / harness / "tree"
    tree.mkdir(parents=True), home.mkdir()
    (tree / "calc.py").write_text("def add(a, b):\n    return a - b\n")
    (home / "prompt").write_text(prompt := "Fix add() in calc.py.")
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm a"
    dates = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "2026-01-01T00:00Z")  # a prompt has its hash
    subprocess.run(commit, shell=True, cwd=tree, env=os.environ | dates, check=True)
    words = recipe["settings"] | recipe.get("sandbox_settings", {}) | {"program": ROOT / PROGRAMS[harness]}
    words |= {
        "model": MODELS[harness],
        "base_url": f"{url}/v1",
        "files": home,
        "prompt": prompt,
        "prompt_file": home / "prompt",
    }

    def filled(text):
        for word, value in words.items():
            text = text.replace(f"{{{word}}}", str(value))
        return text.replace("dummy", key_of(name))

    for file, text in recipe.get("files", {}).items():
        (home / file).write_text(filled(text))
    variables = {"OPENAI_API_BASE": "{base_url}", "ANTHROPIC_BASE_URL": url, **recipe["env"]}
    variables |= {
        "OPENAI_API_KEY": "dummy",
        "ANTHROPIC_API_KEY": "dummy",
        "PATH": os.environ["PATH"],
        "HOME": str(home),
    }
    command = [filled(word) for word in recipe["command"] if word != "{args}"]
    variables = {key: filled(value) for key, value in variables.items()}
    done = subprocess.run(command, cwd=tree, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    assert "a + b" in (tree / "calc.py").read_text(), done.stdout + done.stderr


def test_four_agents_at_once_each_get_their_own_labelled_runs(tmp_path):
    with stand_in(chat_policy) as chat, serving(handle_other_apis) as typed:
        upstreams = [{"url": chat, "models": ["chat"]}, {"url": typed, "models": ["typed"]}]
        gateway = Gateway(tmp_path, upstreams=upstreams, users=[user(f"user-of-{harness}") for harness in MODELS])
        with gateway.running(), ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda harness: work(tmp_path, harness, gateway.client.url), MODELS))
    found = rows("runs", gateway.out)
    print("", *(f"{row['run']}: {row['labels']}, {row['calls']} calls" for row in found), sep="\n")
    assert [row["labels"] for row in found] == [{"harness": each, "user": f"user-of-{each}"} for each in sorted(MODELS)]
    assert all(row["calls"] >= 2 and not row["lower_bound"] for row in found)


@pytest.mark.skipif(not shutil.which("prometheus"), reason="prometheus is not installed")
def test_prometheus_scrapes_the_admin_port_and_each_query_of_the_dashboard_has_data(tmp_path, stack):
    server, examples = stack.enter_context(Server("m")), ROOT / "examples/gateway"
    whole = server.answer
    server.answer = lambda served: served.stream(STREAM) if served.json.get("stream") else whole(served)
    gateway = stack.enter_context(Gateway(tmp_path, server, users=[user("a")]).running())
    scrape = (examples / "prometheus.yml").read_text().replace("15s", "1s")
    (tmp_path / "prometheus.yml").write_text(scrape.replace("8802", str(gateway.settings["admin_port"])))
    address = f"127.0.0.1:{free_port()}"
    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    ]
    stack.callback(stack.enter_context(subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL)).terminate)
    panels = json.loads((examples / "grafana.json").read_text())["panels"]
    waiting = [target["expr"] for panel in panels for target in panel["targets"]]

    def has_data(query):
        for variable, value in {
            "__rate_interval": "1m",
            "__range": "1m",
            "user": ".*",
            "harness": ".*",
            "model": ".*",
        }.items():
            query = query.replace(f"${variable}", value)
        found = Client(f"http://{address}").get(f"/api/v1/query?{urlencode({'query': query})}").json["data"]["result"]
        return any(each["value"][1] != "NaN" for each in found)

    def all_have_data():
        gateway.call("a"), gateway.call("nobody"), gateway.client.post(ask(stream=True), headers=signed("a"))
        try:
            waiting[:] = [query for query in waiting if not has_data(query)]
        except (ConnectionError, ValueError):
            return False  # it is still starting
        return not waiting

    print(f"\n{len(waiting)} queries")
    eventually(all_have_data, 60)
    subprocess.run(["promtool", "check", "metrics"], input=gateway.admin.get("/metrics").body, check=True)
