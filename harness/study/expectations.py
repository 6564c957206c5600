"""Which tests a patch must pass, from runs of the card's checks with and without its reference patch."""

import re
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from seamtap.recordings.plan import Card, Check, ExpectedTests

# What runners report in place of the tests that they could not load.
_NO_TEST = re.compile(r"^[^:]*$|_FailedTest|initializationError|failed to run|\[(build|setup) failed\]")


def with_reference(card: Card, checks: Sequence[Check], restored: Collection[str]) -> ExpectedTests:
    """Those that passed, apart from the reference patch's own: another fix need not write the same tests."""
    own = {PurePosixPath(path).stem for path in card.reference_files if path not in (*restored, *card.hidden_tests)}
    return [
        [name for name in passed if _module_of(name) not in own] if (passed := check.named("passed")) else None
        for check in checks
    ]


def _module_of(test: str) -> str:
    *_, outer, last = ["", *test.partition("::")[0].split(".")]
    return outer if last[:1].isupper() else last


def without_reference(card: Card, frozen: Sequence[Check]) -> ExpectedTests:
    """The tests that ran at the frozen commit, unless the agent is free to change them."""
    expected: ExpectedTests = []
    for check in frozen:
        ran = check.named("passed") + (check.named("failed") if check.kind == "must_pass" else [])
        expected.append([name for name in ran if card.protected and not _NO_TEST.search(name)] if ran else None)
    return expected


def in_both(one: ExpectedTests, other: ExpectedTests) -> ExpectedTests:
    """A test whose name has a time or a random number in it cannot be asked for."""
    return [
        None if ours is None else sorted(set(ours) & set(theirs or ())) for ours, theirs in zip(one, other, strict=True)
    ]
