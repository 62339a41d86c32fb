"""Extract the numbers from log rows, and convert batches of rows to columns."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from watcher.config import MAX_KEY_COUNT, MAX_KEY_LENGTH, MAX_LIST_LENGTH, MAX_NESTING_DEPTH
from watcher.errors import NestingError
from watcher.history.series import FloatArray, RowIndexArray
from watcher.text import escape_surrogates

type LogRow = dict[str, Any]
type _ColumnChunk = tuple[RowIndexArray, FloatArray]

MAX_STEP = 2**53  # Above this, float64 cannot represent every integer.

_MAX_NESTED_VALUES_PER_ROW = 10 * MAX_KEY_COUNT
_VALUES_PER_CHUNK = 20_000


def parse_number(value: object) -> float | None:
    """Return `value` as a float if it is a number or a numeric string, otherwise None."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        return float(value)
    except ValueError:
        return None
    except OverflowError:  # An integer outside the range of float64.
        return math.inf if int(value) > 0 else -math.inf


def parse_integer(value: object) -> int | None:
    """Return `value` truncated to an integer, or None unless it is a number within `MAX_STEP`."""
    number = parse_number(value)
    return int(number) if number is not None and abs(number) <= MAX_STEP else None


def extract_numbers(row: LogRow) -> dict[str, float]:
    """Return `flatten_row(row)` without its nulls."""
    return {key: value for key, value in flatten_row(row).items() if value is not None}


def flatten_row(row: LogRow) -> dict[str, float | None]:
    """Return the numbers and nulls in `row`, with nested keys like `eval_f1/macro` and `bleu/0`.

    Nested values that no history could admit are omitted, so the result's size is bounded. Raise
    `NestingError` if `row` is nested deeper than `MAX_NESTING_DEPTH`.
    """
    flat_row: dict[str, float | None] = {}
    nested_count = 0
    for key, value in row.items():
        if not isinstance(value, dict | list):
            if (number := parse_number(value)) is not None or value is None:
                flat_row[escape_surrogates(key)] = number
        elif nested_count < _MAX_NESTED_VALUES_PER_ROW:
            items = list(islice(_flatten_value(key, value, depth=1), MAX_KEY_COUNT + 1))
            # A large matrix is data, like a long list. A large dict exceeds the key limit.
            if len(items) <= MAX_KEY_COUNT or isinstance(value, dict):
                flat_row.update(items)
                nested_count += len(items)
    return flat_row


def _flatten_value(key: str, value: object, depth: int) -> Iterator[tuple[str, float | None]]:
    key = key[: MAX_KEY_LENGTH + 1]  # Still over the limit, but cheap to repeat for every item.
    if isinstance(value, dict) or (isinstance(value, list) and len(value) <= MAX_LIST_LENGTH):
        if depth >= MAX_NESTING_DEPTH:
            raise NestingError
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten_value(f"{key}/{name}", item, depth + 1)
    elif (number := parse_number(value)) is not None or value is None:
        yield escape_surrogates(key), number


class ColumnBatch(NamedTuple):
    """Rows to append to a history, as sparse columns. Keys are in order of first appearance."""

    steps: NDArray[np.int64]
    columns: dict[str, _ColumnChunk]  # Keys that are logged together share their row indices.
    null_row_indices: dict[str, RowIndexArray]


def iter_batches(
    rows: Sequence[Any], first_row_index: int, previous_step: int
) -> Iterator[ColumnBatch]:
    """Convert `rows`, in time proportional to the number of values and not of distinct keys.

    Row indices count from `first_row_index`. Leading rows with no step get `previous_step`.
    """
    try:
        batch = _build_batch(rows, first_row_index, previous_step)
    except TypeError, struct.error:
        for flat_rows in _iter_flattened_chunks(rows):
            null_row_indices = _pop_nulls(flat_rows, first_row_index)
            batch = _build_batch(flat_rows, first_row_index, previous_step)
            yield batch._replace(null_row_indices=null_row_indices)
            first_row_index, previous_step = first_row_index + len(flat_rows), batch.steps.item(-1)
    else:
        yield batch


