"""A run's log rows as one sparse column per key, and the other fields of its state file."""

import math
import re
from collections.abc import KeysView, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
lazy import polars as pl

from watcher.history.array import AppendOnlyArray
from watcher.history.key_limit import KeyLimiter
from watcher.history.parsing import ColumnBatch, LogRow, iter_batches, parse_integer, parse_number
from watcher.history.series import (
    EMPTY_FLOATS,
    EMPTY_STEPS,
    MetricSeries,
    RowIndexArray,
    count_indices_below,
)

type _RowIndices = AppendOnlyArray[np.uint32]
type _Column = tuple[_RowIndices, AppendOnlyArray[np.float64]]

# Keys of the row that ends training. The first releases of transformers 4 log only the second.
TRAIN_SUMMARY_KEYS = ("train_loss", "total_flos")

# The buffer is prefilled, so all keys that are in every row, like `epoch`, share their indices.
_EMPTY_ROW_INDICES = AppendOnlyArray.from_values(np.arange(1 << 16, dtype=np.uint32)).head(0)
_EMPTY_COLUMN = _EMPTY_ROW_INDICES, EMPTY_FLOATS
_CHECKPOINT_STEP_PATTERN = re.compile(r"checkpoint-(\d+)[/\\]?$")


@dataclass(frozen=True, eq=False)
class History:
    """Immutable log rows, in logging order. Longer and shorter versions share their memory.

    A column stores only the rows that have its key, so 200 evaluation keys cost nothing in the
    training rows between evaluations. Nulls are stored separately from values. A null removes
    its key from `latest_values` until a number follows.
    """

    _steps: AppendOnlyArray[np.int64] = EMPTY_STEPS
    _columns: Mapping[str, _Column] = field(default_factory=dict)
    _null_row_indices: Mapping[str, _RowIndices] = field(default_factory=dict)
    latest_values: Mapping[str, float] = field(default_factory=dict)
    overflow_row_index: int | None = None  # The first row with a key that exceeded a limit.

    def __len__(self) -> int:
        return len(self._steps.values)

    @property
    def keys(self) -> KeysView[str]:
        """The keys that have at least one numeric value."""
        return self._columns.keys()

    @property
    def steps(self) -> NDArray[np.int64]:
        """The step of each row."""
        return self._steps.values

    @property
    def last_step(self) -> int:
        """The step of the last row, or 0 if there is no row."""
        return self._steps.values.item(-1) if len(self) else 0

    def get_series(self, key: str) -> MetricSeries:
        """Return the values of `key`. The series is empty if `key` was never logged."""
        row_indices, values = self._columns.get(key, _EMPTY_COLUMN)
        return MetricSeries(values, row_indices.values, self._steps.values)

    def get_null_series(self, key: str) -> MetricSeries:
        """Return the rows in which `key` is null, as a series whose values are the row indices."""
        row_indices: AppendOnlyArray[Any] = self._null_row_indices.get(key, _EMPTY_ROW_INDICES)
        return MetricSeries(row_indices, row_indices.values, self._steps.values)

    def count_rows_with_key(self, key: str) -> int:
        """Return the number of rows in which `key` is a number or null."""
        row_count = len(self._columns[key][0].values) if key in self._columns else 0
        if key in self._null_row_indices:
            row_count += len(self._null_row_indices[key].values)
        return row_count

    def count_rows_through(self, step: int) -> int:
        """Return the number of rows before the first one whose step is greater than `step`."""
        steps = self._steps.values
        sorted_start, max_earlier_step = self._steps.aggregate(_update_sorted_suffix)
        if step < max_earlier_step:
            return int((steps[:sorted_start] > step).argmax())
        return sorted_start + int(steps[sorted_start:].searchsorted(step, "right"))

    def get_rows_at_step(self, step: int) -> dict[int, dict[str, float]]:
        """Return the rows logged at `step`, by row index."""
        rows: dict[int, dict[str, float]] = {index: {} for index in self._find_row_indices(step)}
        first_index, last_index = min(rows, default=len(self)), max(rows, default=0)
        for key, (index_array, value_array) in self._columns.items():
            row_indices = index_array.values
            if row_indices.item(-1) < first_index:
                continue
            span = slice(
                count_indices_below(row_indices, first_index),
                count_indices_below(row_indices, last_index + 1),
            )
            values = value_array.values[span].tolist()
            for row_index, value in zip(row_indices[span].tolist(), values, strict=True):
                if row_index in rows:
                    rows[row_index][key] = value
        return rows

    def with_rows(self, rows: Sequence[LogRow]) -> History:
        """Return a version with `rows` appended, at a cost that depends on `rows` only.

        Elements that are not dicts are skipped.
        """
        history = self
        for batch in iter_batches(rows, len(self), self.last_step) if rows else ():
            history = history._with_batch(batch)
        return history

    def with_rows_from(self, other: History, start_index: int) -> History:
        """Return a version with the rows of `other` appended, beginning at `start_index`."""
        if start_index >= len(other):
            return self
        shifted_by_id: dict[int, RowIndexArray] = {}  # Keeps shared index arrays shared.

        def shift_indices(row_indices: _RowIndices) -> RowIndexArray:
            if id(row_indices) not in shifted_by_id:
                suffix = row_indices.values[count_indices_below(row_indices.values, start_index) :]
                shifted_by_id[id(row_indices)] = suffix - start_index + len(self)
            return shifted_by_id[id(row_indices)]

        columns = {
            key: (new_indices, values.values[-len(new_indices) :])
            for key, (row_indices, values) in other._columns.items()
            if len(new_indices := shift_indices(row_indices))
        }
        null_row_indices = {
            key: new_indices
            for key, row_indices in other._null_row_indices.items()
            if len(new_indices := shift_indices(row_indices))
        }
        return self._with_batch(ColumnBatch(other.steps[start_index:], columns, null_row_indices))

    def head(self, row_count: int) -> History:
        """Return the first `row_count` rows, without copying them."""
        if row_count >= len(self):
            return self
        columns = {
            key: (row_indices.head(length), values.head(length))
            for key, (row_indices, values) in self._columns.items()
            if (length := count_indices_below(row_indices.values, row_count))
        }
        null_row_indices = {
            key: row_indices.head(length)
            for key, row_indices in self._null_row_indices.items()
            if (length := count_indices_below(row_indices.values, row_count))
        }
        latest_values = {key: values.values.item(-1) for key, (_, values) in columns.items()}
        _remove_null_keys(latest_values, columns, null_row_indices)
        overflow_row_index = self.overflow_row_index
        if overflow_row_index is not None and overflow_row_index >= row_count:
            overflow_row_index = None
        steps = self._steps.head(row_count)
        return History(steps, columns, null_row_indices, latest_values, overflow_row_index)

    def to_frame(self) -> pl.DataFrame:
        """Return the columns `row`, `step`, `key` and `value`, sorted by `row` and `key`."""
        return build_long_frame([self]).drop("history_index")

    def _find_row_indices(self, step: int) -> list[int]:
        steps = self._steps.values
        sorted_start, max_earlier_step = self._steps.aggregate(_update_sorted_suffix)
        earlier_indices: list[int] = []
        if step <= max_earlier_step:
            earlier_indices = (steps[:sorted_start] == step).nonzero()[0].tolist()
        bounds = sorted_start + steps[sorted_start:].searchsorted([step, step + 1])
        return [*earlier_indices, *range(*bounds)]

    def _with_batch(self, batch: ColumnBatch) -> History:
        columns, latest_values = dict(self._columns), dict(self.latest_values)
        overflow_row_index = self.overflow_row_index
        # Keys that have always been logged together keep sharing one array of row indices.
        shared_indices: dict[tuple[int, int], _RowIndices] = {}
        limiter = KeyLimiter(columns)
        for key, (new_indices, new_values) in batch.columns.items():
            if key in columns or limiter.admit_key(key):
                row_indices, values = columns.get(key, _EMPTY_COLUMN)
                if (array_ids := (id(row_indices), id(new_indices))) not in shared_indices:
                    shared_indices[array_ids] = row_indices.with_values(new_indices)
                columns[key] = shared_indices[array_ids], values.with_values(new_values)
                latest_values[key] = new_values.item(-1)
            elif overflow_row_index is None:
                overflow_row_index = new_indices.item(0)

        null_row_indices = dict(self._null_row_indices)
        updated_nulls: dict[str, _RowIndices] = {}
        limiter = KeyLimiter(null_row_indices)
        for key, new_indices in batch.null_row_indices.items():
            if key in null_row_indices or limiter.admit_key(key):
                row_indices = null_row_indices.get(key, _EMPTY_ROW_INDICES)
                null_row_indices[key] = updated_nulls[key] = row_indices.with_values(new_indices)
        _remove_null_keys(latest_values, columns, updated_nulls)

        steps = self._steps.with_values(batch.steps)
        return History(steps, columns, null_row_indices, latest_values, overflow_row_index)


