"""One attempt at a trial: an agent in a fresh tree, behind its own proxy."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from seamtap.analyze.behaviour.answers import final_answer
from seamtap.analyze.behaviour.stalls import Thresholds
from seamtap.analyze.behaviour.trace import trace
from seamtap.harness import events
from seamtap.harness.record import agent_environment
from seamtap.harness.study.grading import prepare
from seamtap.harness.study.placeholders import fill
from seamtap.harness.study.processes import (
    Finished,
    InfrastructureFailure,
    Interrupted,
    clean_environment,
    read_ends,
    run_limited,
)
from seamtap.harness.study.study import Endpoint, HarnessSetup, Task, digests, secrets_of
from seamtap.harness.study.tree import place_files
from seamtap.harness.study.versions import installed_version
from seamtap.harness.study.workspace import Workspace, workspace
from seamtap.proxy.budgets import Budget
from seamtap.proxy.embedded import Recording, recording
from seamtap.proxy.seams import Seams
from seamtap.proxy.settings import Settings
from seamtap.recordings.blobs import pack
from seamtap.recordings.documents import replace_file
from seamtap.recordings.jsonvalues import as_text, storable
from seamtap.recordings.plan import INFRASTRUCTURE, NO_RESULT, TIMEOUT, Terms
from seamtap.recordings.reader import Run, read_run
from seamtap.recordings.records import MAX_BODY_BYTES, End, Event, Patch, now
from seamtap.recordings.redact import safe_text

KEPT_LOG = 8 << 20
KEPT_ANSWER = 1 << 20
_SERVER_SAYS_NO = (401, 403, 404, 429)  # a wrong key, model or API, or a rate limit


@dataclass(frozen=True)
class Order:
    terms: Terms
    labels: dict[str, str]
    task: Task
    agent: HarnessSetup
    endpoint: Endpoint
    study: Path
    out: Path
    retries: int
    inherited: bytes | None = None

    @property
    def secrets(self) -> list[str]:
        return [*secrets_of(self.agent.harness, self.task.card), os.environ.get(self.endpoint.key_env, "")]

    def settings(self) -> Settings:
        limits, price, endpoint = self.terms.budget, self.terms.price, self.endpoint
        return Settings(
            upstream=endpoint.upstream,
            out=self.out,
            budget=Budget(
                completion_tokens=limits.completion_tokens,
                tokens=limits.tokens,
                calls=limits.calls,
                cost=limits.cost,
                price=price.rates if price and limits.cost is not None else None,
            ),
            seams=Seams.parse(self.agent.harness.seams, Thresholds()),
            refusal_status=self.agent.harness.refusal_status,
            upstream_key=os.environ.get(endpoint.key_env) or None,
            upstream_ca=endpoint.ca,
            exclusive_server=endpoint.exclusive,
        )


def attempt(order: Order, number: int) -> None:
    """Records the agent's calls, logs, patch and end. An attempt that fails says so in its end, and raises."""
    config = {"study": msgspec.to_builtins(order.terms), "attempt": number}
    config["agent_version"] = installed_version(order.agent, order.study)
    with (
        recording(order.settings(), order.terms.trial, order.labels, config) as run,
        workspace(order.study, order.task, order.out) as space,
    ):
        try:
            _work(order, run, space)
        except Interrupted:
            run.end("interrupted")
            raise
        except (InfrastructureFailure, OSError) as error:
            run.writer.note(End(now(), INFRASTRUCTURE, cause=safe_text(str(error), order.secrets)))
            raise


