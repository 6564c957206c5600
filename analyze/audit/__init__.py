"""Publishing a set's figures, and checking them against its JSONL alone."""

from seamtap.analyze.audit.checking import check
from seamtap.analyze.audit.findings import Finding
from seamtap.analyze.audit.publishing import publish
from seamtap.analyze.audit.result import Audit, as_json

__all__ = ["Audit", "Finding", "as_json", "check", "publish"]