def build_long_frame(histories: Sequence[History]) -> pl.DataFrame:
    """Return one frame with a line for each number in `histories`.

    Its columns are `history_index` (the index in `histories`), `row`, `step`, `key` and `value`.
    It is sorted by `history_index`, `row` and `key`.
    """
    line_counts = [
        sum(len(values) for _, values in history._columns.values()) for history in histories
    ]
    total_count = sum(line_counts)
    all_row_indices = np.empty(total_count, np.uint32)
    all_steps = np.empty(total_count, np.int64)
    all_key_indices = np.empty(total_count, np.uint32)
    all_values = np.empty(total_count, np.float64)
    key_names: list[str] = []
    start_index = 0
    for history, line_count in zip(histories, line_counts, strict=True):
        if not line_count:
            continue
        sorted_keys = sorted(history.keys)
        columns = [history._columns[key] for key in sorted_keys]
        row_indices = np.concatenate([indices.values for indices, _ in columns])
        values = np.concatenate([values.values for _, values in columns])
        key_range = np.arange(len(key_names), len(key_names) + len(columns), dtype=np.uint32)
        key_indices = key_range.repeat([len(indices) for indices, _ in columns])
        key_names += sorted_keys

        # Each column is already sorted by row, so a stable sort only has to merge them.
        sort_order = row_indices.argsort(kind="stable")
        span = slice(start_index, start_index + line_count)
        # The indices are valid. With the default `mode`, numpy would buffer the output.
        row_indices.take(sort_order, out=all_row_indices[span], mode="clip")
        history.steps.take(all_row_indices[span], out=all_steps[span], mode="clip")
        key_indices.take(sort_order, out=all_key_indices[span], mode="clip")
        values.take(sort_order, out=all_values[span], mode="clip")
        start_index += line_count
    return pl.DataFrame(
        {
            "history_index": np.arange(len(histories), dtype=np.uint32).repeat(line_counts),
            "row": all_row_indices,
            "step": all_steps,
            "key": pl.Series(key_names, dtype=pl.String).gather(all_key_indices),
            "value": all_values,
        }
    )


