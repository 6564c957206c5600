import json
import subprocess

import pytest

from seamtap.proxy.embedded import serving
from seamtap.proxy.replay import Replay
from seamtap.recordings import RecordingSet
from tests.support import CHAT, VLLM, WITH_USAGE, Client, ask, completion, delta, rows, spawn


@pytest.fixture
def replaying(stack, out):
    return lambda: Client(stack.enter_context(serving(Replay(RecordingSet(out)).handle)))


def test_an_agent_gets_what_it_got_directly_or_through_another_proxy(upstream, proxied, replaying, out, tmp_path):
    upstream.owner, client = "vllm", proxied()
    answers = [
        (ask("plain"), lambda served: served.send(completion())),
        (ask("stream", stream=True), lambda served: served.play(VLLM["chat_stream_continuous"])),
        (ask("usage", **WITH_USAGE), lambda served: served.play(VLLM["chat_stream_continuous"])),
        (ask("error"), lambda served: served.play(VLLM["err_overflow_stream"])),
        (ask("cut", stream=True), lambda served: served.stream([delta("a")], end=False)),
    ]

    def converse(through):
        seen = []
        for request, upstream.answer in answers:
            answer = through.post(request)
            seen.append((answer.status, answer.body, answer.is_whole))
        return seen

    original, server = converse(client), replaying()
    assert converse(server) == original
    assert converse(proxied(upstream=server.url, out=tmp_path / "again")) == original
    timeless = dict.fromkeys(("started", "last_call"))
    assert [row | timeless for row in rows("runs", tmp_path / "again")] == [row | timeless for row in rows("runs", out)]
    assert len(upstream.seen) == len(answers)


def test_identical_requests_get_their_answers_in_order_and_by_run(upstream, proxied, replaying):
    upstream.answer = lambda served: served.send(completion(str(len(upstream.seen))))
    client = proxied()
    for run in "aab":
        client.post(ask(), f"/r/{run}{CHAT}")
    server = replaying()
    respelled = json.dumps(dict(reversed(ask().items())), indent=2).encode()
    texts = [server.post(respelled, f"/r/{run}{CHAT}").json["choices"][0]["message"]["content"] for run in "baaa"]
    assert texts == ["3", "1", "2", "1"]


def turns(*texts, **more):
    return {"messages": [{"role": "user", "content": text} for text in texts], "temperature": 0, **more}


@pytest.mark.parametrize(
    ("request_body", "words"),
    [
        (
            turns("task", "took 5s"),
            "call 2 of default; it first differs at messages[1].content, "
            'character 5: recorded "took 3s", sent "took 5s"',
        ),
        (turns("task", temperature=1), "call 1 of default; it first differs at temperature: recorded 0, sent 1"),
        (turns("task", seed=1), "at seed, which was not recorded"),
        (turns("task", "took 3s", "more"), "at messages[2]: 2 items were recorded, and 3 sent"),
        (b"rubbish", "at the body, character 0"),
    ],
)
def test_a_miss_fails_and_shows_where_it_first_differs(proxied, replaying, request_body, words):
    client = proxied()
    client.post(turns("task"))
    client.post(turns("task", "took 3s"))
    answer = replaying().post(request_body)
    assert (answer.status, answer.headers["x-should-retry"]) == (404, "false")
    assert words in answer.json["error"]["message"]


def test_the_command_serves_and_exits_1_after_a_miss(proxied, out):
    proxied().post(ask())
    with spawn("replay", out, log=subprocess.PIPE) as server:
        assert [server.post(ask()).json, server.post(ask("new")).status] == [completion(), 404]
        server.process.terminate()
        assert ("first differs" in server.process.stderr.read(), server.process.wait()) == (True, 1)
