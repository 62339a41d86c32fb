"""Compare two histories, and classify a state change as an append, a rewind or a replacement.

A matching prefix hash proves an append without comparing any row, so a run that only appends
never loads polars. Polars diffs everything else. Where both sides logged a key at the same steps,
as two state files do, one expression compares the values by position. Other keys are grouped by
step and joined.
"""

from enum import StrEnum
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
lazy import polars as pl

from watcher.history import keys
from watcher.history.history import History, StateMetadata
from watcher.history.series import LOG_ROUNDING_TOLERANCE, FloatArray

# No two attempts match on all of these by chance. The runtimes distinguish even equal seeds.
_IDENTIFYING_KEYS = (
    *keys.LOSS,
    *keys.GRADIENT_NORM,
    *keys.LEARNING_RATE,
    *keys.EVAL_LOSS,
    *keys.REWARD,
    "eval_runtime",
    "train_runtime",
)
_MAX_FALLBACK_KEYS = 8  # The number of other keys compared if no identifying key is shared.
_FLOAT32_TOLERANCE = 2**-22  # Relative. Event files store 32-bit floats.
_BEFORE_ANY_STEP = -(2**62)


class ChangeType(StrEnum):
    """How a run's history changed between two states. The values appear in metrics."""

    APPEND = "append"  # All previous rows remain, and new ones follow.
    REWIND = "rewind"  # Only a prefix of the previous rows remains.
    REPLACEMENT = "replacement"  # The two have no prefix in common.


class PrefixHash(NamedTuple):
    """The hash of the first `byte_count` bytes of a state file's `log_history`."""

    byte_count: int
    digest: bytes


class HashedState(Protocol):
    """The part of a parsed state file that classifying a change needs."""

    @property
    def history(self) -> History: ...

    @property
    def metadata(self) -> StateMetadata: ...

    @property
    def prefix_hash(self) -> PrefixHash | None:
        """The hash of all its rows, or None if it has no rows or they could not be located."""

    @property
    def matched_prefix_hash(self) -> PrefixHash | None:
        """The `prefix_hash` of an earlier state whose bytes it was verified to repeat."""


class HistoryDiff(NamedTuple):
    """The result of comparing two histories at the steps where both logged the same key."""

    last_common_step: int | None  # The last step at which they match, before any conflict.
    first_conflict_step: int | None  # The first step at which they differ by more than rounding.


def classify_change(previous: HashedState, current: HashedState) -> ChangeType | None:
    """Return how `current` differs from `previous`, or None if both have the same rows."""
    if extends_state(current, previous):
        return ChangeType.APPEND if len(current.history) > len(previous.history) else None
    if diff_histories(previous.history, current.history).last_common_step is None:
        return ChangeType.REPLACEMENT
    return ChangeType.REWIND


def extends_state(state: HashedState, earlier: HashedState) -> bool:
    """Return whether the history of `state` begins with all the rows of `earlier`."""
    matched_hash = state.matched_prefix_hash
    if state is earlier or (matched_hash and matched_hash == earlier.prefix_hash):
        return True
    row_count = len(earlier.history)
    if not row_count:  # The checkpoint was saved before the first row was logged.
        return not state.history.count_rows_through(earlier.metadata.global_step)
    if row_count > len(state.history):
        return False
    prefix = state.history.head(row_count)
    return (
        prefix.last_step == earlier.history.last_step
        and diff_histories(earlier.history, prefix).first_conflict_step is None
    )


def diff_histories(
    left: History, right: History, after_step: int = _BEFORE_ANY_STEP
) -> HistoryDiff:
    """Compare the values that `left` and `right` both logged at steps above `after_step`."""
    aligned_pairs: list[_SeriesPair] = []
    unaligned_pairs: list[_SeriesPair] = []
    for key in _select_keys(left, right):
        if pair := _slice_overlap(left, right, key, after_step):
            (aligned_pairs if pair.is_aligned else unaligned_pairs).append(pair)

    comparisons = []
    if aligned_pairs:
        comparisons.append(_compare_by_position(aligned_pairs))
    if unaligned_pairs:
        comparisons.append(_compare_by_join(unaligned_pairs))
    if not comparisons:
        return HistoryDiff(None, None)

    # The streaming engine takes twice as long for short histories, and is no faster for long ones.
    matches = pl.concat(comparisons).collect(engine="in-memory")
    step = pl.col("step")
    first_conflict_step = step.filter(~pl.col("is_match")).min()
    is_before_conflict = first_conflict_step.is_null() | (step < first_conflict_step)
    result = matches.select(
        last_common_step=step.filter(is_before_conflict).max(),
        first_conflict_step=first_conflict_step,
    )
    return HistoryDiff(*result.row(0))


