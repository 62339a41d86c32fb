"""The Python API, for notebooks and scripts."""

import warnings
from os import PathLike

import polars as pl

from watcher.config import ScanOptions
from watcher.reporting.export import build_history_table
from watcher.reporting.serialization import get_error_messages
from watcher.scheduling.registry import RunRegistry


def load_history(*paths: str | PathLike[str]) -> pl.DataFrame:
    """Return the current history of every run under `paths`, as `trainer-watcher export` does.

    The columns are `root`, `run`, `row`, `step`, `key` and `value`. Emits a warning for each
    unreadable file, and raises `FileNotFoundError` if no run could be read.
    """
    snapshot = RunRegistry(paths, ScanOptions(history_only=True)).read_once()
    error_messages = [f"{path}: {message}" for path, message in get_error_messages(snapshot)]
    if not snapshot.runs:
        root_names = ", ".join(root.name for root in snapshot.roots)
        raise FileNotFoundError("\n".join([f"no runs found in {root_names}", *error_messages]))
    for message in error_messages:
        warnings.warn(message, stacklevel=2)
    return build_history_table(snapshot.runs)
