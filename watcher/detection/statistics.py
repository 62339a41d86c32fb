"""Statistics for the rules: streaks, extrema, downsampling and noise estimates.

The cost of each is independent of the run's length. It either reads a bounded number of values, or
is an aggregate that the series updates incrementally (see `AppendOnlyArray.aggregate`).
"""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from watcher.history import MetricSeries
from watcher.history.array import AppendOnlyArray
from watcher.history.series import BoolArray, FloatArray
from watcher.thresholds import Thresholds

WINDOW_SIZE = 2048  # The maximum number of points that a rule reads at one resolution.
FLOAT32_TOLERANCE = 1e-6  # For example, the standard deviation of equal rewards is not exactly 0.
_DOWNSAMPLING_FACTOR = 8
_NOISE_WINDOW_SIZE = 100
# For normal noise, the median absolute second difference is this many standard deviations.
_SECOND_DIFFERENCE_MEDIAN = 1.65

# Called as `predicate(values, *arguments)`. Returns one flag per value.
type Predicate = Callable[..., BoolArray]


def is_zero(values: FloatArray) -> BoolArray:
    flags: BoolArray = values == 0
    return flags


def is_nonfinite(values: FloatArray) -> BoolArray:
    return ~np.isfinite(values)


def is_at_most(values: FloatArray, limit: float) -> BoolArray:
    return values <= limit


def is_at_least(values: FloatArray, limit: float) -> BoolArray:
    return values >= limit


def _equals_previous(values: FloatArray) -> BoolArray:
    """Flag each value that equals its predecessor within float32 precision."""
    is_equal = np.abs(values[1:] - values[:-1]) <= FLOAT32_TOLERANCE * np.abs(values[1:])
    return np.concatenate([[False], is_equal])[: len(values)]


def get_step_before(series: MetricSeries, index: int) -> int:
    """Return the last step that the values before `index` confirm, or 0 if there are none."""
    return min(series.get_step(index - 1), series.get_step(index) - 1) if index else 0


class Streak(NamedTuple):
    """The consecutive values at the end of `series` that satisfy a predicate.

    Attributes:
        series: The complete series.
        start_index: The index of the first value, or `len(series)` if the streak is empty.
        max_previous_length: The row count of the longest earlier streak.
    """

    series: MetricSeries
    start_index: int
    max_previous_length: int

    @property
    def row_count(self) -> int:
        return len(self.series) - self.start_index

    @property
    def step_count(self) -> int:
        """The number of steps covered. A row covers all steps since the previous row."""
        if not self.row_count:
            return 0
        get_step = self.series.get_step
        if self.start_index:
            return get_step(-1) - get_step(self.start_index - 1)
        # A log can begin after a resume, so its first row covers no more steps than its second.
        return get_step(-1) - (max(2 * get_step(0) - get_step(1), 0) if self.row_count > 1 else 0)

    @property
    def start_step(self) -> int:
        return self.series.get_step(self.start_index)

    @property
    def start_row_index(self) -> int:
        """The index in the history of the streak's first row."""
        return self.series.get_row_index(self.start_index)

    @property
    def recent_values(self) -> FloatArray:
        """The last `WINDOW_SIZE` values of the streak."""
        return self.series.values[self.start_index :][-WINDOW_SIZE:]

    def format_period(self) -> str:
        """Return text such as "since step 610 (5 rows)"."""
        length = "1 row" if self.row_count == 1 else f"{self.row_count:,} rows"
        return f"since step {self.start_step:,} ({length})"

    def is_sustained(self, thresholds: Thresholds) -> bool:
        """Return whether the streak outlasts the steps that an fp16 scaler skips to calibrate."""
        return (
            self.row_count >= thresholds.sustained_min_rows
            and self.step_count >= thresholds.sustained_min_steps
        )

    def get_concurrent_values(self, other: MetricSeries) -> FloatArray:
        """Return the last `WINDOW_SIZE` values that `other` logged during the streak."""
        return other.values[other.count_before_row(self.start_row_index) :][-WINDOW_SIZE:]


