"""A run's log rows as immutable columns, and the metadata of its state file."""

from watcher.history.history import History, StateMetadata
from watcher.history.parsing import (
    LogRow,
    extract_numbers,
    flatten_row,
    parse_integer,
    parse_number,
)
from watcher.history.series import LOG_ROUNDING_TOLERANCE, MetricSeries

__all__ = [
    "LOG_ROUNDING_TOLERANCE",
    "History",
    "LogRow",
    "MetricSeries",
    "StateMetadata",
    "extract_numbers",
    "flatten_row",
    "parse_integer",
    "parse_number",
]
