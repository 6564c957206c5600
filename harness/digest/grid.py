"""Running the digest task in each cell, through the proxy."""

from collections.abc import Iterator, Sequence

import msgspec

from seamtap.analyze.behaviour.trace import trace
from seamtap.analyze.facts import digest
from seamtap.harness.agent.client import ChatModel, ModelFailed
from seamtap.harness.agent.loop import Stop
from seamtap.harness.digest import task
from seamtap.harness.digest.cells import CELLS, SEAMS
from seamtap.proxy.embedded import Recording, recording
from seamtap.proxy.settings import Settings
from seamtap.recordings.reader import Run, read_run

_SAMPLING = {"temperature": 0.3, "max_tokens": 256}


def run_grid(
    settings: Settings, model: str, repetitions: int = 3, cells: Sequence[str] = tuple(CELLS)
) -> Iterator[Run]:
    """Yields each run once it is graded. Every cell has its turn before any is repeated, with the same seed."""
    for repetition in range(1, repetitions + 1):
        for cell in cells:
            labels = {
                "harness": "reference",
                "model": model,
                "task": "digest",
                "cell": cell,
                "repetition": str(repetition),
            }
            config = {
                "harness_seams": {seam: seam not in CELLS[cell] for seam in SEAMS},
                "digest": msgspec.to_builtins(task.RULES),
            }
            with recording(settings, f"{cell}.{repetition}", labels, config) as run:
                _run_one(run, model, cell, repetition)
            yield read_run(run.writer.folder)


def _run_one(run: Recording, model: str, cell: str, seed: int) -> None:
    try:
        with run.proxy() as base_url:
            agent = task.digest_agent(
                ChatModel(base_url, model, sampling=_SAMPLING | {"seed": seed}), CELLS[cell], run.event
            )
            agent.run(task.PROMPT)
        run.end("answered")
    except Stop as stop:
        run.end(str(stop))
    except (ModelFailed, KeyboardInterrupt) as error:
        run.end("server_failed" if isinstance(error, ModelFailed) else "interrupted")  # and so left ungraded
        raise
    seen = digest.on_the_wire(trace(read_run(run.writer.folder)), task.RULES)
    run.writer.grade("digest", seen.final_is_in_band and seen.published > 0, msgspec.to_builtins(seen))
