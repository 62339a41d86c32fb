"""Series indexed by step: the values of one log key, and the times at which steps were reached."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from watcher.history.array import AppendOnlyArray

type FloatArray = NDArray[np.float64]
type BoolArray = NDArray[np.bool_]
type RowIndexArray = NDArray[np.uint32]

LOG_ROUNDING_TOLERANCE = 1e-8  # ms-swift logs eight decimals.

EMPTY_STEPS = AppendOnlyArray.from_values(np.empty(0, np.int64))
EMPTY_FLOATS = AppendOnlyArray.from_values(np.empty(0, np.float64))

_MAX_RECENT_SAMPLES = 32
_MIN_SAMPLE_INTERVAL_SECONDS = 1


class MetricSeries:
    """The values of one log key, oldest first, as read-only arrays.

    `steps` takes linear time, and so does `row_indices` in a filtered series. The cost of
    everything else is independent of the length.
    """

    __slots__ = ("_array", "_history_steps", "_row_indices", "_selection", "values")

    def __init__(
        self,
        array: AppendOnlyArray[np.float64],
        row_indices: RowIndexArray,
        history_steps: NDArray[np.int64],
        selection: RowIndexArray | None = None,
    ) -> None:
        """In a filtered series, `selection` has each value's index in `row_indices`."""
        self._array = array
        self._row_indices = row_indices
        self._history_steps = history_steps
        self._selection = selection
        self.values = array.values

    def __len__(self) -> int:
        return len(self.values)

    @property
    def row_indices(self) -> RowIndexArray:
        """The index of each value's row in the history. Unlike steps, these never repeat."""
        return self._row_indices if self._selection is None else self._row_indices[self._selection]

    @property
    def steps(self) -> NDArray[np.int64]:
        return self._history_steps.take(self.row_indices)

    def get_row_index(self, index: int) -> int:
        """Return the history row of `values[index]`."""
        if self._selection is not None:
            index = self._selection.item(index)
        return self._row_indices.item(index)

    def get_step(self, index: int) -> int:
        """Return the step of `values[index]`."""
        return self._history_steps.item(self.get_row_index(index))

    def get_steps(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the steps of `values[indices]`."""
        unfiltered_indices = indices if self._selection is None else self._selection[indices]
        return self._history_steps[self._row_indices[unfiltered_indices]]

    def count_before_row(self, row_index: int) -> int:
        """Return the number of values logged before the history row at `row_index`."""
        count = count_indices_below(self._row_indices, row_index)
        return count if self._selection is None else count_indices_below(self._selection, count)

    def aggregate[ResultT](
        self, update_function: Callable[..., ResultT], *arguments: Hashable
    ) -> ResultT:
        """Return a cached aggregate of `values`. See `AppendOnlyArray.aggregate`."""
        return self._array.aggregate(update_function, *arguments)

    def filter_finite(self) -> MetricSeries:
        """Return the series without NaN and infinite values."""
        return self._filter_values(np.isfinite)

    def filter_finite_nonzero(self) -> MetricSeries:
        """Return the series without non-finite values, or the 0 that is logged instead of NaN."""
        return self._filter_values(_is_finite_nonzero)

    def _filter_values(self, predicate: Callable[[FloatArray], BoolArray]) -> MetricSeries:
        matches = self.aggregate(_update_filter_matches, predicate)
        if not matches:
            return self
        indices = matches.indices.values
        if self._selection is not None:
            return MetricSeries(matches.values, self.row_indices[indices], self._history_steps)
        return MetricSeries(matches.values, self._row_indices, self._history_steps, indices)


def count_indices_below(sorted_indices: RowIndexArray, limit: int) -> int:
    """Return the number of `sorted_indices` that are less than `limit`, in logarithmic time."""
    # With a Python int, numpy would first convert the entire array to int64.
    return int(sorted_indices.searchsorted(np.uint32(limit)))


def _is_finite_nonzero(values: FloatArray) -> BoolArray:
    return np.logical_and(np.isfinite(values), values)


class _FilterMatches(NamedTuple):
    indices: AppendOnlyArray[np.uint32]
    values: AppendOnlyArray[np.float64]


def _update_filter_matches(
    matches: _FilterMatches | tuple[()] | None,
    values: FloatArray,
    start_index: int,
    predicate: Callable[[FloatArray], BoolArray],
) -> _FilterMatches | tuple[()]:
    """Aggregate the `values` that satisfy `predicate`: `()` while all do, which avoids a copy."""
    mask = predicate(values[start_index:])
    if not matches:
        if np.count_nonzero(mask) == len(mask):
            return ()
        matches = _FilterMatches(
            AppendOnlyArray.from_values(np.arange(start_index, dtype=np.uint32)),
            AppendOnlyArray.from_values(values[:start_index]),
        )
    indices = (mask.nonzero()[0] + start_index).astype(np.uint32)
    return _FilterMatches(
        matches.indices.with_values(indices), matches.values.with_values(values[indices])
    )


class StepTimestamp(NamedTuple):
    seconds: float
    step: int  # The step that had been reached at that time.


@dataclass(frozen=True, eq=False)
class StepTimestamps:
    """The times at which one attempt reached its steps.

    `steps` is strictly increasing, and `seconds` is non-decreasing from an arbitrary origin. A
    live log provides a time for each row; otherwise there is one for each checkpoint.
    """

    steps: NDArray[np.int64] = field(default_factory=lambda: EMPTY_STEPS.values)
    seconds: FloatArray = field(default_factory=lambda: EMPTY_FLOATS.values)
    # A live log's latest timestamps, at least a second apart, for estimating the step rate. Unlike
    # the arrays, they can repeat a step, and they restart when the job's clock is set back.
    recent_samples: Sequence[StepTimestamp] = ()

    def __len__(self) -> int:
        return len(self.steps)


class StepTimestampRecorder:
    """Accumulates the timestamps of a growing log. Its results share their memory."""

    def __init__(self) -> None:
        self._steps = EMPTY_STEPS
        self._seconds = EMPTY_FLOATS
        self._pending_steps: list[int] = []
        self._pending_seconds: list[float] = []
        self._last_step = -1
        self._last_seconds = -math.inf
        self._recent_samples: deque[StepTimestamp] = deque(maxlen=_MAX_RECENT_SAMPLES)

    def add_timestamp(self, step: int, seconds: float) -> None:
        """Record that `step` had been reached at `seconds`."""
        if step > self._last_step and self._last_seconds <= seconds < math.inf:
            self._last_step, self._last_seconds = step, seconds
            self._pending_steps.append(step)
            self._pending_seconds.append(seconds)
        samples = self._recent_samples
        if samples and seconds < samples[-1].seconds:
            samples.clear()
        if not samples or seconds >= samples[-1].seconds + _MIN_SAMPLE_INTERVAL_SECONDS:
            samples.append(StepTimestamp(seconds, step))

    def get_timestamps(self) -> StepTimestamps:
        """Return all timestamps recorded so far, at a cost that depends on the new ones only."""
        if self._pending_steps:
            self._steps = self._steps.with_values(np.array(self._pending_steps, np.int64))
            self._seconds = self._seconds.with_values(np.array(self._pending_seconds, np.float64))
            self._pending_steps, self._pending_seconds = [], []
        return StepTimestamps(self._steps.values, self._seconds.values, tuple(self._recent_samples))
