"""Export complete histories as one table in long format, in memory or to a file."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

lazy import polars as pl

from watcher.errors import UserError
from watcher.history.history import build_long_frame
from watcher.runs.models import RunSnapshot
from watcher.sources.registry import is_log_file
from watcher.storage.local import atomic_write

# A spreadsheet evaluates a cell that matches this as a formula, even if it is quoted.
_FORMULA_PATTERN = r"^(\s*[=+\-@]|[\t\r\n])"


def build_history_table(runs: Iterable[RunSnapshot]) -> pl.DataFrame:
    """Return a table with the columns root, run, row, step, key and value.

    It has one line for each logged number, so no log key can collide with a column name. Lines
    are sorted by root, run, row and key.
    """
    sorted_runs = sorted(runs, key=lambda run: (run.root, run.name))
    frame = build_long_frame([run.history for run in sorted_runs])
    return frame.select(
        _gather_by_history([run.root for run in sorted_runs]).alias("root"),
        _gather_by_history([run.name for run in sorted_runs]).alias("run"),
        "row",
        "step",
        "key",
        "value",
    )


def validate_export_path(path: Path) -> None:
    """Raise `UserError` if a table cannot be written to `path`. Call this before the slow scan."""
    if path.suffix.lower() not in _WRITERS_BY_SUFFIX:
        raise UserError(f"{path}: the suffix must be one of {', '.join(_WRITERS_BY_SUFFIX)}")
    if is_log_file(path.name):
        raise UserError(f"{path}: that file name is reserved for a job's log")
    if not path.parent.is_dir():
        raise UserError(f"{path.parent}: no such directory")


def write_history_table(table: pl.DataFrame, path: Path) -> None:
    """Write `table` atomically, in the format that the suffix of `path` selects."""
    with atomic_write(path) as stream:
        _WRITERS_BY_SUFFIX[path.suffix.lower()](table, stream)


def encode_json_floats(column_name: str) -> pl.Expr:
    """Encode a float column as strict JSON text, in which a non-finite number is a string."""
    text = pl.col(column_name).cast(pl.String)
    quoted_text = '"' + text.str.replace("inf", "Infinity") + '"'
    return pl.when(pl.col(column_name).is_finite()).then(text).otherwise(quoted_text)


def _gather_by_history(names: list[str]) -> pl.Expr:
    """Return `names[history_index]`. A scalar takes no memory, so it is used if all are equal."""
    if len(set(names)) == 1:
        return pl.lit(names[0])
    return pl.lit(pl.Series(names, dtype=pl.String)).gather("history_index")


def _write_parquet(table: pl.DataFrame, stream: BinaryIO) -> None:
    table.write_parquet(stream)


def _write_csv(table: pl.DataFrame, stream: BinaryIO) -> None:
    escaped_columns = pl.col("root", "run", "key").str.replace(_FORMULA_PATTERN, "'${1}")
    table.with_columns(escaped_columns).write_csv(stream, quote_style="non_numeric")


def _write_json_lines(table: pl.DataFrame, stream: BinaryIO) -> None:
    # Polars' own JSON writer would convert NaN to null.
    prefix = pl.struct(pl.exclude("value")).struct.json_encode().str.strip_suffix("}")
    line = pl.concat_str(prefix, pl.lit(',"value":'), encode_json_floats("value"), pl.lit("}"))
    table.lazy().select(line).sink_csv(stream, include_header=False, quote_style="never")


_WRITERS_BY_SUFFIX: dict[str, Callable[[pl.DataFrame, BinaryIO], None]] = {
    ".parquet": _write_parquet,
    ".csv": _write_csv,
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
}