class _SeriesSlice(NamedTuple):
    steps: NDArray[np.int64]
    values: FloatArray


class _SeriesPair(NamedTuple):
    """The values of one key in two histories, within the range of steps that both cover."""

    left: _SeriesSlice
    right: _SeriesSlice

    @property
    def is_aligned(self) -> bool:
        """Whether both sides have the same steps, and no step repeats."""
        steps = self.left.steps
        return np.array_equal(steps, self.right.steps) and bool((steps[1:] > steps[:-1]).all())


def _select_keys(left: History, right: History) -> list[str]:
    identifying_keys = [key for key in _IDENTIFYING_KEYS if key in left.keys and key in right.keys]
    return identifying_keys or sorted((left.keys & right.keys) - {"epoch"})[:_MAX_FALLBACK_KEYS]


def _slice_overlap(left: History, right: History, key: str, after_step: int) -> _SeriesPair | None:
    """Return both series of `key` in their common range above `after_step`, if that has any."""
    left_series, right_series = left.get_series(key), right.get_series(key)
    left_steps, right_steps = left_series.steps, right_series.steps
    min_step = max(int(left_steps.min()), int(right_steps.min()), after_step + 1)
    max_step = min(int(left_steps.max()), int(right_steps.max()))
    if min_step > max_step:
        return None

    def slice_series(steps: NDArray[np.int64], values: FloatArray) -> _SeriesSlice:
        is_in_range = (steps >= min_step) & (steps <= max_step)
        if is_in_range.all():  # Avoids a copy.
            return _SeriesSlice(steps, values)
        return _SeriesSlice(steps[is_in_range], values[is_in_range])

    return _SeriesPair(
        slice_series(left_steps, left_series.values), slice_series(right_steps, right_series.values)
    )


def _compare_by_position(pairs: list[_SeriesPair]) -> pl.LazyFrame:
    """Return `step` and `is_match` for each value in the aligned `pairs`."""
    # Each key becomes a chunk that references its arrays. Copying them would double the cost.
    frame = pl.concat(
        pl.DataFrame({"step": left.steps, "left": left.values, "right": right.values})
        for left, right in pairs
    )
    return frame.lazy().select("step", is_match=_are_close("left", "right"))


def _compare_by_join(pairs: list[_SeriesPair]) -> pl.LazyFrame:
    """Return `step` and `is_match` for each step that both sides of one of the `pairs` have."""
    left_frame = _group_by_step([pair.left for pair in pairs])
    right_frame = _group_by_step([pair.right for pair in pairs])
    # A key can be logged twice at one step, and either source may contain only one of the two.
    is_match = (
        _are_close("last", "last_right")
        | _are_close("first", "last_right")
        | _are_close("last", "first_right")
    )
    return left_frame.join(right_frame, on=["key_index", "step"]).select("step", is_match=is_match)


def _group_by_step(slices: list[_SeriesSlice]) -> pl.LazyFrame:
    """Return the `first` and `last` value at each step of each of the `slices`."""
    columns = {
        "key_index": np.arange(len(slices)).repeat([len(steps) for steps, _ in slices]),
        "step": np.concatenate([steps for steps, _ in slices]),
        "value": np.concatenate([values for _, values in slices]),
    }
    value = pl.col("value")
    groups = pl.LazyFrame(columns).group_by("key_index", "step")
    return groups.agg(first=value.first(), last=value.last())


def _are_close(left_column: str, right_column: str) -> pl.Expr:
    """Return an expression for equality within the rounding of the least precise source."""
    left, right = pl.col(left_column).cast(pl.Float32), pl.col(right_column).cast(pl.Float32)
    return left.is_close(
        right, abs_tol=LOG_ROUNDING_TOLERANCE, rel_tol=_FLOAT32_TOLERANCE, nans_equal=True
    )
