"""How a proxy is set up."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from seamtap.proxy.address import Address, tls_context
from seamtap.proxy.budgets import Budget
from seamtap.proxy.seams import Seams
from seamtap.recordings.errors import WrongUsage

DEFAULT_MAX_BODY_MB = 128
DEFAULT_MAX_IN_FLIGHT_MB = 1024


@dataclass(frozen=True, kw_only=True)
class Settings:
    upstream: str = field(repr=False)
    out: Path = Path("runs")
    inject_usage: bool = True
    budget: Budget = field(default_factory=Budget)
    seams: Seams = field(default_factory=Seams)
    refusal_status: int = 401  # agents retry a 429 or a 400 for minutes, and stop on a 401 within seconds
    max_body_bytes: int = DEFAULT_MAX_BODY_MB << 20
    max_in_flight_bytes: int = DEFAULT_MAX_IN_FLIGHT_MB << 20
    fsync: bool = False
    client_key: str | None = field(default=None, repr=False)
    upstream_key: str | None = field(default=None, repr=False)
    upstream_ca: Path | None = None
    snapshots: bool = True  # ask the server for its identity and counters
    exclusive_server: bool = False  # nobody else uses it, so tokens that were not recorded are a finding

    def __post_init__(self) -> None:
        Address.parse(self.upstream)
        if self.upstream_ca:
            tls_context(self.upstream_ca)
        for key in (self.client_key, self.upstream_key):
            if key is not None and not (key.strip() == key != "" and key.isascii() and key.isprintable()):
                raise WrongUsage("a key must be printable ASCII, not empty, with no space or line break around it")

    def recorded(self) -> dict[str, Any]:
        """What a run stores of these settings. Keys are never among them."""
        return {
            "upstream": Address.parse(self.upstream).url,
            "inject_usage": self.inject_usage,
            "budget": {name: limit for name, limit in asdict(self.budget).items() if limit is not None},
            **self.seams.recorded(),
        }