def _remove_null_keys(
    latest_values: dict[str, float],
    columns: Mapping[str, _Column],
    null_row_indices: Mapping[str, _RowIndices],
) -> None:
    """Remove from `latest_values` each key whose last null follows its last number."""
    for key, row_indices in null_row_indices.items():
        if key in latest_values and row_indices.values[-1] > columns[key][0].values[-1]:
            del latest_values[key]


class _SortedSuffix(NamedTuple):
    """The rows after the last decrease in step. This is nearly all, and allows binary search."""

    start_index: int = 0
    max_earlier_step: float = -math.inf  # The highest step before `start_index`.


def _update_sorted_suffix(
    previous: _SortedSuffix | None, steps: NDArray[np.int64], start_index: int
) -> _SortedSuffix:
    suffix, start_index = previous or _SortedSuffix(), max(start_index, 1)
    decrease_indices = (steps[start_index:] < steps[start_index - 1 : -1]).nonzero()[0]
    if not len(decrease_indices):
        return suffix
    row_index = start_index + decrease_indices.item(-1)
    max_step = steps[suffix.start_index : row_index].max().item()
    return _SortedSuffix(row_index, max(suffix.max_earlier_step, max_step))


@dataclass(frozen=True)
class StateMetadata:
    """The fields of `trainer_state.json` other than `log_history`."""

    global_step: int = 0
    max_steps: int | None = None
    epoch: float | None = None
    save_steps: int | None = None
    best_metric: float | None = None
    best_step: int | None = None
    has_ended: bool = False  # A stop was requested at this step, or the job logged its end.
    may_skip_last_checkpoint: bool = False  # The job can finish with no checkpoint at `max_steps`.
    may_skip_last_row: bool = False  # The job can finish with no row at `max_steps`.
    is_trial: bool = False  # Of a hyperparameter search.

    @classmethod
    def from_document(cls, document: dict[str, Any], last_step: int) -> Self:
        """Read the parsed JSON in `document`. `last_step` is the default for `global_step`."""
        global_step = parse_integer(document.get("global_step"))
        return cls(
            global_step=last_step if global_step is None else global_step,
            max_steps=parse_max_steps(document.get("max_steps")),
            epoch=parse_number(document.get("epoch")),
            save_steps=parse_integer(document.get("save_steps")),
            best_metric=parse_number(document.get("best_metric")),
            best_step=_parse_best_step(document),
            has_ended=_is_stop_requested(document),
            # transformers 4.41 added this field, and 4.42 the forced last checkpoint.
            may_skip_last_checkpoint="stateful_callbacks" not in document,
            is_trial=document.get("is_hyper_param_search") is True,
        )

    @property
    def progress(self) -> float | None:
        """The completed fraction of `max_steps`, or None if that is unknown."""
        if not self.max_steps:
            return None
        return min(self.global_step / self.max_steps, 1.0)


def parse_max_steps(value: object) -> int | None:
    """Return `value` as a step count, or None if it is invalid or the Trainer's default of -1."""
    max_steps = parse_integer(value)
    return None if max_steps is None or max_steps < 0 else max_steps


def _parse_best_step(document: dict[str, Any]) -> int | None:
    match = _CHECKPOINT_STEP_PATTERN.search(str(document.get("best_model_checkpoint")))
    return parse_integer(match[1] if match else document.get("best_global_step"))


def _is_stop_requested(document: dict[str, Any]) -> bool:
    match document:
        case {"stateful_callbacks": {"TrainerControl": {"args": {"should_training_stop": True}}}}:
            return True
    return False
