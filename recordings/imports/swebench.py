"""The official SWE-bench grader's reports, and reference patches."""

from collections.abc import Iterator
from pathlib import Path

from seamtap.recordings.diffs import patched_files
from seamtap.recordings.errors import SeamtapError
from seamtap.recordings.imports.model import Attestation
from seamtap.recordings.imports.sources import Sources, read_json, read_json_lines, read_text
from seamtap.recordings.jsonvalues import Json, as_count, as_object, as_objects, as_text
from seamtap.recordings.records import Grade, now

# A task that was never graded counts as unresolved, as in the grader's own rate. Later entries win.
_LISTS = {
    "submitted": None,
    "pending": None,
    "incomplete": False,
    "completed": False,
    "failed": False,
    "error": False,
    "unresolved": False,
    "empty_patch": False,
    "ambiguous_failure": False,
    "infra_failure": False,
    "resolved": True,
}


def was_never_submitted(verdict: Attestation) -> bool:
    """The grader lists the whole rest of its dataset in this way."""
    return verdict.grade.details.get("status") == "incomplete"


def read(sources: Sources) -> Iterator[Attestation]:
    for path in sources.files(".json"):
        document = as_object(read_json(path))
        if "resolved_ids" in document:
            yield from _run_report(path, document, sources)
        elif isinstance(document.get("resolved"), bool):
            named = path.resolve().parent.name if path.stem == "report" else path.stem
            yield _instance(path, as_text(document.get("instance_id")) or named, document)
        elif document and all(isinstance(as_object(each).get("resolved"), bool) for each in document.values()):
            yield from (_instance(path, task, report) for task, report in document.items())
        else:
            sources.pass_over(path, "a SWE-bench run report or instance report")


def _instance(path: Path, task: str, report: Json) -> Attestation:
    details = {key: value for key, value in report.items() if key != "resolved"}
    return Attestation(Grade(now(), "swebench", report["resolved"], details=details), str(path), task)


def _run_report(path: Path, report: Json, sources: Sources) -> Iterator[Attestation]:
    statuses: dict[str, str] = {}
    for status in _LISTS:
        tasks = report.get(f"{status}_ids", [])
        if not isinstance(tasks, list) or not all(map(as_text, tasks)):
            raise SeamtapError(f"{path}: {status}_ids is not a list of instance ids")
        if status == "resolved" and (both := [task for task in tasks if statuses.get(task) == "unresolved"]):
            raise SeamtapError(f"{path} lists {both[0]} as both resolved and unresolved")
        statuses |= dict.fromkeys(tasks, status)
        if f"{status}_ids" in report and as_count(report.get(f"{status}_instances")) not in (None, len(set(tasks))):
            sources.warn(
                f"{path} states {report[f'{status}_instances']} {status} instances, but lists {len(set(tasks))}"
            )
    if as_count(report.get("total_instances")) not in (None, len(statuses)):
        sources.warn(f"{path} states {report['total_instances']} instances in all, but lists {len(statuses)}")
    for task, status in statuses.items():
        yield Attestation(Grade(now(), "swebench-run", _LISTS[status], details={"status": status}), str(path), task)


def read_references(sources: Sources) -> Iterator[Attestation]:
    """SWE-bench task files, with `instance_id` and `patch`; or diffs named TASK.patch."""
    for path in sources.files(".json", ".jsonl", ".patch", ".diff"):
        if path.suffix in (".patch", ".diff"):
            patches = {path.stem: read_text(path)}
        else:
            tasks = [row for _, row in read_json_lines(path)] if path.suffix == ".jsonl" else read_json(path)
            patches = {as_text(task.get("instance_id")): as_text(task.get("patch")) for task in as_objects(tasks)}
        files = {task: list(patched_files(patch)) for task, patch in patches.items() if task}
        if not any(files.values()):
            sources.pass_over(path, "a diff, or a file of tasks with `instance_id` and `patch`")
        for task, names in files.items():
            if names:
                yield Attestation(Grade(now(), "reference", None, reference_files=names), str(path), task)
