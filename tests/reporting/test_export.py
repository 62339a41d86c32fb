"""The schema and order of the history table."""

import polars as pl
from polars.testing import assert_frame_equal

from tests.support.files import NAN, STATE_FILE, make_state_json, write_checkpoint, write_file
from watcher.reporting.export import build_history_table

EXPECTED_SCHEMA = pl.Schema(
    {
        "root": pl.String,
        "run": pl.String,
        "row": pl.UInt32,
        "step": pl.Int64,
        "key": pl.String,
        "value": pl.Float64,
    }
)


def test_lines_sort_by_run_row_and_key(root, scanner):
    write_checkpoint(root / "c", [{"step": 5, "loss": NAN}])
    write_file(root / "b" / STATE_FILE, make_state_json([]))
    write_checkpoint(root / "a", [{"step": 1, "loss": 3, "run": 7}, {"step": 2, "eval_loss": 2}])

    table = build_history_table(reversed(scanner.scan().runs))

    expected_lines = [
        (str(root), "a", 0, 1, "loss", 3),
        (str(root), "a", 0, 1, "run", 7),
        (str(root), "a", 1, 2, "eval_loss", 2),
        (str(root), "c", 0, 5, "loss", NAN),
    ]
    assert_frame_equal(table, pl.DataFrame(expected_lines, EXPECTED_SCHEMA, orient="row"))


def test_empty_table_has_full_schema():
    assert_frame_equal(build_history_table([]), pl.DataFrame(schema=EXPECTED_SCHEMA))