def get_streak(series: MetricSeries, predicate: Predicate, *arguments: Hashable) -> Streak:
    """Return the trailing streak for which `predicate(values, *arguments)` is true.

    The flag of a value may depend on the preceding value, but on no other.
    """
    return Streak(series, *series.aggregate(_update_streak, predicate, *arguments))


def _update_streak(
    previous: tuple[int, int] | None,
    values: FloatArray,
    first_new_index: int,
    predicate: Predicate,
    *arguments: Hashable,
) -> tuple[int, int]:
    start_index, max_length = previous or (0, 0)
    overlap = min(first_new_index, 1)
    flags = predicate(values[first_new_index - overlap :], *arguments)[overlap:]
    false_offsets = (~flags).nonzero()[0]
    if not len(false_offsets):
        return start_index, max_length
    max_length = max(max_length, first_new_index + false_offsets.item(0) - start_index)
    if len(false_offsets) > 1:
        max_length = max(max_length, int((false_offsets[1:] - false_offsets[:-1]).max()) - 1)
    return first_new_index + false_offsets.item(-1) + 1, max_length


def get_dense_streak(
    series: MetricSeries, min_percent: int, predicate: Predicate, *arguments: Hashable
) -> Streak:
    """Return the trailing values in which the true flags most exceed `min_percent` of all flags.

    Unlike `get_streak`, this tolerates interruptions. `max_previous_length` is always 0.
    """
    start_index, _ = series.aggregate(_update_dense_streak, min_percent, predicate, *arguments)
    return Streak(series, start_index, 0)


def _update_dense_streak(
    previous: tuple[int, int] | None,
    values: FloatArray,
    first_new_index: int,
    min_percent: int,
    predicate: Predicate,
    *arguments: Hashable,
) -> tuple[int, int]:
    """Return the start and the sum of the maximum suffix. Integer weights avoid rounding errors."""
    start_index, total = previous or (0, 0)
    if first_new_index == len(values):
        return start_index, total
    sums = total + (100 * predicate(values[first_new_index:], *arguments) - min_percent).cumsum()
    offset = int(sums.argmin())
    if sums[offset] >= 0:
        return start_index, sums.item(-1)
    return first_new_index + offset + 1, sums.item(-1) - sums.item(offset)


def get_constant_streak(series: MetricSeries) -> Streak:
    """Return the trailing streak of equal values."""
    streak = get_streak(series, _equals_previous)
    return streak._replace(start_index=max(streak.start_index - 1, 0))


def find_streak_start(flags: BoolArray) -> int:
    """Return the index at which the trailing true flags begin, or `len(flags)` if there is none."""
    false_indices = (~flags).nonzero()[0]
    return false_indices.item(-1) + 1 if len(false_indices) else 0


def get_max_streak_length(flags: BoolArray) -> int:
    """Return the largest number of consecutive true flags."""
    boundaries = np.concatenate([[-1], (~flags).nonzero()[0], [len(flags)]])
    return int((boundaries[1:] - boundaries[:-1]).max()) - 1


class Extrema(NamedTuple):
    """The minimum and maximum of a series, each with the index of its first occurrence."""

    minimum: float = math.inf
    minimum_index: int = 0
    maximum: float = -math.inf
    maximum_index: int = 0


def get_extrema(series: MetricSeries) -> Extrema:
    """Return the extrema of `series`, whose values must be finite."""
    return series.aggregate(_update_extrema)


def _update_extrema(previous: Extrema | None, values: FloatArray, first_new_index: int) -> Extrema:
    minimum, minimum_index, maximum, maximum_index = previous or Extrema()
    if len(new_values := values[first_new_index:]):
        index = first_new_index + int(new_values.argmin())
        minimum, minimum_index = min((minimum, minimum_index), (values.item(index), index))
        index = first_new_index + int(new_values.argmax())
        if values.item(index) > maximum:
            maximum, maximum_index = values.item(index), index
    return Extrema(minimum, minimum_index, maximum, maximum_index)


