"""The `export` and `replay` commands, and `load_history`."""

import csv
import errno
import json
import os

import polars as pl
import pytest

from tests.support.cli import invoke_cli
from tests.support.files import NAN, STATE_FILE, make_healthy_rows, write_checkpoint, write_file
from tests.support.oracle import compute_expected_cells, get_history_cells
from watcher.api import load_history
from watcher.replay.replay import EXAMPLES_DIRECTORY, CheckpointReplayer


@pytest.fixture
def current_rows(root, scanner):
    """The rows of the run `@a`, which replace those of an earlier and longer attempt."""
    rows = [*make_healthy_rows(2), {"step": 20, "=cmd()": NAN, "eval_loss": -1.5}]
    write_checkpoint(root / "@a", make_healthy_rows(9, seed=1), mtime=scanner.now - 9)
    write_checkpoint(root / "@a", rows, mtime=scanner.now)
    return rows


def convert_to_cells(records):
    """Convert exported records to the form that `compute_expected_cells` returns."""
    return sorted(
        (int(record["row"]), int(record["step"]), record["key"], repr(float(record["value"])))
        for record in records
    )


def read_records(path):
    if path.suffix == ".parquet":
        return pl.read_parquet(path).to_dicts()
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("file_name", ["history.parquet", "history.jsonl"])
def test_export_writes_current_history(root, tmp_path, current_rows, file_name):
    assert invoke_cli("export", root, "-o", tmp_path / file_name).exit_code == 0
    records = read_records(tmp_path / file_name)
    assert convert_to_cells(records) == compute_expected_cells(current_rows)
    assert {record["root"] for record in records} == {str(root)}
    assert {record["run"] for record in records} == {"@a"}


@pytest.mark.usefixtures("current_rows")
def test_export_escapes_csv_formulas(root, tmp_path):
    output_path = tmp_path / "history.csv"
    invoke_cli("export", root, "-o", output_path)
    records = list(csv.DictReader(output_path.read_text().splitlines()))
    assert {record["run"] for record in records} == {"'@a"}
    assert (2, 20, "'=cmd()", "nan") in convert_to_cells(records)
    assert (2, 20, "eval_loss", "-1.5") in convert_to_cells(records)


@pytest.mark.usefixtures("current_rows")
def test_failed_export_preserves_existing_file(root, tmp_path, monkeypatch):
    def write_until_disk_is_full(table, stream):
        stream.write(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pl.DataFrame, "write_parquet", write_until_disk_is_full)
    output_path = write_file(tmp_path / "output/history.parquet", "original")
    result = invoke_cli("export", root, "-o", output_path)
    assert result.exit_code == 2
    assert "No space left" in result.stderr
    assert list(output_path.parent.iterdir()) == [output_path]
    assert output_path.read_text() == "original"


def test_export_rejects_unknown_suffix(root):
    result = invoke_cli("export", root, "-o", "history.xlsx")
    assert result.exit_code == 2
    assert ".parquet, .csv" in result.stderr


@pytest.mark.usefixtures("current_rows")
def test_load_history_matches_export(root, tmp_path):
    invoke_cli("export", root, "-o", tmp_path / "history.parquet")
    assert load_history(root).equals(pl.read_parquet(tmp_path / "history.parquet"))


def test_load_history_raises_without_readable_run(root):
    write_file(root / "corrupt" / STATE_FILE, "<html>")
    with pytest.raises(FileNotFoundError, match="HTML"):
        load_history(root)


def test_load_history_warns_about_unreadable_file(root):
    write_file(root / "corrupt" / STATE_FILE, "<html>")
    write_checkpoint(root / "a", make_healthy_rows(3))
    with pytest.warns(UserWarning, match="HTML"):
        table = load_history(str(root))
    assert table["run"].unique().to_list() == ["a"]


def test_replay_appends_checkpoints_at_requested_rate(root, scanner):
    source = EXAMPLES_DIRECTORY / "nan-weights.json"
    replayer = CheckpointReplayer(source, root, 100, 2)
    delays = []
    runs = [scanner.scan_run() for _ in replayer.write_checkpoints(60, sleep=delays.append)]

    assert delays == [0, 10, 10, 10, 10, 10]
    assert [run.metadata.global_step for run in runs] == [100, 200, 300, 400, 500, 600]
    assert [run.timing.state for run in runs] == ["running"] * 5 + ["finished"]
    assert [bool(run.critical_finding) for run in runs] == [False] * 2 + [True] * 4
    assert sorted(os.listdir(root)) == ["checkpoint-500", "checkpoint-600"]
    source_rows = json.loads(source.read_text())["log_history"]
    assert get_history_cells(runs[-1].history) == compute_expected_cells(source_rows)
    assert scanner.scrape_metrics()("watcher_appends_total") == 5


def test_replay_replaces_earlier_replay(root):
    options = ["--duration", "0.01", "--save-steps", "600"]
    for _ in range(2):
        assert invoke_cli("replay", "baseline", "--into", root, *options).exit_code == 0


@pytest.mark.parametrize(
    "relative_path", ["notes.txt", "checkpoint-600/model.bin", f"checkpoint-600/{STATE_FILE}"]
)
def test_replay_preserves_unrelated_file(root, relative_path):
    source = EXAMPLES_DIRECTORY / "baseline.json"
    arguments = ["replay", source, "--into", root, "--duration", "0.01", "--save-steps", "600"]
    assert invoke_cli(*arguments).exit_code == 0
    unrelated_path = write_file(root / relative_path, "unrelated")
    original_paths = sorted(root.rglob("*"))

    result = invoke_cli(*arguments)
    assert result.exit_code == 2
    assert "not written by a replay" in result.stderr
    assert sorted(root.rglob("*")) == original_paths
    assert unrelated_path.read_text() == "unrelated"


def test_replay_lists_examples_for_unknown_source(root):
    result = invoke_cli("replay", "unknown", "--into", root)
    assert result.exit_code == 2
    assert "lr-jump" in result.stderr
