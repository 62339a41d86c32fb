"""Compare runs by their logged metrics and their hyperparameters."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from watcher.metrics.curves import is_zero_invalid
from watcher.runs.models import RunSnapshot


class MetricSummary(NamedTuple):
    """The values of one key in one run. The extrema are None if it has no valid value."""

    last: float | None
    minimum: float | None
    maximum: float | None

    @classmethod
    def from_run(cls, run: RunSnapshot, key: str) -> Self:
        if key not in run.history.keys:
            return cls(None, None, None)
        series, last = run.history.get_series(key), run.history.latest_values.get(key)
        # A loss of 0 that represents NaN must not rank first in a sweep.
        if is_zero_invalid(run, key):
            values = series.filter_finite_nonzero().values
        else:
            values = series.filter_finite().values
        if not len(values):
            return cls(last, None, None)
        return cls(last, float(values.min()), float(values.max()))

    def get_best_value(self, higher_is_better: bool | None) -> float | None:
        """Return the best value, or the last one if the direction is unknown (None)."""
        if higher_is_better is None:
            return self.last
        return self.maximum if higher_is_better else self.minimum


def get_logged_keys(runs: Iterable[RunSnapshot]) -> list[str]:
    """Return the sorted union of the keys that `runs` have logged."""
    return sorted({key for run in runs for key in run.history.keys})


def get_majority_direction(runs: Iterable[RunSnapshot], key: str) -> bool | None:
    """Return whether a higher `key` is better according to most `runs`, or None for a tie.

    Best values are comparable only if all runs use the same direction.
    """
    votes = Counter(run.detection.is_higher_better(key) for run in runs if key in run.history.keys)
    return None if votes[True] == votes[False] else votes[True] > votes[False]


def sort_by_metric(runs: Sequence[RunSnapshot], key: str) -> list[RunSnapshot]:
    """Return `runs` with the best value of `key` first, and those without a finite value last.

    If the direction is unknown, the order is by last value, descending.
    """
    higher_is_better = get_majority_direction(runs, key)

    def get_sort_value(run: RunSnapshot) -> float:
        value = MetricSummary.from_run(run, key).get_best_value(higher_is_better)
        if value is None or not math.isfinite(value):
            return math.inf
        return value if higher_is_better is False else -value

    return sorted(runs, key=get_sort_value)


def get_differing_hyperparameters(runs: Iterable[RunSnapshot]) -> list[str]:
    """Return the hyperparameters, other than `run_name`, that have several values in `runs`."""
    values_by_name = defaultdict(set)
    for run in runs:
        for name, value in run.hyperparameters.items():
            values_by_name[name].add(value)
    return [
        name for name, values in values_by_name.items() if len(values) > 1 and name != "run_name"
    ]