def _work(order: Order, run: Recording, space: Workspace) -> None:
    agent, card, source = order.agent, order.task.card, order.terms.inherited
    tree = prepare(order.task, space, agent.harness.ignore)
    if source:
        tree.apply(order.inherited or b"", source.files)
    if digests(agent.context) != agent.harness.context:
        raise InfrastructureFailure(f"a context file of {agent.harness.name} has changed since the study began")
    place_files(tree.folder, agent.context)
    before, unseen_before = tree.snapshot(), tree.ignored_files(card.forbidden)

    finished, reason = _run_agent(order, run, space)

    after, unseen = tree.snapshot(), tree.ignored_files(card.forbidden)
    edited = tree.changed(before, after)
    files = sorted({*edited, *(source.files if source else ())} - agent.context.keys())
    change = tree.change(after, files)
    changed = sorted({*edited, *(path for path, _ in unseen.items() ^ unseen_before.items())})
    recorded = read_run(run.writer.folder)
    work = Patch("", [], storable(changed))
    if len(change.diff) <= MAX_BODY_BYTES:
        work.diff, work.files = pack(change.diff, 1 << 20), storable(files)
    else:
        reason = "patch_too_large"
    if card.type == "diagnosis":
        printed = safe_text(read_ends(space.private / "stdout.log", KEPT_ANSWER), order.secrets).strip()
        said = final_answer(trace(recorded))[:KEPT_ANSWER]
        work.answer = (printed or said) if agent.harness.answer == "stdout" or not recorded.calls else said
    run.writer.note(work)
    _require_working_server(recorded)
    run.writer.note(End(now(), reason, finished.exit_code, finished.seconds))


def _run_agent(order: Order, run: Recording, space: Workspace) -> tuple[Finished, str]:
    """How it ended, and the reason to store."""
    harness, card = order.agent.harness, order.task.card
    files, logs = space.trial / "files", [space.private / "stdout.log", space.private / "stderr.log"]
    files.mkdir()
    prompt_file, reported = files / "prompt.txt", files / "events.jsonl"
    prompt_file.write_text(card.prompt, encoding="utf-8")
    try:
        with run.proxy() as url:
            values = space.places | {"base_url": url, "anthropic_url": url.removesuffix("/v1"), "task": card.id}
            values |= {"model": order.endpoint.model.id, "files": str(files), "prompt_file": str(prompt_file)}
            for name, text in order.agent.files.items():
                (files / name).write_text(fill(text, values), encoding="utf-8")
            values["prompt"] = card.prompt
            environment = agent_environment(clean_environment(space.trial / "home", harness.pass_env), url)
            environment = {"OPENAI_API_KEY": "dummy", "ANTHROPIC_API_KEY": "dummy"} | environment
            environment |= {events.VARIABLE: str(reported)}
            environment |= {name: fill(value, values) for name, value in (card.env | harness.env).items()}
            command = [fill(word, values) for word in (*harness.wrap, *harness.command)]
            run.started = time.monotonic()
            finished = run_limited(command, space.trial / "repo", environment, card.budget.seconds or 0, *logs)
    finally:
        for log in filter(Path.exists, logs):
            replace_file(run.writer.folder / log.name, safe_text(read_ends(log, KEPT_LOG), order.secrets).encode())
    if harness.wrap and finished.exit_code in (125, 126, 127) and not run.writer.tally.calls:
        raise InfrastructureFailure(f"`wrap` could not start the agent: {read_ends(logs[1], 600).strip()}")
    claimed = [] if reported.is_symlink() else list(events.read_events(reported, order.secrets))
    run.writer.note(*(Event(now(), *event) for event in claimed))
    reason = next((as_text(data.get("reason")) for name, data in reversed(claimed) if name == "end"), "")[:200]
    if finished.exit_code is None:
        return finished, TIMEOUT
    # An agent must not be able to claim another attempt.
    return finished, "exited" if reason in ("", *NO_RESULT) else reason


def _require_working_server(run: Run) -> None:
    """Decided before grading, so that a retry is never a second chance given only to failures."""
    last = next((call for call in reversed(run.calls) if call.is_model_call), None)
    if last and (response := last.response):
        has_failed = response.outcome == "upstream_error" or response.status in _SERVER_SAYS_NO
        if has_failed and trace(run).ended != "finished":
            problem = response.cause or response.error or f"status {response.status}"
            raise InfrastructureFailure(f"the server failed call {last.number}, the agent's last: {problem[:300]}")
