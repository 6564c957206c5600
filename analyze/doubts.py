"""What a reader of a rate should know about the runs behind it, in sentences."""

from collections import Counter
from collections.abc import Iterator, Sequence

from seamtap.analyze.summary import Summary
from seamtap.recordings.plan import CHEATS
from seamtap.recordings.terminal import counted


def _some(runs: Sequence[Summary]) -> str:
    return f"{counted(len(runs), 'run')} ({runs[0].name}{' and others' * bool(runs[1:])})"


def other_models(runs: Sequence[Summary]) -> Iterator[str]:
    """A label is only what somebody typed."""
    pairs = Counter((run.row["labels"].get("model"), ", ".join(run.row["wire_models"])) for run in runs)
    for (label, served), count in pairs.items():
        if label and served and label != served:
            yield f"in {counted(count, 'run')} labelled model={label}, the model on the wire is {served}"


def doubtful_verdicts(runs: Sequence[Summary]) -> Iterator[str]:
    resolved = [run for run in runs if run.resolved]
    if found := [run for run in resolved if run.row["verdict_rests_on"] == "exit_status"]:
        yield f"an exit status alone, with no test's own result, resolved {_some(found)}"
    for cheat in CHEATS:
        if found := [run for run in resolved if run.value(cheat)]:
            yield f"the resolved runs include {_some(found)} with the violation {cheat}"
    if found := [run for run in runs if run.row["left_out"]]:
        first = "".join((found[0].row["left_out"] or [])[:1])
        yield f"the patch lacks some of the agent's changes in {_some(found)}, such as {first}"
    if found := [run for run in runs if run.trial.is_repeat]:
        yield f"an earlier result was deleted, and its trial run again, for {_some(found)}"