class DownsampledSeries(NamedTuple):
    """The last `WINDOW_SIZE` block means of a series.

    Attributes:
        points: The mean of each complete block.
        block_size: The number of values in a block.
        start_index: The index in the series of the first value of the first point.
    """

    points: FloatArray
    block_size: int
    start_index: int


def downsample(series: MetricSeries, block_size: int) -> DownsampledSeries:
    points = series.values
    if block_size > 1:
        points = series.aggregate(_update_block_means, block_size).values
    start_index = max(len(points) - WINDOW_SIZE, 0) * block_size
    return DownsampledSeries(points[-WINDOW_SIZE:], block_size, start_index)


def iterate_resolutions(series: MetricSeries, min_points: int) -> Iterator[DownsampledSeries]:
    """Yield `series` at increasing block sizes from 1, while it has over `min_points` blocks.

    Block means reveal a drift that noise hides in single rows.
    """
    block_size = 1
    max_block_size = max(_DOWNSAMPLING_FACTOR**2, _get_full_range_block_size(series))
    while block_size <= max_block_size and len(series) > block_size * min_points:
        yield downsample(series, block_size)
        block_size *= _DOWNSAMPLING_FACTOR


def downsample_full_range(series: MetricSeries) -> DownsampledSeries:
    """Return `series` at the finest resolution that includes its first value."""
    return downsample(series, _get_full_range_block_size(series))


def _get_full_range_block_size(series: MetricSeries) -> int:
    block_size = 1
    while len(series) > block_size * WINDOW_SIZE:
        block_size *= _DOWNSAMPLING_FACTOR
    return block_size


def _update_block_means(
    previous: AppendOnlyArray[np.float64] | None,
    values: FloatArray,
    _first_new_index: int,
    block_size: int,
) -> AppendOnlyArray[np.float64]:
    means = AppendOnlyArray.from_values(values[:0]) if previous is None else previous
    new_values = values[len(means) * block_size : len(values) // block_size * block_size]
    if not len(new_values):
        return means
    return means.with_values(compute_block_means(new_values, block_size))


def compute_block_means(values: FloatArray, block_size: int) -> FloatArray:
    """Return the mean of each complete block. Blocks start at index 0, so appends change none."""
    end_index = len(values) // block_size * block_size
    return np.add.reduceat(values[:end_index], np.arange(0, end_index, block_size)) / block_size


def find_crossing_index(values: FloatArray, limit: float) -> int:
    """Return the index that best splits `values` into those below `limit` and those above it."""
    return int(np.concatenate([[0], (values - limit).cumsum()[:-1]]).argmin())


def mean(values: FloatArray) -> float:
    """Return the mean. On short arrays this is several times faster than `np.mean`."""
    return float(np.add.reduce(values)) / len(values)


def median(values: FloatArray) -> float:
    """Return the median. On short arrays this is several times faster than `np.median`."""
    sorted_values = np.sort(values)
    return float(sorted_values[(len(values) - 1) // 2] + sorted_values[len(values) // 2]) / 2


def estimate_robust_std(values: FloatArray) -> float:
    """Estimate the standard deviation of the last values around their trend, ignoring outliers."""
    window = values[-_NOISE_WINDOW_SIZE:]
    differences = window[1:] - window[:-1]
    if len(differences) <= 1:
        return 0.0
    return median(np.abs(differences[1:] - differences[:-1])) / _SECOND_DIFFERENCE_MEDIAN


def estimate_std(values: FloatArray) -> float:
    """Like `estimate_robust_std`, but including outliers, of which a sparse reward consists."""
    window = values[-WINDOW_SIZE:]
    differences = window[1:] - window[:-1]
    return math.sqrt(differences @ differences / len(differences) / 2) if len(differences) else 0.0
