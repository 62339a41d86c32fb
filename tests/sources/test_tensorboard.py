"""TensorBoard event files as a source of runs."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.events import EventWriter
from tests.support.files import (
    CALLBACK_LOG,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_healthy_rows,
    make_nan_rows,
    write_checkpoint,
    write_file,
)
from tests.support.oracle import compute_expected_cells, get_history_cells
from tests.support.scanner import ScanHarness
from tests.support.sources import LogReader
from watcher.sources.base import JobLocation

EVALUATION_ROW = {"step": 30, "eval_loss": 1.5, "eval_runtime": 2.0, "epoch": 0.03}
SUMMARY_ROW = {"step": 30, "train_loss": 2.0, "train_runtime": 9.0, "epoch": 3.0}


def round_to_float32(rows):
    return [{key: float(np.float32(value)) for key, value in row.items()} for row in rows]


def assert_has_rows(history, expected_rows):
    assert get_history_cells(history) == compute_expected_cells(expected_rows)


def test_event_file_alone_is_a_run(root, scanner):
    rows = [*make_healthy_rows(3), EVALUATION_ROW]
    EventWriter(root / "a").write_rows(rows)
    run = scanner.scan_run()
    assert_has_rows(run.history, round_to_float32(rows))
    assert run.name == "a"
    assert run.timing.state == "running"
    assert run.attempt.job_location == JobLocation(host="node", pid=7)


def test_arguments_are_filtered_by_allowlist(root, scanner):
    arguments = {"learning_rate": 1e-4, "hub_token": "s3cret", "num_train_epochs": 3}
    EventWriter(root, arguments=arguments).write_rows(make_healthy_rows(3))
    assert scanner.scan_run().hyperparameters == {"learning_rate": 1e-4, "num_train_epochs": 3}


def test_summary_row_finishes_run(root, scanner):
    writer = EventWriter(root, arguments={"num_train_epochs": 3})
    writer.write_rows([*make_healthy_rows(3), EVALUATION_ROW])
    scanner.scan()
    writer.write_rows([SUMMARY_ROW])
    assert scanner.scan_run().timing.state == "finished"


def test_checkpoint_supersedes_events_without_rewind(root, scanner):
    writer, rows = EventWriter(root), make_nan_rows(valid_count=20, nan_count=5)
    for row_count in (10, 20):
        writer.write_rows(rows[row_count - 10 : row_count])
        scanner.scan()
        write_checkpoint(root, rows[:row_count])
        scanner.scan()
    writer.write_rows(rows[20:])

    run = scanner.scan_run()
    assert_has_rows(run.history, rows[:20] + round_to_float32(rows[20:]))
    assert run.critical_finding.onset_step == 210
    assert run.last_good_checkpoint.step == 200
    assert scanner.scrape_metrics()("watcher_rewinds_total") == 0


def test_callback_log_takes_precedence(root, scanner):
    rows = make_healthy_rows(5)
    EventWriter(root).write_rows(rows)
    append_lines(root / CALLBACK_LOG, [make_begin_line(0), *make_callback_lines(rows[:4])])
    assert_has_rows(scanner.scan_run().history, rows[:4] + round_to_float32(rows[4:]))

    append_lines(root / CALLBACK_LOG, make_callback_lines(rows[4:]))
    assert_has_rows(scanner.scan_run().history, rows)


def test_resume_and_evaluation_files_are_merged(root, scanner):
    first_rows = make_nan_rows(valid_count=2, nan_count=9)
    resumed_rows = make_healthy_rows(3, seed=1)[2:]
    EventWriter(root, scanner.now - 900).write_rows(first_rows)
    EventWriter(root, scanner.now - 600, "runs/Jan03_11-00-00_node").write_rows(resumed_rows)
    for age_seconds, step in [(500, 30), (400, 0)]:
        evaluation_writer = EventWriter(root, scanner.now - age_seconds, arguments=False)
        evaluation_writer.write_rows([EVALUATION_ROW | {"step": step}])
    EventWriter(root, scanner.now - 300)  # An attempt that has not logged a row yet.

    expected_rows = [*first_rows[:2], *resumed_rows, EVALUATION_ROW]
    assert_has_rows(scanner.scan_run().history, round_to_float32(expected_rows))


def test_restart_within_one_file(root, scanner):
    writer = EventWriter(root).write_rows(make_nan_rows(valid_count=2, nan_count=9))
    writer.write_arguments({"output_dir": "runs", "logging_steps": 500})
    writer.write_rows([{"step": 500, "loss": 1.0, "epoch": 1.0}])
    assert len(scanner.scan_run().history) == 1


def test_token_count_after_epoch_joins_row(root, scanner):
    first_row, second_row = make_healthy_rows(2)
    writer = EventWriter(root).write_rows([first_row])
    scanner.scan()
    writer.write_scalar("train/num_input_tokens_seen", 512, step=10)
    writer.write_rows([second_row])

    expected_rows = [first_row | {"num_input_tokens_seen": 512}, second_row]
    assert_has_rows(scanner.scan_run().history, round_to_float32(expected_rows))


@given(st.lists(st.floats(0, 1), max_size=5))
def test_incremental_reads_yield_same_rows(size_fractions):
    initial_row = {"step": 0, "loss": 9.0, "epoch": 0}
    rows = [initial_row, *make_nan_rows(valid_count=2, nan_count=1), EVALUATION_ROW, SUMMARY_ROW]
    with tempfile.TemporaryDirectory() as directory:
        path = EventWriter(Path(directory)).write_rows(rows).path
        content, reader = path.read_bytes(), LogReader(path)
        for fraction in [*sorted(size_fractions), 1]:
            write_file(path, content[: int(fraction * len(content))])
            reader.read_checked()
    assert_has_rows(reader.history, round_to_float32(rows))


def test_other_programs_files_are_ignored(root, scanner):
    with EventWriter(root / "lightning", arguments=False) as writer:
        for step in range(1, 50):
            writer.write_scalar("train/loss", 1 / step, step)
            writer.write_scalar("train/epoch", 0, step)
    write_file(root / "invalid/events.out.tfevents.1.x", bytes(range(256)) * 9)

    snapshot = scanner.scan()
    assert not snapshot.runs
    assert not snapshot.errors


@pytest.mark.parametrize(
    ("log_directory", "logging_dir_argument"),
    [
        ("logs", "out/logs"),
        (".", "out"),
        ("../logs", "./logs"),
        ("../runs/x", "runs/x"),
        ("../tb", None),
    ],
)
def test_events_map_to_output_directory(root, scanner, log_directory, logging_dir_argument):
    output_directory = root / "project/out"
    write_checkpoint(output_directory, make_healthy_rows(3))
    arguments = {"logging_dir": logging_dir_argument}
    writer = EventWriter(output_directory, log_directory=log_directory, arguments=arguments)
    writer.write_rows(make_healthy_rows(5))

    run = scanner.scan_run()
    assert run.name == "project/out"
    assert run.metadata.global_step == 50


def test_runs_can_share_log_directory(root, scanner):
    for index, name in enumerate("ab"):
        writer = EventWriter(root / name, scanner.now + index, "../logs", {"logging_dir": "logs"})
        writer.write_rows(make_healthy_rows(3 + index))
    steps_by_name = {run.name: run.metadata.global_step for run in scanner.scan().runs}
    assert steps_by_name == {"a": 30, "b": 40}


@pytest.mark.parametrize("log_directory", ["logs", "logs/{index}", "runs/Jan03_10-00-0{index}_a"])
def test_missing_output_directories_stay_separate(root, scanner, log_directory):
    for index, output_dir in enumerate(["/gone/a", "/gone/b", "/other/b", "/gone/a"]):
        logging_dir = log_directory.format(index=index)
        arguments = {"output_dir": output_dir, "logging_dir": logging_dir}
        writer = EventWriter(root / "project", scanner.now + index, logging_dir, arguments)
        writer.write_rows(make_healthy_rows(3 + index, seed=index))
        scanner.scan()
    writer.write_rows(make_healthy_rows(7, seed=3)[6:])

    expected_steps = {"project@/gone/a": 70, "project@/gone/b": 40, "project@/other/b": 50}
    for snapshot in (scanner.scan(), ScanHarness(root).scan()):
        assert {run.name: run.metadata.global_step for run in snapshot.runs} == expected_steps
        assert not snapshot.errors


@pytest.mark.parametrize("logging_dir", ["out/logs", "out/runs", "out", "out/a/b/c", "/tmp/logs"])
def test_default_layout_overrides_logging_dir(root, scanner, logging_dir):
    arguments = {"output_dir": "out", "logging_dir": logging_dir}
    EventWriter(root / "project/renamed", arguments=arguments).write_rows(make_healthy_rows(3))
    assert scanner.scan_run_names() == ["project/renamed"]


def test_events_move_to_new_output_directory(root, scanner):
    writer = EventWriter(root / "out", log_directory="../logs", arguments={"logging_dir": "logs"})
    writer.write_rows(make_healthy_rows(3))
    (root / "out").rmdir()
    assert scanner.scan_run_names() == [root.name]

    write_checkpoint(root / "out", make_healthy_rows(2))
    run = scanner.scan_run()
    assert run.name == "out"
    assert run.metadata.global_step == 30


def test_hyperparameter_search_lists_only_trials(root, scanner):
    for name in ("search", "plain"):
        EventWriter(root / name).write_rows(make_healthy_rows(3))
        (root / name / "run-config").mkdir()
    write_checkpoint(root / "search/run-0", make_healthy_rows(3))
    assert scanner.scan_run_names() == ["plain", "search/run-0"]


@pytest.mark.parametrize(
    ("name", "expected_step", "expected_loss_count"),
    [
        ("ahead-of-state", 4000, 80),
        ("eval-at-step-0", 8412, 16),
        ("grpo", 160, 160),
        ("newer-other-attempts", 50, 50),
        ("other-attempt-only", 2000, 4),
        ("resumes", 450, 45),
        ("sibling-logs", 5274, 527),
        ("steps-go-back", 223, 11),
        ("tensorboardx", 440, 45),
        ("torn-tail", 2810, 5),
        ("v4.23-eval-file", 3100, 6),
        ("v4.3-old-tags", 681, 1),
    ],
)
def test_corpus_event_files(corpus, name, expected_step, expected_loss_count):
    snapshot = ScanHarness(corpus / "events" / name).scan()
    assert not snapshot.errors
    (run,) = snapshot.runs
    assert run.metadata.global_step == expected_step
    assert len(run.history.get_series("loss")) == expected_loss_count
    for key in ("loss", "eval_loss"):
        assert (np.diff(run.history.get_series(key).steps) > 0).all(), key
