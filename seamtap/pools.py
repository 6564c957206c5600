"""Worker pools."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from functools import partial
from typing import Any

from seamtap.analyze.pool import Pool


def _spread(executor: Executor, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    for future in as_completed([executor.submit(function, item) for item in items]):
        yield future.result()


@contextlib.contextmanager
def for_trials(jobs: int | None = None, ray: str | None = None) -> Iterator[Pool]:
    """Threads, since a trial spends its time waiting for other processes. Trials start in their order."""
    from seamtap.harness.study.processes import STOPPING

    executor = ThreadPoolExecutor(jobs or 1)
    try:
        yield partial(_spread, executor)
    finally:
        STOPPING.set()  # after Ctrl-C or an error, the trials still running record that they were interrupted
        executor.shutdown(cancel_futures=True)
        STOPPING.clear()
