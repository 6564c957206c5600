"""Starting real agents: each gets an empty home, a dummy key, and none of this process's environment."""

import os
import subprocess
import time

from tests.support import ROOT, SEAMTAP

MINI = str(ROOT / ".venv-mini/bin/mini")
OPENCODE = str(ROOT / ".venv-opencode/node_modules/.bin/opencode")
QUIET = {
    "OPENAI_API_KEY": "dummy",
    "MSWEA_CONFIGURED": "1",
    "MSWEA_COST_TRACKING": "ignore_errors",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    **{f"OPENCODE_DISABLE_{what}": "1" for what in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")},
    "OPENCODE_CONFIG_CONTENT": '{"provider": {"lab": {"npm": "@ai-sdk/openai-compatible", "models": {"m": {}}, '
    '"options": {"baseURL": "{env:OPENAI_BASE_URL}", "apiKey": "dummy"}}}, "permission": "allow"}',
}


def mini(model, task, *settings):
    overrides = [word for setting in ("mini.yaml", *settings) for word in ("-c", setting)]
    return [MINI, "-m", f"openai/{model}", "-y", "--exit-immediately", "-t", task, *overrides]


def opencode(task):
    return [OPENCODE, "run", "--pure", "-m", "lab/m", task]


def record(upstream, folder, name, agent, *options):
    """Record `agent` working in `folder`/work, into `folder`/runs. The result also has the time it `ended`."""
    home, work = folder / f"home-{name}", folder / "work"
    home.mkdir()
    work.mkdir(exist_ok=True)
    command = [
        *SEAMTAP,
        "record",
        "--upstream",
        upstream,
        "--out",
        folder / "runs",
        "--run",
        name,
        *options,
        "--",
        *agent,
    ]
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), **QUIET}
    environment |= {name: os.environ[name] for name in ["SEAMTAP_UPSTREAM_KEY"] if name in os.environ}
    result = subprocess.run(
        command, cwd=work, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=900
    )
    result.ended = time.time()
    return result