def _iter_flattened_chunks(rows: Sequence[Any]) -> Iterator[list[LogRow]]:
    """Flatten the dicts in `rows`, in chunks, since a key takes far more memory than its value."""
    chunk: list[LogRow] = []
    value_count = 0
    for row in rows:
        if isinstance(row, dict):
            chunk.append(flatten_row(row))
            value_count += len(chunk[-1])
        if value_count >= _VALUES_PER_CHUNK:
            yield chunk
            chunk, value_count = [], 0
    if chunk:
        yield chunk


def _pop_nulls(rows: Sequence[LogRow], first_row_index: int) -> dict[str, RowIndexArray]:
    """Delete the nulls from flat `rows`, and return their row indices by key."""
    null_indices: defaultdict[str, list[int]] = defaultdict(list)
    for row_index, row in enumerate(rows, first_row_index):
        for key in [key for key, value in row.items() if value is None]:
            null_indices[key].append(row_index)
            del row[key]
    return {key: np.array(indices, np.uint32) for key, indices in null_indices.items()}


def _build_batch(rows: Sequence[LogRow], first_row_index: int, previous_step: int) -> ColumnBatch:
    columns = _build_columns(rows, first_row_index)
    steps = _fill_steps(columns.pop("step", None), first_row_index, len(rows), previous_step)
    return ColumnBatch(steps, columns, {})


def _build_columns(rows: Sequence[LogRow], first_row_index: int) -> dict[str, _ColumnChunk]:
    """Convert flat, numeric `rows` to columns.

    Rows have few distinct schemas, and those of one schema form a matrix with a column per key.
    """
    groups_by_schema: defaultdict[tuple[str, ...], tuple[list[LogRow], list[RowIndexArray]]]
    groups_by_schema = defaultdict(lambda: ([], []))
    row_indices = np.arange(first_row_index, first_row_index + len(rows), dtype=np.uint32)
    start_index = 0
    for schema, consecutive_rows in groupby(rows, tuple):
        group_rows, index_ranges = groups_by_schema[schema]
        previous_count = len(group_rows)
        group_rows += consecutive_rows
        end_index = start_index + len(group_rows) - previous_count
        index_ranges.append(row_indices[start_index:end_index])
        start_index = end_index

    chunks_by_key: defaultdict[str, list[_ColumnChunk]] = defaultdict(list)
    for schema, (group_rows, index_ranges) in groups_by_schema.items():
        columns = _pack_values(group_rows).reshape(len(group_rows), len(schema)).T
        group_indices = np.concatenate(index_ranges)
        for column_index, key in enumerate(schema):
            chunks_by_key[key].append((group_indices, columns[column_index]))
    return {escape_surrogates(key): _merge_chunks(chunks) for key, chunks in chunks_by_key.items()}


def _pack_values(rows: list[LogRow]) -> FloatArray:
    """Return all values in `rows`. Raise `TypeError` or `struct.error` for a non-numeric one."""
    raw_values = list(chain.from_iterable(map(dict.values, rows)))
    # struct is several times faster than numpy here, and it rejects strings and None.
    values = np.frombuffer(struct.Struct(f"{len(raw_values)}d").pack(*raw_values))
    zero_or_one_indices = (values == values.astype(bool)).nonzero()[0].tolist()
    if bool in map(type, map(raw_values.__getitem__, zero_or_one_indices)):
        raise TypeError("rows contains a boolean, which is not a number")
    return values


def _merge_chunks(chunks: list[_ColumnChunk]) -> _ColumnChunk:
    """Concatenate the `chunks` of one key, sorted by row index."""
    if len(chunks) == 1:
        return chunks[0]
    row_indices, values = map(np.concatenate, zip(*chunks, strict=True))
    sort_order = row_indices.argsort(kind="stable")
    return row_indices[sort_order], values[sort_order]


def _fill_steps(
    step_column: _ColumnChunk | None, first_row_index: int, row_count: int, previous_step: int
) -> NDArray[np.int64]:
    """Return one step for each row, forward-filling those that are missing or invalid."""
    row_indices, values = step_column or (np.empty(0, np.uint32), np.empty(0))
    is_valid = np.abs(values) <= MAX_STEP
    steps = values[is_valid].astype(np.int64)
    if len(steps) == row_count:
        return steps
    end_row_index = first_row_index + row_count
    boundaries = np.concatenate([[first_row_index], row_indices[is_valid], [end_row_index]])
    return np.concatenate([[previous_step], steps]).repeat(np.diff(boundaries))
