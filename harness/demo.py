"""The demo: a small agent, in two variants, repairs settings files through the real proxy."""

import http.client
import json
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from seamtap.harness.standin import MODEL, stand_in, tool_call
from seamtap.proxy.embedded import recording
from seamtap.proxy.settings import Settings
from seamtap.recordings.jsonvalues import Json

# The setting to change, its new value, and the file that the prompt names. One prompt names a file that is gone.
TASKS = {"port": ("8080", "app.ini"), "retries": ("5", "app.ini"), "workers": ("4", "old.ini")}
_TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "required": required}}}
    for name, required in (("read", ["path"]), ("write", ["path", "text"]))
]


def policy(request: Json) -> Json:
    """Read the file, follow an error's hint if there is one, write the change, and say so."""
    messages = request["messages"]
    asked = re.match(r"Set (\w+) to (\w+) in (\S+)", messages[0]["content"])
    assert asked
    key, value, path = asked.groups()
    last = messages[-1]["content"]
    if len(messages) == 1 or last.startswith("error"):
        return tool_call(request, "read", path=path if len(messages) == 1 else last.split()[-1])
    if last == "written":
        return {"role": "assistant", "content": f"{key} is now {value}."}
    path = json.loads(messages[-2]["tool_calls"][0]["function"]["arguments"])["path"]
    return tool_call(request, "write", path=path, text=re.sub(rf"{key} = \w+", f"{key} = {value}", last))


def agent(base_url: str, prompt: str, files: dict[str, str], reports_errors: bool) -> None:
    messages: list[Json] = [{"role": "user", "content": prompt}]
    url = urlsplit(base_url)
    for _ in range(8):
        connection = http.client.HTTPConnection(url.netloc)
        body = json.dumps({"model": MODEL, "messages": messages, "tools": _TOOLS})
        connection.request("POST", f"{url.path}/chat/completions", body, {"Content-Type": "application/json"})
        messages.append(json.load(connection.getresponse())["choices"][0]["message"])
        connection.close()
        if not messages[-1].get("tool_calls"):
            return
        (call,) = messages[-1]["tool_calls"]
        arguments = json.loads(call["function"]["arguments"])
        if call["function"]["name"] == "write":
            files[arguments["path"]], result = arguments["text"], "written"
        elif arguments["path"] in files:
            result = files[arguments["path"]]
        elif reports_errors:
            result = f"error: no such file; there is {' '.join(files)}"
        else:
            return
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


def record_demo(out: Path) -> Iterator[str]:
    """Record and grade each variant on each task. Yields each run's name when it is done."""
    with stand_in(policy) as upstream:
        for harness in ("reports-errors", "stops-on-error"):
            for task, (value, path) in TASKS.items():
                files = {"app.ini": "port = 80\nretries = 1\nworkers = 2\n"}
                labels = {"harness": harness, "model": MODEL, "task": task}
                with recording(Settings(upstream=upstream, out=out), f"{harness}.{task}", labels) as run:
                    with run.proxy() as base_url:
                        agent(base_url, f"Set {task} to {value} in {path}", files, harness == "reports-errors")
                    run.end("exited", 0)
                    run.writer.grade("demo", f"{task} = {value}\n" in files["app.ini"], {})
                yield run.writer.name
