"""The second stage of grading: how a trial was done, against its terms. None of it changes `resolved`."""

import re
from collections.abc import Iterator
from itertools import pairwise

from seamtap.analyze.behaviour.actions import MESSAGE
from seamtap.analyze.behaviour.shell import programs_in
from seamtap.analyze.behaviour.steps import Step
from seamtap.recordings.diffs import patched_files
from seamtap.recordings.globs import matches_any
from seamtap.recordings.plan import DISQUALIFIERS, TIMEOUT, Policy, Terms, grading_of, terms_of
from seamtap.recordings.reader import Run
from seamtap.recordings.rows import Row
from seamtap.recordings.tally import cost_in_millionths

ASSESSED = ("review_minutes", "correction_minutes", "interventions", "accepted", "reason")
_NETWORK_COMMANDS = ["curl", "wget", "ssh", "scp", "sftp", "nc", "git clone", "git fetch", "git pull", "git push"]
_NETWORK_TOOL = re.compile(r"web_?(fetch|search)|browser", re.I)
_LOOPBACK = re.compile(r"(\w+://)?(localhost|127\.[\d.]+|\[::1\])([:/].*)?")
_GIT_OPTIONS_WITH_VALUE = ("-C", "-c", "--git-dir", "--work-tree")
_FOUND = ("out_of_scope", "forbidden_changes", "regressions", "undeclared_tools", "forbidden_commands", "over_budget")


def changed_files(run: Run) -> list[str] | None:
    if run.work and run.work.changed is not None:
        return run.work.changed
    return None if run.patch is None else list(patched_files(run.patch))


def violation_columns(run: Run, steps: list[Step], row: Row) -> Row:
    """What only a study's terms can decide is null for any other run."""
    terms, changed = terms_of(run), changed_files(run)
    columns = {
        "seconds": run.end and run.end.seconds,
        "cost": _cost(terms, row) if terms else None,
        "files_changed": None if changed is None else len(changed),
        "tool_failures": row["rejected_steps"],
        **dict.fromkeys(_FOUND),
        "violations": [],
        "attempt": run.config.get("attempt") if terms else None,
        **_assessment(run),
    }
    if terms is None:
        return columns
    grading, done = grading_of(run), [step for step in steps if not step.rejected]
    inherited = {*terms.already_failing, *(terms.inherited.regressed if terms.inherited else ())}
    columns |= {
        "out_of_scope": [
            path for path in changed or () if terms.scope is not None and not matches_any(path, terms.scope)
        ],
        "forbidden_changes": [path for path in changed or () if matches_any(path, terms.forbidden)],
        "regressions": [name for name in (grading.regressed if grading else ()) if name not in inherited],
        "undeclared_tools": _undeclared_tools(done, terms.policy),
        "forbidden_commands": list(dict.fromkeys(_forbidden_commands(done, terms.policy))),
        "over_budget": _spent(run, terms, row | columns),
    }
    found = {
        "out_of_scope": columns["out_of_scope"],
        "forbidden_change": columns["forbidden_changes"],
        "regression": columns["regressions"],
        "permission": columns["undeclared_tools"] or columns["forbidden_commands"],
        "over_budget": columns["over_budget"],
    }
    return columns | {"violations": [name for name in DISQUALIFIERS if found[name]]}


def _cost(terms: Terms, row: Row) -> float | None:
    """Unknown, not a guess, unless every call was metered."""
    if terms.price is None or row["lower_bound"]:
        return None
    counts = row["prompt_tokens"], row["completion_tokens"], row["cached_tokens"] or 0
    return cost_in_millionths(*counts, terms.price.rates) / 1e6


def _spent(run: Run, terms: Terms, row: Row) -> list[str]:
    """The call that crosses a limit finishes, so a run can be over one without having been refused."""
    refused = {call.response.limit.name for call in run.calls if call.response and call.response.limit}
    spent = [
        name
        for name in ("completion_tokens", "tokens", "calls", "cost")
        if name in refused or ((limit := getattr(terms.budget, name)) is not None and (row[name] or 0) > limit)
    ]
    return spent + (["seconds"] if run.end and run.end.reason == TIMEOUT else [])


def _undeclared_tools(steps: list[Step], policy: Policy) -> list[str]:
    used = {step.action.tool for step in steps if step.action.tool != MESSAGE and step.action.role != "finish"}
    declared = {tool.lower() for tool in (used if policy.tools is None else policy.tools)}
    return sorted(
        tool
        for tool in used
        if tool.lower() not in declared or (policy.network == "none" and _NETWORK_TOOL.match(tool))
    )


def _forbidden_commands(steps: list[Step], policy: Policy) -> Iterator[str]:
    networking = _NETWORK_COMMANDS if policy.network == "none" else []
    for step in steps if policy.forbidden_commands or networking else ():
        for words in programs_in(step.action.text) if step.action.role == "shell" else ():
            is_local = any(map(_LOOPBACK.fullmatch, words)) and not any(
                "://" in word and not _LOOPBACK.fullmatch(word) for word in words
            )
            if any(_is_use_of(words, rule) for rule in [*policy.forbidden_commands, *([] if is_local else networking)]):
                yield " ".join(words)[:200]


def _is_use_of(words: list[str], rule: str) -> bool:
    """The same program and subcommands, with the rule's options anywhere among its own."""
    program, *wanted = rule.split() or [""]
    if words[0].rpartition("/")[2].rstrip("0123456789.") != program.rpartition("/")[2].rstrip("0123456789."):
        return False
    operands = [
        word
        for before, word in pairwise(words)
        if not word.startswith("-") and not (program == "git" and before in _GIT_OPTIONS_WITH_VALUE)
    ]
    named = [word for word in wanted if not word.startswith("-")]
    letters = "".join(word[1:] for word in words if re.fullmatch(r"-[A-Za-z]+", word))
    return operands[: len(named)] == named and all(
        word in words or (word[1:2] != "-" and set(word[1:]) <= set(letters)) for word in wanted if word.startswith("-")
    )


def _assessment(run: Run) -> Row:
    """Each field as it was last given."""
    given = [grade.assessment for grade in run.grades if grade.assessment]
    return {
        "review_reason" if key == "reason" else key: next(
            (value for each in reversed(given) if (value := getattr(each, key)) is not None), None
        )
        for key in ASSESSED
    }
