"""The samples of `trainer_history` and `trainer_history_onset`, for one key of one run."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from watcher.history.series import FloatArray
from watcher.metrics.curves import select_downsampled_indices, smooth_series
from watcher.runs.models import RunSnapshot

_MS_PER_STEP = 1000  # Grafana's server would round some steps incorrectly at 1 ms.
_MAX_UNIX_SECONDS = 1e15  # A log can contain any time, and a larger one would overflow.
_UNSMOOTHED_KEYS = ("learning_rate", "epoch")  # Like the evaluation keys, these have no noise.


class Axis(StrEnum):
    STEP = "step"
    TIME = "time"


@dataclass(frozen=True)
class CurveOptions:
    """The transformations of a curve, in the order in which they apply. Bounds are inclusive."""

    smoothing: float = 0
    min_step: float = -math.inf
    max_step: float = math.inf
    start_ms: int = -(2**63)
    end_ms: int = 2**63 - 1
    max_points: int | None = None
    placeholder: bool = False  # Whether an empty curve is replaced with one NaN.


class Curve(NamedTuple):
    """Parallel arrays, in which the steps and the timestamps are strictly increasing."""

    steps: NDArray[np.int64]
    timestamps_ms: NDArray[np.int64]
    values: FloatArray

    def select_points(self, indices: slice | NDArray[np.intp]) -> Curve:
        return Curve(self.steps[indices], self.timestamps_ms[indices], self.values[indices])


def build_history_curve(run: RunSnapshot, key: str, axis: Axis, options: CurveOptions) -> Curve:
    """Return the points of `key` after applying all of `options`."""
    curve = _clip_curve(_build_full_curve(run, key, axis, options.smoothing), options)
    if options.max_points and len(curve.values) > options.max_points:
        return curve.select_points(select_downsampled_indices(curve.values, options.max_points))
    if options.placeholder and not len(curve.values):
        return _build_placeholder(axis, options)
    return curve


def build_onset_curve(
    run: RunSnapshot, key: str, axis: Axis, options: CurveOptions, onset_step: int
) -> Curve:
    """Return the last finite point at or before `onset_step`, if it is within the bounds."""
    curve = _build_full_curve(run, key, axis, options.smoothing)
    indices = np.flatnonzero((curve.steps <= onset_step) & np.isfinite(curve.values))
    return _clip_curve(curve.select_points(indices[-1:]), options)


def _build_full_curve(run: RunSnapshot, key: str, axis: Axis, smoothing: float) -> Curve:
    is_smoothed = key not in _UNSMOOTHED_KEYS and not key.startswith("eval_")
    values = smooth_series(run, key, smoothing if is_smoothed else 0)
    steps = run.history.get_series(key).steps
    if not (steps[1:] > steps[:-1]).all():  # The last value logged at each step is used.
        steps, reverse_indices = np.unique(steps[::-1], return_index=True)
        values = values[::-1][reverse_indices]
    if axis is Axis.STEP:
        return Curve(steps, steps * _MS_PER_STEP, values)
    return _build_time_curve(run, steps, values)


def _build_time_curve(run: RunSnapshot, steps: NDArray[np.int64], values: FloatArray) -> Curve:
    """Interpolate the times of `steps`, omitting those outside the range of known times."""
    known = run.row_times.timestamps
    if not len(known):
        return Curve(steps[:0], steps[:0], values[:0])
    span = _find_span(steps, known.steps.item(0), known.steps.item(-1))
    steps = steps[span]
    seconds = run.row_times.get_times(steps).clip(0, _MAX_UNIX_SECONDS)
    timestamps_ms = (seconds * 1000).astype(np.int64)
    if not (timestamps_ms[1:] > timestamps_ms[:-1]).all():
        # A row follows its predecessor by at least 1 ms. Later rows never move an earlier one.
        offsets = np.arange(len(steps))
        timestamps_ms = np.maximum.accumulate(timestamps_ms - offsets) + offsets
    return Curve(steps, timestamps_ms, values[span])


def _clip_curve(curve: Curve, options: CurveOptions) -> Curve:
    curve = curve.select_points(_find_span(curve.steps, options.min_step, options.max_step))
    return curve.select_points(_find_span(curve.timestamps_ms, options.start_ms, options.end_ms))


def _find_span(sorted_values: NDArray[np.int64], minimum: float, maximum: float) -> slice:
    """Return the slice of `sorted_values` from `minimum` to `maximum`, inclusive."""
    # `searchsorted` would convert the entire array to compare it with a float.
    return slice(bisect_left(sorted_values, minimum), bisect_right(sorted_values, maximum))


def _build_placeholder(axis: Axis, options: CurveOptions) -> Curve:
    """Return one NaN in the query's range, which keeps a run's color the same in every panel."""
    step = 0 if options.min_step == -math.inf else math.ceil(options.min_step)
    timestamp_ms = step * _MS_PER_STEP if axis is Axis.STEP else options.end_ms
    timestamps_ms = np.array([min(max(timestamp_ms, options.start_ms), options.end_ms)])
    return Curve(timestamps_ms // _MS_PER_STEP, timestamps_ms, np.array([math.nan]))
