"""How work is spread. Commands are handed real pools by the entry point; the functions here only call one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

# Applies a function to each item, and yields the results in any order.
WorkerPool = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]


def in_turn(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    return map(function, items)


class WorkerPools(Protocol):
    def for_trials(self, jobs: int | None, ray: str | None) -> AbstractContextManager[WorkerPool]: ...

    def for_runs(self, ray: str | None) -> AbstractContextManager[WorkerPool]: ...
