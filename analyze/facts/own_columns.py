"""An experimenter's own columns: the public functions of a Python file, each of a run."""

import inspect
import math
import numbers
import runpy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from seamtap.recordings.errors import SeamtapError
from seamtap.recordings.reader import Run

Value = float | str | None
Metrics = Mapping[str, Callable[[Run], object]]


def load_metrics(path: Path) -> Metrics:
    """Runs the file, as `python FILE` would."""
    try:
        defined = runpy.run_path(str(path), run_name="seamtap_metrics")
    except Exception as error:
        raise SeamtapError(f"{path} could not be loaded: {type(error).__name__}: {error}") from None
    found = {
        name: value
        for name, value in defined.items()
        if inspect.isfunction(value) and value.__module__ == "seamtap_metrics" and not name.startswith("_")
    }
    if not found:
        raise SeamtapError(f"{path} defines no function; each public one takes a run, and becomes a column")
    return found


def measure(metrics: Metrics, run: Run) -> dict[str, Value]:
    values: dict[str, Value] = {}
    for name, function in metrics.items():
        try:
            value = function(run)
        except Exception as error:
            raise SeamtapError(f"the metric {name} failed on {run.name}: {type(error).__name__}: {error}") from None
        if isinstance(value, numbers.Real):
            values[name] = float(value) if math.isfinite(value) else None
        elif value is None or isinstance(value, str):
            values[name] = value
        else:
            raise SeamtapError(f"the metric {name} gave a {type(value).__name__}; it must give a number, text or None")
    return values


def merge(values: Sequence[Value]) -> Value:
    """The mean of numbers, or the commonest text. None is left out."""
    known = [value for value in values if value is not None]
    counts = [value for value in known if isinstance(value, float)]
    return None if not known else fmean(counts) if len(counts) == len(known) else Counter(known).most_common(1)[0][0]
