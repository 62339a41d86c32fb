"""The smoothing and downsampling of a curve, which remote read and `/api/history` share."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
lazy import polars as pl

from watcher.detection import TrainingType
from watcher.history.series import BoolArray, FloatArray
from watcher.runs.models import RunSnapshot

type _IndexArray = NDArray[np.intp]

_MIN_POINTS_FOR_ENDPOINTS = 8  # A smaller `max_points` is used for the extremes only.


class QueryError(Exception):
    """A query is malformed or exceeds a limit. The message is for the client."""


def parse_step(name: str, text: str) -> float:
    """Parse the step in the parameter `name`. Like the other parsers, this raises `QueryError`."""
    return _parse_number(name, text, float, math.isfinite, "a finite number")


def parse_smoothing(name: str, text: str) -> float:
    constraint = "a number of at least 0 and less than 1"
    return _parse_number(name, text, float, lambda weight: 0 <= weight < 1, constraint)


def parse_max_points(name: str, text: str) -> int:
    return _parse_number(name, text, int, lambda count: count >= 2, "an integer of at least 2")


def _parse_number[Number: (int, float)](
    name: str,
    text: str,
    number_type: Callable[[str], Number],
    is_valid: Callable[[Number], bool],
    constraint: str,
) -> Number:
    with suppress(ValueError):
        if is_valid(value := number_type(text)):
            return value
    raise QueryError(f"{name} must be {constraint}, not {text!r:.100}")


def is_zero_invalid(run: RunSnapshot, key: str) -> bool:
    """Return whether an exact 0 of `key` represents NaN, or a batch without labels.

    The loss of a policy run can legitimately be 0.
    """
    return key.endswith("loss") and run.detection.training_type is not TrainingType.POLICY


def smooth_series(run: RunSnapshot, key: str, weight: float) -> FloatArray:
    """Return the debiased exponential moving average of `key`. A `weight` of 0 disables it.

    Non-finite values and invalid zeros are returned unchanged, and are not averaged.
    """
    series = run.history.get_series(key)
    if not weight:
        return series.values
    is_valid = np.isfinite(series.values)
    if is_zero_invalid(run, key):
        is_valid &= series.values != 0
    if is_valid.all():
        return pl.Series(series.values).ewm_mean(alpha=1 - weight).to_numpy()
    valid_values = pl.Series(np.where(is_valid, series.values, np.nan), nan_to_null=True)
    return np.where(is_valid, valid_values.ewm_mean(alpha=1 - weight).to_numpy(), series.values)


def select_downsampled_indices(values: FloatArray, max_points: int) -> _IndexArray:
    """Return at most `max_points` sorted indices that preserve the shape of `values`.

    They include the endpoints, non-finite values, and the minimum and maximum of each bucket.
    """
    is_finite = np.isfinite(values)
    endpoints = [0, len(values) - 1] if max_points >= _MIN_POINTS_FOR_ENDPOINTS else []
    index_groups = [np.array(endpoints, dtype=np.intp)]
    if not is_finite.all():
        max_nonfinite_count = max((max_points - len(endpoints) - 1) // 2, int(not is_finite.any()))
        index_groups.append(_downsample_nonfinite_values(~is_finite, max_nonfinite_count))
    remaining_count = max_points - sum(map(len, index_groups))
    indices = np.concatenate(
        [*index_groups, _downsample_finite_values(values, is_finite, remaining_count)]
    )
    indices.sort()
    return indices[np.append(True, indices[1:] > indices[:-1])]  # Faster than `np.unique`.


def _downsample_finite_values(
    values: FloatArray, is_finite: BoolArray, max_count: int
) -> _IndexArray:
    """Return at most `max_count` indices of finite `values`: each bucket's minimum and maximum.

    Buckets have equal widths in `values`, so an isolated finite value among NaNs has its own.
    """
    finite_count = np.count_nonzero(is_finite)
    if finite_count <= max_count:
        return np.flatnonzero(is_finite)
    # The first `wide_count` buckets have one more value, so the buckets form two matrices.
    width, wide_count = divmod(len(values), max_count // 2)
    split_index = wide_count * (width + 1)
    index_groups = []
    for find_extreme, fill_value in ((np.ndarray.argmin, np.inf), (np.ndarray.argmax, -np.inf)):
        filled = values if finite_count == len(values) else np.where(is_finite, values, fill_value)
        for start, end, stride in ((0, split_index, width + 1), (split_index, len(values), width)):
            offsets = find_extreme(filled[start:end].reshape(-1, stride), axis=1)
            index_groups.append(np.arange(start, end, stride) + offsets)
    indices = np.concatenate(index_groups)
    return indices[is_finite[indices]]


def _downsample_nonfinite_values(is_nonfinite: BoolArray, max_count: int) -> _IndexArray:
    """Return at most `max_count` indices, preferring the starts of intervals, then their ends."""
    indices = np.flatnonzero(is_nonfinite)
    is_start = np.diff(indices, prepend=-2) > 1
    is_end = np.diff(indices, append=len(is_nonfinite) + 1) > 1
    selected_indices = np.empty(0, np.intp)
    for mask in (is_start, is_end & ~is_start, ~is_end & ~is_start):
        sample = sample_evenly(indices[mask], max_count - len(selected_indices))
        selected_indices = np.append(selected_indices, sample)
    return selected_indices


def sample_evenly(indices: _IndexArray, max_count: int) -> _IndexArray:
    """Return at most `max_count` evenly spaced elements of `indices`, including both ends."""
    offsets = np.linspace(0, len(indices) - 1, min(max_count, len(indices)))
    return indices[offsets.round().astype(np.intp)]
