"""The names inside a recording set."""

import re

from seamtap.recordings.errors import WrongUsage

WIRE = "wire.jsonl"
RUN = "run.jsonl"
GRADES = "grade-*.jsonl"
PLAN = "plan.json"
CLAIMS = "claims.json"
INDEX = "index.db"

_SAFE = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+=@-]{0,127}")


def is_run_name(name: str) -> bool:
    return _SAFE.fullmatch(name) is not None and not name.lower().startswith((PLAN, CLAIMS, INDEX))


def require_run_name(name: str) -> str:
    if not is_run_name(name):
        raise WrongUsage(
            f"{name[:140]!r} is not a safe run name. Use up to 128 letters, digits and _ . + = @ -, "
            f"starting with a letter, digit or _, and not with {PLAN}, {CLAIMS} or {INDEX}."
        )
    return name
